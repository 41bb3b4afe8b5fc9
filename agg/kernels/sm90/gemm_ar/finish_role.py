"""What any warp does with a part of a row of the last shot: wait for it, add to it, store it, and take the norm."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from agg.kernels.protocol.all_reduce import Epilogue, second_epoch
from agg.kernels.protocol.exchange import Exchange
from agg.kernels.protocol.signals import FOR_ROWS, FOR_TILES
from agg.kernels.sm90.arrivals import acquire_rows, pieces_of
from agg.kernels.sm90.gemm_ar.last_shot import PIECE_COLUMNS, LastShot, row_offset
from agg.kernels.sm90.gemm_rs import Call
from agg.kernels.sm90.inbox import take_and_add, take_vectors
from agg.kernels.sm90.instructions import (
    fence_acquire,
    fence_release_locally,
    lane,
    load_wide_flag,
    now_ns,
    prefetch,
    store_word,
    warp_min,
    warp_sum,
)
from agg.kernels.sm90.reduce_role import acquire_strip
from agg.kernels.sm90.signals import is_unset, keep_waiting, patient
from agg.kernels.sm90.vectors import (
    STRIP_COLUMNS,
    add_vectors,
    lane_column,
    load_vectors,
    narrow,
    no_sums,
    or_nans,
    store_vector,
    widen,
)

# A lane reads the squares of each.
MOST_PARTS = 32


class Parts(NamedTuple):
    """Of each row. Few rows have many, so that every warp has little left to do when the last bytes land."""

    count: gl.tensor
    columns: gl.tensor  # whole steps
    squares: gl.tensor  # int64, by row and part: epoch << 32 | the float32 sum of its squares


@gluon.jit
def _step_places(start: gl.tensor, column: gl.tensor, end: gl.tensor, TILING: gl.constexpr) -> gl.tuple:
    """A step is some strips of the row at the address `start`, side by side from `column` up to `end`."""
    places: gl.tuple = ()
    for strip in gl.static_range(TILING.step_strips):
        own_column = lane_column(column, strip)
        places += ((start + lane_column(column) * 2 + strip * STRIP_COLUMNS * 2, own_column < end),)
    return places


@gluon.jit
def acquire_columns(
    call: Call, shot: LastShot, epoch: gl.tensor, row: gl.tensor, present: gl.tensor, end: gl.tensor,
    TILING: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Until their flags are set, a buffer's columns are an earlier call's.

    Those before `present` are known to be there. Returns how many are now: under `end` if the abort came first.
    """
    last, n, healthy = shot.exchange, call.reduce.n, gl.to_tensor(True)
    while healthy & (present < end):
        if TILING.shots == 1:
            # Every rank's rows start at 0.
            whole = Exchange(
                last.state, last.buffer, last.data, last.flags, last.started, last.peers, last.rank, last.world,
                gl.to_tensor(0), last.emulated,
            )  # fmt: skip
            healthy = acquire_strip(whole, call.abort_flag, epoch, n, row, row, present)
            landed = present + STRIP_COLUMNS
        else:
            abort_flag, segment = patient(call.abort_flag, 2), present // PIECE_COLUMNS
            pieces = pieces_of(last, row, row + 1)
            segments = acquire_rows(last, abort_flag, n // 8, second_epoch(epoch), row, pieces, segment)
            healthy, landed = segments > segment, segments * PIECE_COLUMNS
        present = gl.where(healthy, landed, present)
    return present


@gluon.jit
def _ranks_sum(
    call: Call, shot: LastShot, healthy: gl.tensor, row: gl.tensor, column: gl.tensor, end: gl.tensor,
    TILING: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """A step of it, rounded, and `healthy`. In one shot it is added up here, in rank order."""
    dtype: gl.constexpr = call.reduce.out.dtype.element_ty
    if TILING.shots == 1:
        places, sums = _step_places(row_offset(call, row), column, end, TILING), no_sums(TILING.step_strips)
        sums, healthy = take_and_add(
            shot.exchange, call.abort_flag, shot.inbox, healthy, sums, places, row, call.reduce.n, dtype, TILING
        )
        vectors: gl.tuple = ()
        for strip in gl.static_range(TILING.step_strips):
            vectors += (narrow(sums[strip], dtype),)
    else:
        places = _step_places(shot.exchange.data.to(gl.int64) + row_offset(call, row), column, end, TILING)
        abort_flag, owner = patient(call.abort_flag, 2), row // call.exchange.rows_per_rank
        vectors, healthy = take_vectors(abort_flag, shot.inbox, healthy, places, owner, row, 1, FOR_ROWS)
    return vectors, healthy


@gluon.jit
def _load_addends(
    call: Call, epilogue: Epilogue, row: gl.tensor, column: gl.tensor, end: gl.tensor, TILING: gl.constexpr
) -> gl.tuple:
    """A step of the bias and one of the residual, where there are those."""
    addends: gl.tuple = ()
    if epilogue.bias is not None:
        addends += (load_vectors(_step_places(epilogue.bias.to(gl.int64), column, end, TILING)),)
    if epilogue.residual is not None:
        start = epilogue.residual.to(gl.int64) + row_offset(call, row)
        addends += (load_vectors(_step_places(start, column, end, TILING)),)
    return addends


@gluon.jit
def _store_hidden(
    places: gl.tuple, vectors: gl.tuple, addends: gl.tuple, healthy: gl.tensor, squares: gl.tensor,
    DTYPE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Or NaN unless `healthy`. Returns this lane's `squares` so far."""
    for strip in gl.static_range(len(places)):
        words = vectors[strip]
        if len(addends) > 0:
            sums = (widen(words, DTYPE),)
            for index in gl.static_range(len(addends)):
                sums = add_vectors(sums, (addends[index][strip],), DTYPE)
            words = narrow(sums[0], DTYPE)
        hidden = or_nans(words, healthy)
        store_vector(places[strip][0], hidden, places[strip][1])
        values = widen(hidden, DTYPE)
        for index in gl.static_range(8):
            squares = gl.fma(values[index], values[index], squares)
    return squares


@gluon.jit
def _normalise(
    call: Call, epilogue: Epilogue, row: gl.tensor, column: gl.tensor, end: gl.tensor, squares: gl.tensor,
    TILING: gl.constexpr,
) -> None:  # fmt: skip
    """Some columns of a stored row, given all its `squares`."""
    dtype: gl.constexpr = call.reduce.out.dtype.element_ty
    scale, offset = gl.rsqrt(squares / call.reduce.n + epilogue.eps), row_offset(call, row)
    gain, out = epilogue.norm_weight.to(gl.int64), epilogue.normed.to(gl.int64)  # type: ignore[union-attr]
    for left in range(column, end, TILING.step_strips * STRIP_COLUMNS):
        hidden = load_vectors(_step_places(call.reduce.out.to(gl.int64) + offset, left, end, TILING))
        weights = load_vectors(_step_places(gain, left, end, TILING))
        places = _step_places(out + offset, left, end, TILING)
        for strip in gl.static_range(TILING.step_strips):
            values, gains = widen(hidden[strip], dtype), widen(weights[strip], dtype)
            normed: gl.tuple = ()
            for index in gl.static_range(8):
                normed += (values[index] * scale * gains[index],)
            store_vector(places[strip][0], narrow(normed, dtype), places[strip][1])


@gluon.jit
def _release_squares(place: gl.tensor, epoch: gl.tensor, squares: gl.tensor) -> None:
    """The fence puts every lane's stores of the part before another warp reads them back."""
    fence_release_locally()
    store_word(place, epoch.to(gl.int64) << 32 | squares.to(gl.uint32, bitcast=True).to(gl.int64), lane() == 0)


@gluon.jit
def acquire_squares(call: Call, parts: Parts, epoch: gl.tensor, healthy: gl.tensor, row: gl.tensor) -> gl.tuple:
    """A row's, or NaN if the abort came first, and `healthy`. Running warps have claimed all its parts."""
    place = parts.squares + row * parts.count + gl.minimum(lane(), parts.count - 1)
    since_ns, word, present = now_ns(), gl.to_tensor(0).to(gl.int64), gl.to_tensor(False)
    while healthy & (present == 0):
        word = load_wide_flag(place)
        present = warp_min(gl.where(is_unset((word >> 32).to(gl.int32), epoch), 0, 1)) != 0
        if present == 0:
            healthy = keep_waiting(patient(call.abort_flag, 4), since_ns, FOR_TILES, row * 0, row)
    fence_acquire()
    squares = warp_sum(gl.where(lane() < parts.count, word.to(gl.int32).to(gl.float32, bitcast=True), 0.0))
    return gl.where(healthy, squares, float("nan")), healthy


@gluon.jit
def finish_part(
    call: Call, shot: LastShot, epilogue: Epilogue, parts: Parts, epoch: gl.tensor, healthy: gl.tensor,
    row: gl.tensor, part: gl.tensor, TILING: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Stores its hidden state. Returns the sum of its squares, and `healthy`.

    Padding is waited for too, to know its owner done with the first buffer.
    """
    STEP: gl.constexpr = TILING.step_strips * STRIP_COLUMNS
    column = part * parts.columns
    end, present, squares = gl.minimum(column + parts.columns, call.reduce.n), column, gl.to_tensor(0.0)
    real_end, out = gl.where(row < epilogue.m, end, 0), call.reduce.out.to(gl.int64) + row_offset(call, row)
    if epilogue.norm_weight is not None:
        prefetch(epilogue.norm_weight + column, gl.where((row == 0) & (lane() == 0), (end - column) * 2, 0))
    for left in range(column, end, STEP):
        addends = _load_addends(call, epilogue, row, left, real_end, TILING)
        if healthy & (shot.inbox == 0):
            present = acquire_columns(call, shot, epoch, row, present, gl.minimum(left + STEP, end), TILING)
            healthy = present >= gl.minimum(left + STEP, end)
        vectors, healthy = _ranks_sum(call, shot, healthy, row, left, end, TILING)
        places = _step_places(out, left, real_end, TILING)
        squares = _store_hidden(places, vectors, addends, healthy, squares, call.reduce.out.dtype.element_ty)
    if epilogue.norm_weight is not None:
        squares = warp_sum(squares)
        if parts.count > 1:
            _release_squares(parts.squares + row * parts.count + part, epoch, squares)
    return squares, healthy


@gluon.jit
def normalise_part(
    call: Call, epilogue: Epilogue, parts: Parts, epoch: gl.tensor, healthy: gl.tensor, row: gl.tensor,
    part: gl.tensor, squares: gl.tensor, TILING: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """A row of one part has the `squares` that this warp has just summed. Returns `healthy`."""
    if parts.count > 1:
        squares, healthy = acquire_squares(call, parts, epoch, healthy, row)
    column = part * parts.columns
    _normalise(call, epilogue, row, column, gl.minimum(column + parts.columns, call.reduce.n), squares, TILING)
    return healthy
