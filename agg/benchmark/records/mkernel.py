"""mKernel's results files: parallel lists of sizes and times, with no samples."""

import re
from typing import Any

from pydantic import ValidationError

from agg.benchmark.plan.shapes import layer_shape
from agg.benchmark.records.results import Results, Row, Timing
from agg.errors import BadInput
from agg.ops.registry import OPERATORS

_OPS = {
    "ag_gemm": "ag-gemm",
    "gemm_rs": "gemm-rs",
    "gemm_ar": "gemm-ar",
    "dispatch_gemm": "dispatch-gemm",
    "dispatch_gemm_glu_combine": "moe",
}
_KERNELS = {op: kernel for kernel, op in _OPS.items()}
# Its NCCL baseline is NCCL's collective and cuBLAS, one after the other.
_IMPLS = {"fused_ms": "fused", "nccl_ms": "serial"}
_MOST_GPUS_PER_NODE = 8
# mKernel's layer of experts, by a row's fields. Its files do not state it, and agg's do.
EXPERT_LAYER = {"n": 2048, "k": 7168, "experts": 256, "top_k": 8}


def is_mkernel(document: object) -> bool:
    return (
        isinstance(document, dict)
        and "format" not in document
        and "sizes" in document
        and any(key in document for key in _IMPLS)
    )


def op_of(document: dict[str, Any]) -> str:
    kernel = str(document.get("kernel", "ag_gemm"))
    if kernel not in _OPS:
        raise BadInput(f"it is mKernel's file for {kernel}, and agg reads only those for {', '.join(_OPS)}")
    return _OPS[kernel]


def to_results(document: dict[str, Any]) -> Results:
    """A size is the S of `--shapes`, or with experts the tokens, in bf16."""
    op = op_of(document)
    world, columns = _world(document), _columns(document)
    setup = {"placement": document.get("placement", "gpus"), "link": document.get("link", "unknown")}
    rows = []
    for size in _sizes(document):
        timings = {
            impl: _timing(ms, f"at size {size}, {key}")
            for key, impl in _IMPLS.items()
            if (ms := columns.get(key, {}).get(size)) is not None
        }
        work: dict[str, Any] = layer_shape(op, size, size, size // world)._asdict()
        if OPERATORS[op].has_experts:
            work = {"m": size, "routing": document.get("routing")}
            work |= {name: document.get(name, value) for name, value in EXPERT_LAYER.items()}
        try:
            rows.append(
                Row(
                    id=f"{_size_unit(op)}={size}", op=op, **work, dtype="bf16",
                    world=world, **setup, options={}, option_sources={}, status="ok", timings=timings,
                )
            )  # fmt: skip
        except ValidationError as error:
            first = error.errors()[0]
            raise BadInput(f"at size {size}, {first['loc'][0]} cannot be {first['input']!r}") from None
    device = document.get("device", "GPU not recorded")
    return Results(environment={"device": device}, rows=rows)


def _timing(ms: Any, where: str) -> Timing:
    try:
        return Timing(median_ms=ms)
    except ValidationError:
        raise BadInput(f"{where} cannot be {ms!r}") from None


def merge(document: dict[str, Any], results: Results) -> dict[str, Any]:
    """`document` with the fused times of `results`, in place of any for the same sizes. It keeps all else."""
    rows = [row for row in results.rows if row.median_ms("fused")]
    columns = _columns(document)
    columns["fused_ms"] = columns.get("fused_ms", {}) | {row.m: row.median_ms("fused") for row in rows}
    sizes = sorted(columns["fused_ms"].keys() | set(_sizes(document)))
    first, nodes = results.rows[0], len({rank["node"] for rank in results.environment["ranks"]})
    return document | {
        "kernel": _KERNELS[first.op],
        "sizes": [f"{_size_unit(first.op)}={size}" for size in sizes],
        **{key: [column.get(size) for size in sizes] for key, column in columns.items()},
        "world_size": first.world,
        "num_nodes": nodes,
        "placement": first.placement,
        "link": first.link,
        "device": results.environment["device"],
        **expert_facts(first),
        "_note": f"agg {_KERNELS[first.op]} bench (world={first.world})",
    }


def expert_facts(row: Row) -> dict[str, Any]:
    """What a file's times depend on beside the tokens. Empty without experts."""
    return {name: getattr(row, name) for name in (*EXPERT_LAYER, "routing") if row.experts}


def _size_unit(op: str) -> str:
    return "tokens" if OPERATORS[op].has_experts else "M"


def _sizes(document: dict[str, Any]) -> list[int]:
    written = document.get("sizes", [])
    if not isinstance(written, list):
        raise BadInput("sizes is not a list")
    sizes: dict[int, None] = {}
    unit = _size_unit(op_of(document))
    for size in written:
        found = re.fullmatch(rf"\s*(?:(?i:{unit})\s*=\s*)?([1-9][0-9]{{0,8}})\s*", str(size))
        if not found:
            raise BadInput(f'a size is {size!r}, where 4096 or "{unit}=4096" belongs')
        if int(found[1]) in sizes:
            raise BadInput(f"size {size} is there twice")
        sizes[int(found[1])] = None
    return list(sizes)


def _columns(document: dict[str, Any]) -> dict[str, dict[int, Any]]:
    """Each list that runs beside the sizes, by size."""
    sizes = _sizes(document)
    columns = {
        key: column
        for key, column in document.items()
        if key in _IMPLS or (key != "sizes" and isinstance(column, list) and len(column) == len(sizes))
    }
    for key, column in columns.items():
        if not isinstance(column, list) or len(column) != len(sizes):
            raise BadInput(f"{key} is not a list with a time for each of the {len(sizes)} sizes")
    return {key: dict(zip(sizes, column, strict=True)) for key, column in columns.items()}


def _world(document: dict[str, Any]) -> int:
    """`world_size` counts all ranks in some files and one node's in others. The note, if there is one, says."""
    if noted := re.search(r"\bworld=([1-9][0-9]{0,5})\b", str(document.get("_note"))):
        return int(noted[1])
    size, nodes = document.get("world_size"), document.get("num_nodes", 1)
    for key, count in (("world_size", size), ("num_nodes", nodes)):
        if type(count) is not int or count < 1:
            raise BadInput(f"{key} is {count!r}, where a positive whole number belongs")
    assert isinstance(size, int)
    return size * nodes if size <= _MOST_GPUS_PER_NODE else size
