"""Compiling without a GPU, with the oldest Triton that agg knows and with the installed one.

.ci/run puts the oldest in a folder, which TESTS_OLDEST_TRITON names. It is the quicker, and compiles every variant.
The installed one then compiles each kernel's main variants, or without that variable all of them.
"""

import gc
import json
import os
import sys

from tests.commands import ROOT, run, user_environment

OLDEST = os.environ.get("TESTS_OLDEST_TRITON")
_INSTALLED = " on the installed Triton"


def on_both(names):
    """The keys under which `compile_kernels` has these of its `main` kernels."""
    return [*names, *(name + _INSTALLED for name in names if OLDEST)]


def compile_kernels(module, main):
    """What a module that calls `print_kernels` says of each of its kernels."""

    def compiled(*names, **variables):
        done = run([sys.executable, "-m", module, *names], ROOT, TRITON_INTERPRET="0", **variables)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    if not OLDEST:
        return compiled()
    kernels = compiled(PYTHONPATH=os.pathsep.join([OLDEST, user_environment()["PYTHONPATH"]]))
    return kernels | {name + _INSTALLED: facts for name, facts in compiled(*main).items()}


def print_kernels(builders):
    """Those that the command line names, or all. It then ends the process, which spares a slow shutdown."""
    gc.disable()
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # which takes time, and changes no instruction
    print(json.dumps({name: builders[name]() for name in sys.argv[1:] or builders}), flush=True)
    os._exit(0)
