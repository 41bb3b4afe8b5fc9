import os
from pathlib import Path

from tests.commands import FEW_SMS, ROOT

WITH_FAULTS = FEW_SMS | {"PYTHONPATH": os.pathsep.join(map(str, (Path(__file__).parent, ROOT)))}
