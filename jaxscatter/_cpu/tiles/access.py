"""Moves rows between a tile and the arrays of a call."""

import dataclasses
import math

import numpy as np
from llvmlite import ir

from jaxscatter._cpu.arithmetic import POINTER, WORD
from jaxscatter._cpu.emitter import LANES, LINE, Place, Word, strides
from jaxscatter._cpu.tiles import transfers
from jaxscatter._cpu.tiles.rows import ALONG, Row, RowEmitter, is_wide
from jaxscatter._layout import Shape

_ADDRESS = np.dtype(np.int64)


@dataclasses.dataclass(frozen=True)
class Array:
    """An array that has a row at each position.

    Attributes:
      steps: the elements from one to the next along each axis of a row.
      inner: how many of those axes come after the positions.
      position_step: the elements from one position to the next.
    """

    address: ir.Value
    dtype: np.dtype
    shape: Shape
    steps: list[int]
    inner: int
    position_step: int

    @classmethod
    def of(cls, address: ir.Value, whole: Shape, axis: int, row: Shape, dtype: np.dtype) -> Array:
        """The positions are the `axis` of the `whole`. There a row may have axes of its own."""
        steps = strides(whole)
        position_step = steps.pop(axis)
        steps[axis:axis] = [0] * (len(row) - len(steps))
        return cls(address, dtype, row, steps, len(whole) - axis - 1, position_step)

    def addresses(self, emit: RowEmitter, positions: Row, otherwise: ir.Value | None = None) -> Row:
        """Where each contiguous *run* of a row starts. Runs cover the axes that this row lacks.

        Args:
          positions: has size 1 on each axis that it does not vary along, or has no axes.
          otherwise: the address for a position of -1.
        """
        builder, shape, cut = emit.builder, self.shape, len(self.shape)
        sizes = positions.shape or (1,) * len(shape)
        while cut > len(shape) - self.inner and sizes[cut - 1] == 1:
            if shape[cut - 1] > 1 and self.steps[cut - 1] != math.prod(shape[cut:]):
                break
            cut -= 1
        positions = emit.reshaped(positions, sizes[:cut]).repeated(shape[:cut])
        step = emit.math.constant(np.array(self.position_step * self.dtype.itemsize, _ADDRESS))

        def everywhere(address: ir.Value) -> ir.Value:
            return emit.everywhere(builder.ptrtoint(address, WORD), WORD)

        def at(place: Place) -> ir.Value:
            start = emit.moved(self.address, emit.sum(place, self.steps[:cut]), self.dtype.itemsize)
            position = positions.at(place)
            offset = builder.mul(builder.zext(position, step.type), step)
            found = builder.add(everywhere(start), offset)
            if otherwise is None:
                return found
            is_lost = builder.icmp_signed("<", position, emit.math.zeros(positions.dtype))
            return builder.select(is_lost, everywhere(otherwise), found)

        return Row(shape[:cut], _ADDRESS, at, cost=1, stretches=positions.stretches)


def _pointers(emit: RowEmitter, addresses: Row, place: Place, count: int = LANES) -> list[ir.Value]:
    vector, builder = addresses.at(place), emit.builder
    lanes = (builder.extract_element(vector, WORD(n)) for n in range(count))
    return [builder.inttoptr(x, POINTER) for x in lanes]


def _of_edge(emit: RowEmitter, addresses: Row, shape: Shape, size: int, place: Place) -> ir.Value:
    """The address of one element of the current edge. The addresses must be stored."""
    assert addresses.locate
    cut = len(addresses.shape)
    start = emit.builder.load(addresses.locate(place[:cut]), typ=POINTER)
    return emit.moved(start, emit.flat(place[cut:], shape[cut:]), size)


def _stored(emit: RowEmitter, addresses: Row) -> Row:
    return emit.copied(addresses, addresses.direction)


def read(emit: RowEmitter, array: Array, addresses: Row, ahead: Row | None = None) -> Row:
    """`ahead` has the addresses of the next tile, which is prefetched at the pace of this one."""
    shape, dtype, cut = array.shape, array.dtype, len(addresses.shape)
    width = math.prod(shape[cut:])
    ahead = _stored(emit, ahead) if ahead and width * dtype.itemsize >= LINE else None
    if is_wide(shape[cut:]):
        addresses = _stored(emit, addresses)
        if not ahead and addresses.size > 1:
            ahead = _of_next_edge(emit, addresses)
        return _in_place(emit, shape, dtype, addresses, ahead)
    row = emit.new_row(shape, dtype)
    runs = emit.reshaped(row, (*shape[:cut], width))
    with emit.each(shape[:cut]) as place:

        def next_start(edge: Word) -> ir.Value:
            assert ahead
            with emit.on_edge(edge):
                return _of_edge(emit, ahead, ahead.shape, dtype.itemsize, place)

        starts, later = _pointers(emit, addresses, place), next_start if ahead else None
        for column, vector in transfers.load(emit, starts, width, dtype, later):
            emit.put(runs, (*place, column), vector)
    return row


def _of_next_edge(emit: RowEmitter, addresses: Row) -> Row:
    """Where an edge has several runs, a whole tile would be too far to look ahead."""

    def locate(place: Place) -> ir.Value:
        assert addresses.locate and emit.edge is not None
        with emit.on_edge(emit.lesser(emit.sum([emit.edge], [1], 1), LANES - 1)):
            return addresses.locate(place)

    return dataclasses.replace(addresses, locate=locate, packed=None)


def _in_place(
    emit: RowEmitter, shape: Shape, dtype: np.dtype, addresses: Row, ahead: Row | None
) -> Row:
    """A wide row, whose vectors are loaded from the array where they are used."""
    size = dtype.itemsize

    def at(place: Place) -> ir.Value:
        if ahead:
            start, length = _of_edge(emit, ahead, shape, size, place), LANES * size
            is_aligned = shape[-1] * size % min(LINE, length) == 0
            for offset in (*range(0, length, LINE), *([] if is_aligned else [length - 1])):
                emit.prefetch(emit.moved(start, offset))
        return emit.math.load(_of_edge(emit, addresses, shape, size, place), dtype, repeats=False)

    def packed(other: Shape) -> Row:
        return _in_place(
            emit, other, dtype, emit.reshaped(addresses, ()), ahead and emit.reshaped(ahead, ())
        )

    stretches = addresses.stretches | (ahead.stretches if ahead else frozenset())
    return Row(shape, dtype, at, ALONG, 0, stretches, None, packed if addresses.size == 1 else None)


def read_neighbours(emit: RowEmitter, array: Array, addresses: Row) -> Row:
    """For consecutive edges of an array whose last axis is the edges."""
    row = emit.new_row(array.shape, array.dtype)
    runs = emit.reshaped(row, addresses.shape)
    with emit.each(runs.shape) as place:
        (start,) = _pointers(emit, addresses, place, 1)
        emit.put(runs, place, emit.math.load(start, array.dtype, repeats=False))
    return row


def write_neighbours(emit: RowEmitter, row: Row, addresses: Row) -> None:
    runs = emit.reshaped(emit.across(row), addresses.shape)
    with emit.each(runs.shape) as place:
        emit.builder.store(runs.at(place), *_pointers(emit, addresses, place, 1), align=1)


def prefetch_starts(emit: RowEmitter, addresses: Row) -> None:
    with emit.each(addresses.shape) as place:
        for start in _pointers(emit, addresses, place):
            emit.prefetch(start)


def write(emit: RowEmitter, row: Row, addresses: Row, combine: transfers.Combine | None) -> None:
    """Stores a row, or folds it into what is there. The edges take their turns in order."""
    shape, dtype, cut = row.shape, row.dtype, len(addresses.shape)
    if row.goes_along and cut < len(shape):
        addresses = _stored(emit, addresses)
        with emit.elements(shape, ALONG) as place:
            target, new = _of_edge(emit, addresses, shape, dtype.itemsize, place), row.at(place)
            if combine:
                old = emit.math.load(target, dtype, repeats=False)
                new = emit.without_overlap(shape[-1], place[-1], combine(emit.math, old, new), old)
            emit.builder.store(new, target, align=1)
        return
    width = math.prod(shape[cut:])
    runs = emit.reshaped(emit.cheap(emit.across(row)), (*shape[:cut], width))
    with emit.each(shape[:cut]) as place:
        starts = _pointers(emit, addresses, place)
        transfers.store(emit, starts, lambda x: runs.at(place + x), width, dtype, combine)
