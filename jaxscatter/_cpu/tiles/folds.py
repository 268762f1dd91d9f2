"""Reductions and matrix products within a tile, with several results at a time in registers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from jaxscatter._cpu.arithmetic import Arithmetic
from jaxscatter._cpu.emitter import LANES, Place, Word
from jaxscatter._cpu.tiles import transfers
from jaxscatter._cpu.tiles.rows import ACROSS, ALONG, Row, RowEmitter, is_wide
from jaxscatter._dtypes import arithmetic_dtype
from jaxscatter._layout import Shape
from jaxscatter._reductions import ADD, Reduction

_MOST_COPIED_COST = 2  # of an element that is emitted once for each accumulator

MOST_SUMMED_ALONG = 4  # results of a product. For more, it is cheaper to transpose a factor.


def combining(reduction: Reduction, dtype: np.dtype) -> transfers.Combine:
    return lambda math, old, new: math.apply(reduction.name, [dtype] * 2, dtype, [old, new])


def _folded[T](
    emit: RowEmitter,
    slots: Sequence[T],
    start: ir.Value,
    axes: Shape,
    step: Callable[[ir.Value, T, Place], ir.Value],
) -> list[tuple[T, ir.Value]]:
    """Each slot with its total. `step` takes a total so far, its slot, and a place in `axes`."""
    builder, totals = emit.builder, [emit.variable(start.type, start) for _ in slots]
    with emit.each(axes) as inner:
        for slot, total in zip(slots, totals, strict=True):
            builder.store(step(builder.load(total, typ=start.type), slot, inner), total)
    return [
        (x, builder.load(total, typ=start.type)) for x, total in zip(slots, totals, strict=True)
    ]


def _fold_across(
    emit: RowEmitter,
    shape: Shape,
    start: np.ndarray,
    axes: Shape,
    step: Callable[[ir.Value, Place, Place], ir.Value],
    most: int,
) -> Row:
    """Keeps the totals of `most` of the result's elements in registers."""
    result = emit.new_row(shape, start.dtype)
    sizes = shape or (1,)
    axis = int(np.argmax(sizes))
    with emit.each([1 if n == axis else size for n, size in enumerate(sizes)]) as outer:
        for first, count in emit.chunks(sizes[axis], most):
            own = (emit.sum([first], [1], n) for n in range(count))
            places = [(*outer[:axis], x, *outer[axis + 1 :])[: len(shape)] for x in own]
            for place, total in _folded(emit, places, emit.math.constant(start), axes, step):
                emit.put(result, place, total)
    return result


def reduced(emit: RowEmitter, row: Row, axes: Sequence[int], reduction: Reduction) -> Row:
    kept, axes = [n for n in range(len(row.shape)) if n not in axes], sorted(axes)
    shape, dtype = tuple(row.shape[n] for n in kept), arithmetic_dtype(row.dtype)
    combine, start = combining(reduction, dtype), reduction.identity(dtype)
    wide = emit.converted(row, dtype)
    if row.direction is not ALONG:
        wide = emit.transposed(emit.across(wide), [*kept, *axes])

        def step(total: ir.Value, place: Place, inner: Place) -> ir.Value:
            return combine(emit.math, total, wide.at(place + inner))

        most = 4 if row.cost <= _MOST_COPIED_COST else 1
        result = _fold_across(emit, shape, start, wide.shape[len(kept) :], step, most)
    elif len(row.shape) - 1 in axes:
        result = _fold_lanes(emit, emit.transposed(wide, [*kept, *axes]), shape, start, combine)
    else:
        wide = emit.transposed(wide, [*kept[:-1], *axes, kept[-1]])

        def step_along(total: ir.Value, place: Place, inner: Place) -> ir.Value:
            return combine(emit.math, total, wide.at((*place[:-1], *inner, place[-1])))

        result, sizes = emit.new_row(shape, dtype, ALONG), wide.shape[len(kept) - 1 : -1]
        with emit.elements(shape, ALONG) as place:
            emit.put(
                result, *_folded(emit, [place], emit.math.constant(start), sizes, step_along)[0]
            )
    return emit.converted(result, row.dtype)


def _fold_lanes(
    emit: RowEmitter, row: Row, shape: Shape, start: np.ndarray, combine: transfers.Combine
) -> Row:
    """Folds the last axes of a row, first to a vector for each edge and then to a lane for each."""
    builder, first = emit.builder, emit.math.constant(start)
    partial = emit.new_row((*shape, LANES), row.dtype, ALONG)
    with emit.each_edge(), emit.each(shape) as place:
        total = emit.variable(first.type, first)
        with emit.vectors(row.shape[len(shape) :]) as inner:
            old = builder.load(total, typ=first.type)
            new = combine(emit.math, old, row.at(place + inner))
            builder.store(emit.without_overlap(row.shape[-1], inner[-1], new, old), total)
        emit.put(partial, (*place, 0), builder.load(total, typ=first.type))
    result = emit.new_row(shape, row.dtype)
    with emit.each(shape) as place:
        vectors = [emit.math.load(x, row.dtype, False) for x in emit.starts(partial, (*place, 0))]
        emit.put(result, place, transfers.folded(emit.math, vectors, combine))
    return result


class _Factor:
    """One side of a product, whose axes are each a batch, free or contracted one."""

    def __init__(self, row: Row, contracted: Sequence[int], batch: Sequence[int]):
        self.row, self.batch, self.contracted = row, batch, contracted
        self.free = [n for n in range(len(row.shape)) if n not in (*contracted, *batch)]

    def size(self, axes: Sequence[int]) -> int:
        return math.prod(self.row.shape[n] for n in axes)

    def goes_along(self, axes: Sequence[int]) -> bool:
        """Whether its vectors can run along the last of these axes."""
        return self.row.goes_along and [*axes[-1:]] == [len(self.row.shape) - 1]

    def arranged(self, emit: RowEmitter, row: Row, free_last: bool = False) -> Row:
        """Its `row`, as the caller reads that, with three axes: batch, free and contracted."""
        groups = self.batch, *(self.free, self.contracted)[:: -1 if free_last else 1]
        row = emit.transposed(row, [n for axes in groups for n in axes])
        return emit.reshaped(row, [*map(self.size, groups)])


def _factors(emit: RowEmitter, rows: Sequence[Row], numbers: Any, dtype: np.dtype) -> list[_Factor]:
    converted = (emit.converted(x, dtype) for x in rows)
    return [_Factor(*each) for each in zip(converted, *numbers, strict=True)]


def _in_registers(emit: RowEmitter, dtype: np.dtype) -> int:
    return max(1, emit.accumulators * 4 // dtype.itemsize)


def product(emit: RowEmitter, rows: Sequence[Row], numbers: Any, aval: Any) -> Row:
    """`lax.dot_general` with the result type `aval`."""
    left, right = both = _factors(emit, rows, numbers, arithmetic_dtype(aval.dtype))
    is_few = left.size(left.free) * right.size(right.free) <= MOST_SUMMED_ALONG
    if right.goes_along(right.free):
        result = _product_along(emit, left, right)
    elif left.goes_along(left.free) and right.size(right.free) == 1:
        result = _product_along(emit, right, left)
    elif is_few and all(x.goes_along(x.contracted) for x in both):
        result = _summed_along(emit, left, right)
    else:
        result = _product_across(emit, left, right)
    return emit.converted(emit.reshaped(result, aval.shape), aval.dtype)


def _product_across(emit: RowEmitter, *factors: _Factor) -> Row:
    left, right = (x.arranged(emit, emit.cheap(emit.across(x.row))) for x in factors)
    dtype = left.dtype

    def step(total: ir.Value, place: Place, inner: Place) -> ir.Value:
        batch, *free = place
        x, y = (row.at((batch, n, *inner)) for row, n in zip((left, right), free, strict=True))
        return emit.math.multiply_add(x, y, total, dtype)

    shape, most = (*left.shape[:2], right.shape[1]), _in_registers(emit, dtype)
    return _fold_across(emit, shape, np.zeros((), dtype), left.shape[2:], step, most)


def _product_along(emit: RowEmitter, first: _Factor, second: _Factor) -> Row:
    """Several edges at a time, which can share each vector of a parameter matrix."""
    left = first.arranged(emit, emit.one_by_one(first.row))
    right = second.arranged(emit, emit.cheap(second.row), free_last=True)
    dtype, shape = left.dtype, (*left.shape[:2], right.shape[2])

    def step(total: ir.Value, edge: Word, inner: Place) -> ir.Value:
        with emit.on_edge(edge):
            x, y = left.at((batch, free, *inner)), right.at((batch, *inner, column))
        return emit.math.multiply_add(x, y, total, dtype)

    result, most = emit.new_row(shape, dtype, ALONG), _in_registers(emit, dtype)
    with emit.vectors(shape) as (batch, free, column):
        for start, count in emit.chunks(LANES, most):
            edges = [emit.sum([start], [1], n) for n in range(count)]
            for edge, total in _folded(emit, edges, emit.math.zeros(dtype), left.shape[2:], step):
                with emit.on_edge(edge):
                    emit.put(result, (batch, free, column), total)
    return result


def _summed_along(emit: RowEmitter, *factors: _Factor) -> Row:
    left, right = (x.arranged(emit, x.row) for x in factors)

    def at(place: Place) -> ir.Value:
        batch, first, second, inner = place
        return emit.builder.fmul(left.at((batch, first, inner)), right.at((batch, second, inner)))

    shape = (*left.shape[:2], *right.shape[1:])
    return reduced(emit, Row(shape, left.dtype, at, ALONG), [3], ADD)


def add_rows(emit: RowEmitter, address: ir.Value, row: Row, reduction: Reduction) -> None:
    """Folds wide rows into one total, and narrow ones into a total for each lane."""
    combine = combining(reduction, row.dtype)
    if not is_wide(row.shape):
        row, totals = emit.across(row), emit.row_at(address, row.shape, row.dtype, ACROSS)
        with emit.each(row.shape) as place:
            emit.put(totals, place, combine(emit.math, totals.at(place), row.at(place)))
        return

    def step(total: ir.Value, place: Place, edge: Place) -> ir.Value:
        with emit.on_edge(*edge):
            return combine(emit.math, total, row.at(place))

    row, start = emit.along(row), emit.math.constant(reduction.identity(row.dtype))
    with emit.vectors(row.shape) as place:
        ((_, total),) = _folded(emit, [place], start, (LANES,), step)
        target = emit.moved(address, emit.flat(place, row.shape), row.dtype.itemsize)
        old = emit.math.load(target, row.dtype, repeats=False)
        new = emit.without_overlap(row.shape[-1], place[-1], combine(emit.math, old, total), old)
        emit.builder.store(new, target, align=1)


def add_products(
    emit: RowEmitter, address: ir.Value, rows: Sequence[Row], numbers: Any, kept: np.dtype
) -> None:
    """Adds the products of all the tile's edges to the one array at `address`, of the dtype `kept`.

    This is the gradient of a parameter matrix. Vectors run along the matrix's rows, however short.
    """
    dtype = max((x.dtype for x in rows), key=lambda own: own.itemsize)
    first, second = _factors(emit, rows, numbers, dtype)
    left = first.arranged(emit, emit.one_by_one(first.row))
    right = second.arranged(emit, second.row, free_last=True)
    (batches, height, depth), width = left.shape, right.shape[2]
    if not (right.direction is ALONG and right.locate):
        right = emit.copied(right, ALONG)

    def step(total: ir.Value, free: Word, place: Place) -> ir.Value:
        inner, edge = place
        assert right.locate
        with emit.on_edge(edge):
            x = math.shuffle(left.at((batch, free, inner)), [0] * math.lanes)
            y = math.load(right.locate((batch, inner, column)), dtype, repeats=False)
        return math.multiply_add(x, y, total, dtype)

    with emit.loop(batches) as batch:
        for top, count in emit.chunks(height, _in_registers(emit, dtype)):
            own = [emit.sum([top], [1], n) for n in range(count)]
            for column, lanes in emit.chunks(width, LANES):
                math = Arithmetic(emit.builder, lanes)
                for free, total in _folded(emit, own, math.zeros(dtype), (depth, LANES), step):
                    at = emit.flat((batch, free, column), (batches, height, width))
                    target = emit.moved(address, at, kept.itemsize)
                    new = math.add(
                        math.load(target, kept, False), math.convert(total, dtype, kept), kept
                    )
                    emit.builder.store(new, target, align=1)
