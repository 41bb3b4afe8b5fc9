"""What the process that forked.py forks has imported."""

import atexit
import gc
import os

import torch._dynamo
import torch.distributed.run
import torch.distributed.tensor  # noqa: F401
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

import agg.api.functions
import agg.benchmark.placements.registry
import agg.benchmark.sweep.driver
import agg.benchmark.tune.driver
import agg.cli.main  # noqa: F401
import tests.startup.quick_interpreter  # noqa: F401
from tests.startup.forked import Forked


def _start_rank(handler, command, environment):
    return Forked(command, environment, os.getcwd(), method="fork")


SubprocessHandler._popen = _start_rank
gc.freeze()
atexit.register(gc.unfreeze)  # or Triton would report its objects as leaked
