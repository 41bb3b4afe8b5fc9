"""Triton's interpreter takes tens of microseconds over each sum of two indices, and CTAs repeat most of them.

Importing this makes it remember the results of pure operations on small operands. Each is still Triton's own.
"""

import triton.language as tl
from triton.runtime.interpreter import interpreter_semantic

PURE = (
    "add sub mul floordiv mod and_ or_ xor_ shl ashr lshr minimum maximum where cast arange broadcast_impl_value "
    "equal not_equal less_than less_equal greater_than greater_equal"
)
MOST_ELEMENTS, MOST_RESULTS = 256, 50_000


def _key(operand):
    if type(operand) is not tl.tensor:
        return type(operand), repr(operand)
    data = operand.handle.data
    return data.size <= MOST_ELEMENTS and (operand.dtype.name, operand.type.is_block(), data.shape, data.tobytes())


def _remembering(operation):
    results = {}

    def remembered(*operands, **named):
        key = (*map(_key, operands), *named, *map(_key, named.values()))
        if False in key:
            return operation(*operands, **named)
        if (result := results.get(key)) is None:
            if len(results) > MOST_RESULTS:
                results.clear()
            result = results[key] = operation(*operands, **named)
        return result

    return remembered


for name in PURE.split():
    setattr(interpreter_semantic, name, _remembering(getattr(interpreter_semantic, name)))
