"""`python -m tests.kernels.compile_for ARCH SHARED_BYTES [NVSHMEM_BITCODE]` prints the compiled kernels."""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton

from agg.benchmark.placements.solo import SoloFabric
from agg.benchmark.tune.compiler import aim_at, small_trial
from agg.comm.bootstrap import Bootstrap
from agg.config.device import NOMINAL_H100, DeviceLibrary
from agg.config.links import Link
from agg.config.options import GatherOptions, LaunchOptions
from agg.config.problem import fill_options
from agg.config.shape import Shape
from agg.ops.ag_gemm import launch as all_gather_gemm
from agg.ops.ag_gemm.defaults import default_options
from agg.ops.ag_gemm.rules import AG_GEMM
from agg.ops.buffer_turns import AlternatingCall
from agg.ops.gather import launch as gather
from agg.ops.gemm_rs.launch import gemm_reduce_scatter_call
from agg.ops.gemm_rs.rules import ONLY_GATHERING
from agg.ops.operands import Scales
from agg.ops.workspace import Workspace


def describe(call):
    compiled = call.compile()
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "-sass", cubin.name]
        sass = subprocess.run(dump, capture_output=True, text=True).stdout
    ptx = re.sub(r"//.*", "", compiled.asm["ptx"].partition(".section")[0])
    facts = {"binary": compiled.hash, "shared": compiled.metadata.shared, "ptx": ptx, "sass": sass}
    return lambda: facts


def fused_on(link, world, spec, options, rows, n, k):
    workspace = Workspace(
        SoloFabric(Bootstrap.alone(1), world, link, torch.device("cpu"), spec), world * rows, k, torch.bfloat16
    )
    operands = (torch.zeros(shape, dtype=torch.bfloat16) for shape in ((rows, k), (n, k), (world * rows, n)))
    return all_gather_gemm.all_gather_gemm_call(*operands, workspace, options).bind()()


def main(arch, shared_bytes, bitcode=None):
    aim_at(arch)
    AlternatingCall.bind = describe
    spec = replace(NOMINAL_H100, arch=arch, shared_bytes=shared_bytes)
    workspace = Workspace(
        SoloFabric(Bootstrap.alone(1), 2, Link("hbm"), torch.device("cpu"), spec), 64, 64, torch.bfloat16
    )
    shard, weight, out = (torch.zeros(rows, 64, dtype=torch.bfloat16) for rows in (32, 64, 64))
    options = LaunchOptions(
        **default_options(Shape(32768, 4096, 32768), 8, Link("p2p"), spec, {}) | {"split_tiles": 0}
    )
    kernels = {"fused": all_gather_gemm.all_gather_gemm_call(shard, weight, out, workspace, options).bind()()}
    if arch in (89, 90):
        wide = Workspace(workspace.fabric, 64, 64, torch.bfloat16, 64)
        scatter = replace(options, **ONLY_GATHERING)
        kernels["scatter"] = gemm_reduce_scatter_call(out, weight.T, shard, wide, scatter).bind()()
    if arch == 90:
        kernels["gather"] = gather.prepare_all_gather(shard, workspace, GatherOptions(8, 64))()
        kernels["rows"] = gather.prepare_gather_rows(shard, out, workspace, GatherOptions(8, 64))()
        fabric = SoloFabric(Bootstrap.alone(1), 2, Link("hbm", nodes=2), torch.device("cpu"), spec)
        if bitcode:
            fabric.library = DeviceLibrary(bitcode, None)
        inter_node = Workspace(fabric, 64, 64, torch.bfloat16)
        kernels["nodes"] = all_gather_gemm.all_gather_gemm_call(shard, weight, out, inter_node, options).bind()()
        narrow, scale = Workspace(workspace.fabric, 64, 64, torch.float8_e4m3fn), torch.ones(1)
        problem = narrow.problem(AG_GEMM, Shape(32768, 4096, 32768))
        for name, fast_accum in (("fp8", False), ("fp8-fast", True)):
            fp8 = fill_options(problem, {"backend": "portable", "split_tiles": 0, "fast_accum": fast_accum})
            operands = shard.to(narrow.dtype), weight.to(narrow.dtype), out, narrow, fp8
            kernels[name] = all_gather_gemm.all_gather_gemm_call(*operands, None, Scales(scale, scale)).bind()()
        fp8 = replace(fp8, **ONLY_GATHERING)
        wide = Workspace(workspace.fabric, 64, 64, narrow.dtype, 64, scatters_fp8=True)
        for name, fast_accum in (("fp8-scatter", False), ("fp8-scatter-fast", True)):
            operands = (
                out.to(narrow.dtype),
                weight.to(narrow.dtype),
                shard,
                wide,
                replace(fp8, fast_accum=fast_accum),
            )
            kernels[name] = gemm_reduce_scatter_call(*operands, None, Scales(scale, scale)).bind()()
        # Real peers, which a kernel tells from emulated ones when it is compiled.
        for name, real in (
            ("real", workspace),
            ("real-scatter", Workspace(workspace.fabric, 64, 64, out.dtype, 64)),
        ):
            real.buffer = replace(real.buffer, emulated=None)
            call, operands = (
                (gemm_reduce_scatter_call, (out, weight, shard, real, scatter))
                if real.scatters
                else (all_gather_gemm.all_gather_gemm_call, (shard, weight, out, real, options))
            )
            kernels[name] = call(*operands).bind()()
        kernels["ones"] = fused_on(Link("hbm"), 16, spec, replace(options, group_m=1, num_comm_sms=16), 1, 8, 8)
        kernels["odd"] = fused_on(Link("hbm"), 3, spec, replace(options, group_m=3, rejoin=False), 27, 40, 72)
        link = Link("nvlink4", 370e9, 2, 50e9)
        kernels["rate-limited"] = fused_on(link, 4, spec, options, 32, 64, 64)
        problem = workspace.problem(AG_GEMM, Shape(32768, 4096, 32768))._replace(link=link)
        kernels["compiled ahead"] = small_trial(problem, options).fused_call(options).bind()()
    print(json.dumps(kernels))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]), *sys.argv[3:])
