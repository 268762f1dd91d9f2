"""The loops of every kernel, in Numba.

They take the operations on a single value or row as function addresses. `codegen` supplies those
as constants and LLVM inlines them, so each loop is written and compiled by Numba only once. Each
loop runs along a slab's inner axis, at the counters `a` and `b` of the two outer ones. Each
operation is called with the slab, the three counters and a position.
"""

from typing import Any

from numba import int64, uint64

from jaxscatter._cpu.formats import BATCH, BOUNDS, BUFFER, MODE, SLAB
from jaxscatter._cpu.intrinsics import at, call, greater, lesser, lowest_bit, rarely

_SORTED_GAP = 8
_NOT_NEGATIVE = 2**63 - 1  # a mask that tells LLVM so, which spares callers a test


def locate(
    slab: Any, a: int, b: int, c: int, read_index: int, rank: int, signed: int, sizes: int
) -> int:
    """The flat position that an index tuple names, or -1. Every table access goes through here.

    `sizes` is where the slab holds the lengths of the axes.
    """
    position = 0
    for axis in range(rank):
        size = slab[sizes + axis] & _NOT_NEGATIVE
        index = call(read_index, slab, a, b, c, axis)
        if rarely(uint64(index) >= uint64(size)):
            if slab[SLAB.mode] == MODE.wrap:
                index = index % size if signed else int64(uint64(index) % uint64(size))
            elif index < 0:
                index = index + size * slab[SLAB.wrap_negative] if signed else size
            if slab[SLAB.mode] == MODE.clip:
                index = lesser(greater(index, 0), size - 1)
            if uint64(index) >= uint64(size):
                return -1
        position = position * size + index
    return position & _NOT_NEGATIVE


def direct(
    slab: Any, a: int, b: int, find: int, visit: int, prefetch: int, lookahead: int, batch: int
) -> int:
    """Visits every value in order.

    If there is a `batch` operation, it visits one value or more, up to a given one, does its own
    prefetching, and returns where it stopped.
    """
    c, inner = 0, slab[SLAB.inner]
    while batch and c + BATCH + lookahead <= inner:
        c = call(batch, slab, a, b, c, inner - lookahead)
    if 0 < lookahead < inner - c:
        gap = call(find, slab, a, b, lookahead, 0) - call(find, slab, a, b, 0, 0)
        is_sorted = 0 < gap <= _SORTED_GAP * lookahead
        while c + lookahead < inner and (slab[SLAB.further] or not is_sorted):
            later = c + lookahead
            call(prefetch, slab, a, b, later, call(find, slab, a, b, later, 0))
            call(visit, slab, a, b, c, 0)
            c += 1
    while c < inner:
        call(visit, slab, a, b, c, 0)
        c += 1
    return 0


def owned(
    slab: Any,
    a: int,
    b: int,
    ring: Any,
    find: int,
    apply: int,
    prefetch: int,
    screen: int,
    owner_of: int,
    lookahead: int,
) -> int:
    """Visits, in order, the values that land on this task's share of the positions.

    Each waits in `ring` while its rows are prefetched.
    """
    owner, inner = slab[SLAB.task] % slab[SLAB.owners], slab[SLAB.inner]
    first = queued = 0
    while first < inner:
        left = inner - first
        bits = call(screen, slab, a, b, first, owner) if left >= 64 else ~(-1 << left)
        while bits:
            c = first + lowest_bit(bits)
            bits = int64(uint64(bits) & (uint64(bits) - uint64(1)))
            position = call(find, slab, a, b, c, 0)
            if rarely((position < 0) | (call(owner_of, slab, a, b, c, position) != owner)):
                slab[SLAB.lost] |= position < 0
                continue
            call(prefetch, slab, a, b, c, position)
            place = 2 * (queued & (lookahead - 1))
            if queued >= lookahead:
                call(apply, slab, a, b, ring[place], ring[place + 1])
            ring[place], ring[place + 1] = c, position
            queued += 1
        first += 64
    waiting = greater(0, queued - lookahead)
    while waiting < queued:
        place = 2 * (waiting & (lookahead - 1))
        call(apply, slab, a, b, ring[place], ring[place + 1])
        waiting += 1
    return 0


def bounds(slab: Any, a: int, b: int, read_index: int, signed: int) -> int:
    """Finds this task's range of positions and of ascending indices, for the nests that follow.

    Task t starts where blocks of positions and blocks of updates add up to t, so no task has much
    of either. The indices must ascend, or the ranges would leave parts of the table unwritten.
    """
    count, size = slab[SLAB.inner], slab[SLAB.sizes]
    update_shift, position_shift = slab[SLAB.update_shift], slab[SLAB.position_shift]
    # Indices out of range belong to no task. Negative ones come either all first or all last.
    first, last = call(read_index, slab, a, b, 0, 0), call(read_index, slab, a, b, count - 1, 0)
    slab[SLAB.lost] |= (uint64(first) >= uint64(size)) | (uint64(last) >= uint64(size))
    negative = -1 if signed and first < 0 else size
    found = at(slab[SLAB.sizes + 1 + BUFFER.address])
    for end in range(2):
        task, position = slab[SLAB.task] + end, 0
        for seeks_position in (True, False):
            low, high, before, after = 0, count, 0, size
            while low < high:
                middle = (low + high) >> 1
                index = call(read_index, slab, a, b, middle, 0)
                index = negative if index < 0 else lesser(index, size)
                blocks = (middle >> update_shift) + (greater(index, 0) >> position_shift)
                if blocks < task if seeks_position else index < position:
                    low, before = middle + 1, index
                else:
                    high, after = middle, index
            if seeks_position:
                position = (task - (low >> update_shift)) << position_shift
                position = greater(0, lesser(greater(position, before), after))
        found[BOUNDS.positions + end], found[BOUNDS.updates + end] = position, low
    return 0
