"""`python -m tests.kernels.compile_for ARCH SHARED_BYTES` prints the compiled kernels, with no GPU."""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from agg.fabric.control import Control
from agg.fabric.solo import SoloFabric
from agg.kernels.launch import FP_FUSION
from agg.ops import all_gather_gemm, gather
from agg.ops.workspace import Workspace
from agg.plan.defaults import default_options
from agg.plan.device import NOMINAL_H100
from agg.plan.links import Link
from agg.plan.options import GatherOptions, KernelOptions
from agg.plan.shapes import Shape


def describe(kernel, ctas, *arguments, **settings):
    compiled = kernel.warmup(*arguments, grid=(ctas,), **settings, **FP_FUSION)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "-sass", cubin.name]
        sass = subprocess.run(dump, capture_output=True, text=True).stdout
    ptx = re.sub(r"//.*", "", compiled.asm["ptx"].partition(".section")[0])
    facts = {"shared": compiled.metadata.shared, "ptx": ptx, "sass": sass}
    return lambda: facts


def main(arch, shared_bytes):
    target = GPUTarget("cuda", arch, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    all_gather_gemm.bind = gather.bind = describe
    spec = replace(NOMINAL_H100, arch=arch, shared_bytes=shared_bytes)
    workspace = Workspace(
        SoloFabric(Control.alone(1), 2, Link("hbm"), torch.device("cpu"), spec), 64, 64, torch.bfloat16
    )
    shard, weight, out = (torch.zeros(rows, 64, dtype=torch.bfloat16) for rows in (32, 64, 64))
    options = KernelOptions(
        **default_options(Shape(32768, 4096, 32768), 8, Link("p2p"), spec, {}) | {"split_tiles": 0}
    )
    kernels = {"fused": all_gather_gemm.prepare_all_gather_gemm(shard, weight, out, workspace, options)()}
    if arch == 90:
        kernels["gather"] = gather.prepare_all_gather(shard, workspace, GatherOptions(8, 64))()
        kernels["rows"] = gather.prepare_gather_rows(shard, out, workspace, GatherOptions(8, 64))()
    print(json.dumps(kernels))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
