"""Reductions and matrix products within a tile, with several results at a time in registers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from jaxscatter._cpu.arithmetic import Arithmetic
from jaxscatter._cpu.tiles import transfers
from jaxscatter._cpu.tiles.emitter import LANES, Emitter, Place, Row, transposed
from jaxscatter._dtypes import arithmetic_dtype
from jaxscatter._layout import Shape
from jaxscatter._reductions import Reduction

_MOST_COPIED_COST = 2  # of an element that is emitted once for each accumulator


def _fold(
    emit: Emitter,
    shape: Shape,
    start: np.ndarray,
    along: Shape,
    step: Callable[[ir.Value, Place, Place], ir.Value],
    most: int,
) -> Row:
    """`step` takes an element's total so far, its place, and a place `along` the folded axes."""
    result, builder = emit.new_row(shape, start.dtype), emit.builder
    rows = emit.reshaped(result, shape or (1,))
    axis, first_total = int(np.argmax(rows.shape)), emit.math.constant(start)
    with emit.each([1 if n == axis else size for n, size in enumerate(rows.shape)]) as outer:
        for first, count in emit.chunks(rows.shape[axis], most):
            own = [emit.sum([first], [1], n) for n in range(count)]
            totals = [emit.variable(first_total.type, first_total) for _ in own]
            places = [(*outer[:axis], x, *outer[axis + 1 :]) for x in own]
            with emit.each(along) as inner:
                for place, total in zip(places, totals, strict=True):
                    old = builder.load(total, typ=first_total.type)
                    builder.store(step(old, place[: len(shape)], inner), total)
            for place, total in zip(places, totals, strict=True):
                emit.put(rows, place, builder.load(total, typ=first_total.type))
    return result


def reduced(emit: Emitter, row: Row, axes: Sequence[int], reduction: Reduction, name: str) -> Row:
    """`name` is that of the primitive that joins two elements."""
    kept = [n for n in range(len(row.shape)) if n not in axes]
    shape, dtype = tuple(row.shape[n] for n in kept), arithmetic_dtype(row.dtype)
    wide = transposed(emit.converted(row, dtype), [*kept, *axes])

    def step(total: ir.Value, place: Place, inner: Place) -> ir.Value:
        return emit.math.apply(name, [dtype] * 2, dtype, [total, wide.at(place + inner)])

    most = 4 if row.cost <= _MOST_COPIED_COST else 1
    result = _fold(emit, shape, reduction.identity(dtype), wide.shape[len(kept) :], step, most)
    return emit.converted(result, row.dtype)


def _as_matrices(emit: Emitter, factors: Sequence[Row], numbers: Any, dtype: np.dtype) -> list[Row]:
    """Each factor with three axes: batch, free and contracted."""
    matrices = []
    for row, contracted, batch in zip(factors, *numbers, strict=True):
        free = [n for n in range(len(row.shape)) if n not in (*contracted, *batch)]
        shape = [math.prod(row.shape[n] for n in axes) for axes in (batch, free, contracted)]
        row = emit.converted(row, dtype)
        matrices.append(emit.reshaped(transposed(row, [*batch, *free, *contracted]), shape))
    return matrices


def product(emit: Emitter, factors: Sequence[Row], numbers: Any, aval: Any) -> Row:
    """`lax.dot_general` with the result type `aval`."""
    dtype = arithmetic_dtype(aval.dtype)
    left, right = _as_matrices(emit, [*map(emit.cheap, factors)], numbers, dtype)

    def step(total: ir.Value, place: Place, inner: Place) -> ir.Value:
        batch, *free = place
        x, y = (row.at((batch, n, *inner)) for row, n in zip((left, right), free, strict=True))
        return emit.math.multiply_add(x, y, total, dtype)

    shape, most = (*left.shape[:2], right.shape[1]), max(1, emit.accumulators * 4 // dtype.itemsize)
    result = _fold(emit, shape, np.zeros((), dtype), left.shape[2:], step, min(most, 12))
    return emit.converted(emit.reshaped(result, aval.shape), aval.dtype)


def add_products(
    emit: Emitter, address: ir.Value, factors: Sequence[Row], numbers: Any, kept: np.dtype
) -> None:
    """Adds the products of all the tile's edges to the one array at `address`, of the dtype `kept`.

    This is the gradient of a parameter matrix. Its vectors run along the matrix's rows, so the
    right factor is transposed back, and the left one is read a lane at a time.
    """
    dtype = max((x.dtype for x in factors), key=lambda own: own.itemsize)
    builder, size = emit.builder, dtype.itemsize
    left, right = _as_matrices(emit, factors, numbers, dtype)
    (batches, height, depth), width = left.shape, right.shape[1]
    left = emit.stored(left)
    right = emit.reshaped(emit.cheap(transposed(right, [0, 2, 1])), [right.size])
    rights, _ = emit.reserve(LANES * right.size * size)
    starts = [emit.moved(rights, lane * right.size, size) for lane in range(LANES)]
    transfers.store(emit, starts, right)

    with emit.loop(batches) as batch:
        for top, count in emit.chunks(height, max(1, emit.accumulators * 4 // size)):
            rows = [emit.sum([top], [1], n) for n in range(count)]
            for column, lanes in emit.chunks(width, LANES):
                math = Arithmetic(builder, lanes)
                totals = [emit.variable(math.type_of(dtype), math.zeros(dtype)) for _ in rows]
                with emit.each((depth, LANES)) as (inner, lane):
                    at = emit.flat((lane, batch, inner, column), (LANES, batches, depth, width))
                    y = math.load(emit.moved(rights, at, size), dtype, repeats=False)
                    for row, total in zip(rows, totals, strict=True):
                        x = emit.moved(emit.element(left, (batch, row, inner)), lane, size)
                        x, old = math.load(x, dtype, repeats=True), math.load(total, dtype, False)
                        builder.store(math.multiply_add(x, y, old, dtype), total)
                for row, total in zip(rows, totals, strict=True):
                    at = emit.flat((batch, row, column), (batches, height, width))
                    target = emit.moved(address, at, kept.itemsize)
                    new = math.convert(math.load(total, dtype, repeats=False), dtype, kept)
                    builder.store(
                        math.add(math.load(target, kept, False), new, kept), target, align=1
                    )
