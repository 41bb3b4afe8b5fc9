"""A model's sweep with invented times."""

from agg.benchmark.records.results import Timing
from tests.benchmark.records.samples import make_row

LAYERS = {"qkv": "ag-gemm", "mlp-down": "gemm-rs"}


def timing(ms, spread=0.001):
    return Timing(median_ms=ms, samples_ms=[ms * (1 - spread), ms, ms * (1 + spread)] * 3)


def layer_row(layer, tokens, times_ms, spread=0.001, world=8, **changes):
    fields = {
        **{"id": f"{layer}-{tokens}", "label": f"tiny {layer}", "model": "tiny", "layer": layer, "blocks": 10},
        **{"op": LAYERS.get(layer, "ag-gemm"), "tokens": tokens, "m": tokens + -tokens % world, "world": world},
        **{"phase": "forward", "timings": {impl: timing(ms, spread) for impl, ms in times_ms.items()}},
    }
    return make_row(**fields | changes)


def block_rows(**changes):
    """At 1 token `serial` wins both layers, at 256 `fused` wins one, and at 4096 a plug-in wins the other."""
    times_ms = {
        ("qkv", 1): {"fused": 1.5, "serial": 1.0},
        ("qkv", 256): {"fused": 1.5, "serial": 2.0},
        ("qkv", 4096): {"fused": 3.0, "serial": 4.0},
        ("mlp-down", 1): {"fused": 2.0, "serial": 1.0},
        ("mlp-down", 256): {"fused": 1.999, "serial": 2.0},
        ("mlp-down", 4096): {"fused": 5.0, "serial": 6.0, "mine": 4.5},
    }
    return [layer_row(*key, times | {"gemm": 0.5}, **changes) for key, times in times_ms.items()]
