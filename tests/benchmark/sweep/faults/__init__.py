import os
from pathlib import Path

from tests.commands import ROOT

WITH_FAULTS = {"PYTHONPATH": os.pathsep.join(map(str, (Path(__file__).parent, ROOT)))}
