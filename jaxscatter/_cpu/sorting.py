"""A stable counting sort in two kernels. Each task counts a chunk of the keys, and then places it.

Both take an array of `Sizes` first, so one pair serves every shape.
"""

import dataclasses
from functools import partial
from typing import NamedTuple

import numpy as np
from jax.core import ShapedArray
from llvmlite import ir

from jaxscatter._cpu import schedule, tasks
from jaxscatter._cpu.arithmetic import WORD
from jaxscatter._cpu.emitter import Emitter, Word, filled_with
from jaxscatter._cpu.nests import Plan
from jaxscatter._dtypes import position_dtype

_SHORTEST_CHUNK = 1 << 15
_LOOKAHEAD = 24


class Sizes(NamedTuple):
    """There are `length` keys, of `values` different values."""

    length: int
    values: int
    chunks: int
    chunk_length: int

    @classmethod
    def of(cls, length: int, values: int) -> Sizes:
        """Each task reads all the counts, which must not take longer than its own keys do."""
        affordable = min(length // _SHORTEST_CHUNK, int((length / values) ** 0.5))
        chunks = max(1, min(schedule.thread_count(), affordable))
        return cls(length, values, chunks, -(-length // chunks))


def plans(sizes: Sizes, keys: np.dtype, gives_keys: bool) -> tuple[Plan, Plan]:
    """The first takes the keys and gives the counts.

    The second takes both. It gives the ordinals in order; the place among them at which each value
    starts, and then their end; and if it `gives_keys`, those in order.
    """
    dtype = position_dtype(sizes.length + 1)
    widths = keys.itemsize, dtype.itemsize
    counts = [ShapedArray((sizes.chunks, sizes.values), dtype)]
    results = [ShapedArray((n,), dtype) for n in (sizes.length, sizes.values + 1)]
    results += [ShapedArray((sizes.length,), keys)] * gives_keys
    count = tasks.plan(partial(_count, *widths), ("count", widths), 2, counts, sizes.chunks)
    key = "place", widths, gives_keys
    place = tasks.plan(partial(_place, *widths), key, 3, results, sizes.chunks)
    return count, dataclasses.replace(place, tile_bytes=sizes.values * dtype.itemsize)


def _chunk(emit: Emitter, sizes: Sizes, number: ir.Value) -> list[Word]:
    start = emit.builder.mul(number, sizes.chunk_length)
    return [start, emit.lesser(emit.builder.add(start, sizes.chunk_length), sizes.length)]


def _key(emit: Emitter, keys: ir.Value, ordinal: Word, key_size: int, sizes: Sizes) -> ir.Value:
    """One that is too large counts as the last."""
    return emit.lesser(emit.read(keys, ordinal, key_size), emit.sum([sizes.values], [1], -1))


def _counted(emit: Emitter, key: ir.Value, counts: ir.Value, size: int) -> ir.Value:
    """Adds one to a key's count, and gives the old one."""
    old = emit.read(counts, key, size)
    emit.write(counts, key, size, emit.builder.add(old, WORD(1)))
    return old


def _count(
    key_size: int,
    size: int,
    builder: ir.IRBuilder,
    number: ir.Value,
    scratch: ir.Value,
    arrays: list[ir.Value],
) -> int:
    emit, (given, keys, counts) = Emitter(builder, scratch), arrays
    sizes = Sizes(*(emit.read(given, n) for n in range(len(Sizes._fields))))
    own, dtype = emit.moved(counts, builder.mul(number, sizes.values), size), np.dtype(f"i{size}")
    emit.set_all(own, 0, sizes.values, dtype, filled_with(np.zeros((), dtype)))
    start, stop = _chunk(emit, sizes, number)
    with emit.between(start, stop) as ordinal:
        _counted(emit, _key(emit, keys, ordinal, key_size, sizes), own, size)
    return 0


def _place(
    key_size: int,
    size: int,
    builder: ir.IRBuilder,
    number: ir.Value,
    cursors: ir.Value,
    arrays: list[ir.Value],
) -> int:
    emit, (given, keys, counts, order, starts, *in_order) = Emitter(builder, cursors), arrays
    sizes = Sizes(*(emit.read(given, n) for n in range(len(Sizes._fields))))
    start, stop = _chunk(emit, sizes, number)
    is_first, total = builder.icmp_unsigned("==", number, WORD(0)), emit.variable(WORD, WORD(0))
    with emit.loop(sizes.values) as value:
        first = emit.read(total, 0)
        with builder.if_then(is_first):
            emit.write(starts, value, size, first)
        with emit.loop(sizes.chunks) as chunk:
            with builder.if_then(builder.icmp_unsigned("==", chunk, number)):
                emit.write(cursors, value, size, emit.read(total, 0))
            count = emit.read(counts, builder.add(builder.mul(chunk, sizes.values), value), size)
            builder.store(builder.add(emit.read(total, 0), count), total)
        for target in in_order:  # each task writes those that belong in its own chunk
            run = emit.greater(first, start), emit.lesser(emit.read(total, 0), stop)
            with emit.between(*run) as place:
                emit.write(target, place, key_size, value)
    with builder.if_then(is_first):
        emit.write(starts, sizes.values, size, sizes.length)
    last = emit.sum([sizes.length], [1], -1)
    with emit.between(start, stop) as ordinal:
        later = emit.lesser(emit.sum([ordinal], [1], _LOOKAHEAD), last)
        cursor = emit.read(cursors, _key(emit, keys, later, key_size, sizes), size)
        emit.prefetch(emit.moved(order, cursor, size))
        place = _counted(emit, _key(emit, keys, ordinal, key_size, sizes), cursors, size)
        emit.write(order, place, size, ordinal)
    return 0
