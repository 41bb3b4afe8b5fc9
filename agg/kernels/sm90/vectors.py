"""A lane's 16 bytes as four words, and their sums. These are scalars, so a warp can branch on what it has loaded.

A place is a vector's address, and whether this lane wants it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from agg.kernels.sm90.instructions import lane

# A vector per lane.
STRIP_COLUMNS = gl.constexpr(256)
MOST_SOURCES = gl.constexpr(8)
# Two of each, in bf16 as in fp16. Adding −0.0 changes no value, where 0.0 would change −0.0.
MINUS_ZEROS, NANS = gl.constexpr(-0x7FFF8000), gl.constexpr(0x7FFF7FFF)


@gluon.jit
def load_vector(address: gl.tensor, wanted: gl.tensor, other: gl.tensor) -> gl.tuple:
    """Each word is read whole and from L2, so this may race with a peer's store."""
    code: gl.constexpr = (
        "{ .reg .pred p; setp.ne.b32 p, $5, 0; mov.b32 $0, $6; mov.b32 $1, $6; mov.b32 $2, $6; mov.b32 $3, $6; "
        "@p ld.relaxed.sys.global.v4.b32 {$0, $1, $2, $3}, [$4]; }"
    )
    operands = [address, wanted.to(gl.int32), other]
    return gl.inline_asm_elementwise(
        code, "=&r,=&r,=&r,=&r,l,r,r", operands, (gl.int32, gl.int32, gl.int32, gl.int32), False, 1
    )


@gluon.jit
def store_vector(address: gl.tensor, vector: gl.tuple, wanted: gl.tensor) -> None:
    """Each word is written whole, so a peer may be polling it."""
    code: gl.constexpr = (
        "{ .reg .pred p; setp.ne.b32 p, $6, 0; @p st.relaxed.sys.global.v4.b32 [$1], {$2, $3, $4, $5}; "
        "mov.b32 $0, 0; }"
    )
    operands = [address, vector[0], vector[1], vector[2], vector[3], wanted.to(gl.int32)]
    gl.inline_asm_elementwise(code, "=r,l,r,r,r,r,r", operands, gl.int32, False, 1)


@gluon.jit
def store_block(addresses: gl.tensor, bits: gl.tensor, wanted: gl.tensor) -> None:
    """As `store_vector`, for int16 of which a thread has eight side by side. The first has the place."""
    code: gl.constexpr = (
        "{ .reg .pred p; setp.ne.b32 p, $20, 0; @p st.relaxed.sys.global.v4.b32 [$8], {$16, $17, $18, $19}; }"
    )
    constraints: gl.constexpr = "=r," * 8 + "l," * 8 + "r," * 11 + "r"
    gl.inline_asm_elementwise(code, constraints, [addresses, bits, wanted.to(gl.int32)], gl.int32, False, 8)


@gluon.jit
def lane_column(column: gl.tensor, STRIP: gl.constexpr = 0) -> gl.tensor:
    """The first of this lane's eight in a strip, counted from the one at `column`."""
    return column + lane() * 8 + STRIP * STRIP_COLUMNS


@gluon.jit
def strip_places(row: gl.tensor, column: gl.tensor, rows: gl.tensor, n: gl.tensor, ROWS: gl.constexpr) -> gl.tuple:
    """From the start of a matrix of `rows` by `n`, this lane's place in each row of a strip."""
    places: gl.tuple = ()
    for down in gl.static_range(ROWS):
        offset = ((row + down).to(gl.int64) * n + lane_column(column)) * 2
        places += ((offset, (row + down < rows) & (lane_column(column) < n)),)
    return places


@gluon.jit
def filled(word: gl.tensor) -> gl.tuple:
    return (gl.to_tensor(word),) * 4


@gluon.jit
def or_nans(vector: gl.tuple, healthy: gl.tensor) -> gl.tuple:
    words: gl.tuple = ()
    for index in gl.static_range(4):
        words += (gl.where(healthy, vector[index], NANS),)
    return words


@gluon.jit
def widen(vector: gl.tuple, DTYPE: gl.constexpr) -> gl.tuple:
    values: gl.tuple = ()
    for index in gl.static_range(4):
        word = vector[index]
        if gl.bfloat16 == DTYPE:
            low, high = (word << 16).to(gl.float32, bitcast=True), (word & -65536).to(gl.float32, bitcast=True)
        else:
            low, high = word.to(gl.int16).to(DTYPE, bitcast=True), (word >> 16).to(gl.int16).to(DTYPE, bitcast=True)
        values += (low.to(gl.float32), high.to(gl.float32))
    return values


@gluon.constexpr_function
def _rounding(dtype: gl.dtype, pushed: bool) -> str:
    """From two float32 to one word. If it is `pushed`, a NaN becomes 0x7FFF, and the word is xored with $3."""
    pair = "bf16x2" if dtype == gl.bfloat16 else "f16x2"
    for_push = f"max.NaN.{pair} word, word, word; xor.b32 word, word, $3;" if pushed else ""
    return f"{{ .reg .b32 word; cvt.rn.{pair}.f32 word, $2, $1; {for_push} mov.b32 $0, word; }}"


@gluon.jit
def narrow(values: gl.tuple, DTYPE: gl.constexpr, inbox: gl.tensor | None = None) -> gl.tuple:
    """Values to push need `inbox`. That holds their complement, which is never 0, and 0 until they have come."""
    code: gl.constexpr = _rounding(DTYPE, inbox is not None)
    vector: gl.tuple = ()
    for index in gl.static_range(4):
        operands = [values[2 * index], values[2 * index + 1], gl.to_tensor(0) if inbox is None else -inbox]
        vector += (gl.inline_asm_elementwise(code, "=r,f,f,r", operands, gl.int32, True, 1),)
    return vector


@gluon.jit
def narrow_block(values: gl.tensor, DTYPE: gl.constexpr, inbox: gl.tensor) -> gl.tensor:
    """As `narrow`, to int16."""
    return gl.inline_asm_elementwise(_rounding(DTYPE, True), "=r,f,f,r,r", [values, -inbox], gl.int16, True, 2)


@gluon.jit
def add(values: gl.tuple, vector: gl.tuple, DTYPE: gl.constexpr) -> gl.tuple:
    more = widen(vector, DTYPE)
    sums: gl.tuple = ()
    for index in gl.static_range(8):
        sums += (values[index] + more[index],)
    return sums


@gluon.jit
def no_sums(COUNT: gl.constexpr) -> gl.tuple:
    """−0.0, whose sign Triton would drop from a literal."""
    return ((gl.to_tensor(-(2**31)).to(gl.float32, bitcast=True),) * 8,) * COUNT


@gluon.jit
def source_count(world: gl.tensor, TILING: gl.constexpr) -> gl.tensor:
    """A bound for taking them `TILING.sources` at a time, which is a constant where one turn must be enough."""
    return world if TILING.sources == min(MOST_SOURCES, TILING.vectors) else gl.to_tensor(TILING.sources)


@gluon.jit
def in_sources(
    places: gl.tuple, data: gl.tensor, first: gl.tensor, sources: gl.tensor, slot_bytes: gl.tensor,
    SOURCES: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Each of the places within a slot, in SOURCES slots of `data` from the `first` on."""
    every: gl.tuple = ()
    for index in gl.static_range(len(places) * SOURCES):
        place, source = places[index // SOURCES], first + index % SOURCES
        every += ((data.to(gl.int64) + place[0] + source * slot_bytes, place[1] & (source < sources)),)
    return every


@gluon.jit
def load_vectors(places: gl.tuple, other: gl.tensor = MINUS_ZEROS) -> gl.tuple:
    vectors: gl.tuple = ()
    for index in gl.static_range(len(places)):
        vectors += (load_vector(places[index][0], places[index][1], gl.to_tensor(other)),)
    return vectors


@gluon.jit
def store_vectors(places: gl.tuple, vectors: gl.tuple, offset: gl.tensor = 0) -> None:
    for index in gl.static_range(len(places)):
        store_vector(places[index][0] + offset, vectors[index], places[index][1])


@gluon.jit
def add_vectors(sums: gl.tuple, vectors: gl.tuple, DTYPE: gl.constexpr) -> gl.tuple:
    """Each sum gets its share of the vectors, in their order."""
    share: gl.constexpr = len(vectors) // len(sums)
    added: gl.tuple = ()
    for index in gl.static_range(len(sums)):
        values = sums[index]
        for source in gl.static_range(share):
            values = add(values, vectors[index * share + source], DTYPE)
        added += (values,)
    return added
