"""The loops of every kernel, in Numba.

They take the operations on a single value or row as function addresses. `codegen` supplies those
as constants and LLVM inlines them, so each loop is written and compiled by Numba only once. Each
operation is called with the slab, the three loop counters and a position.
"""

from typing import Any

from numba import int64, uint64

from jaxscatter._cpu.formats import BATCH, BOUNDS, BUFFER, MODE, SLAB
from jaxscatter._cpu.intrinsics import at, call, lowest_bit, rarely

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
                index = min(max(index, 0), size - 1)
            if uint64(index) >= uint64(size):
                return -1
        position = position * size + index
    return position & _NOT_NEGATIVE


def direct(
    slab: Any, find: int, visit: int, prefetch: int, prefetch_run: int, lookahead: int, batch: int
) -> int:
    """Visits every value in order. Returns whether any index was out of range.

    If there is a `batch` operation, it visits one value or more, up to a given one, does its own
    prefetching, and returns where it stopped.
    """
    inner = slab[SLAB.inner]
    for a in range(slab[SLAB.outer]):
        for b in range(slab[SLAB.middle]):
            call(prefetch_run, slab, a, b, 0, 0)
            helped = 0
            if 0 < lookahead < inner:  # but sorted indices need no help
                gap = call(find, slab, a, b, lookahead, 0) - call(find, slab, a, b, 0, 0)
                streams = 0 < gap <= _SORTED_GAP * lookahead and not slab[SLAB.source_size]
                helped = 0 if streams or batch else inner - lookahead
            for c in range(helped):
                later = c + lookahead
                call(prefetch, slab, a, b, later, call(find, slab, a, b, later, 0))
                call(visit, slab, a, b, c, 0)
            c = helped
            while batch and c + BATCH + lookahead <= inner:
                c = call(batch, slab, a, b, c, inner - lookahead)
            while c < inner:
                call(visit, slab, a, b, c, 0)
                c += 1
    return slab[SLAB.lost]


def owned(
    slab: Any,
    ring: Any,
    find: int,
    apply: int,
    prefetch: int,
    screen: int,
    owner_of: int,
    lookahead: int,
) -> int:
    """Visits, in order, the values that land on this task's share of the positions.

    Each waits in `ring` while its rows are prefetched. Only the owner of position 0 reports an
    index out of range, because it alone may write the mark.
    """
    lost = 0
    owner = slab[SLAB.task] % slab[SLAB.owners]
    for a in range(slab[SLAB.outer]):
        for b in range(slab[SLAB.middle]):
            queued = 0
            for block in range((slab[SLAB.inner] + 63) >> 6):
                left = slab[SLAB.inner] - (block << 6)
                bits = call(screen, slab, a, b, block << 6, owner) if left >= 64 else ~(-1 << left)
                while bits:
                    c = (block << 6) + lowest_bit(bits)
                    bits = int64(uint64(bits) & (uint64(bits) - uint64(1)))
                    position = call(find, slab, a, b, c, 0)
                    if rarely(position < 0 or call(owner_of, slab, a, b, c, position) != owner):
                        lost |= position < 0
                        continue
                    call(prefetch, slab, a, b, c, position)
                    place = queued & (lookahead - 1)
                    if queued >= lookahead:
                        call(apply, slab, a, b, ring[2 * place], ring[2 * place + 1])
                    ring[2 * place], ring[2 * place + 1] = c, position
                    queued += 1
            for waiting in range(max(0, queued - lookahead), queued):
                place = waiting & (lookahead - 1)
                call(apply, slab, a, b, ring[2 * place], ring[2 * place + 1])
    return lost if owner == 0 else 0


def bounds(slab: Any, read_index: int, signed: int) -> int:
    """Finds this task's range of positions and of ascending indices, for the nests that follow.

    Task t starts where blocks of positions and blocks of updates add up to t, so no task has much
    of either. Whatever the indices are, ranges stay in bounds and cover the table.
    """
    count, size = slab[SLAB.inner], slab[SLAB.sizes]
    update_shift, position_shift = slab[SLAB.update_shift], slab[SLAB.position_shift]
    # Negative ids are padding, and callers put that last as often as first.
    negative = size if not signed or call(read_index, slab, 0, 0, count - 1, 0) < 0 else -1
    found = at(slab[SLAB.sizes + 1 + BUFFER.address])
    for end in range(2):
        task, position = slab[SLAB.task] + end, 0
        for seeks_position in (True, False):
            low, high, before, after = 0, count, 0, size
            while low < high:
                middle = (low + high) >> 1
                index = call(read_index, slab, 0, 0, middle, 0)
                index = negative if index < 0 else min(index, size)
                blocks = (middle >> update_shift) + (max(index, 0) >> position_shift)
                if blocks < task if seeks_position else index < position:
                    low, before = middle + 1, index
                else:
                    high, after = middle, index
            if seeks_position:
                position = (task - (low >> update_shift)) << position_shift
                position = max(0, min(max(position, before), after))
        found[BOUNDS.positions + end], found[BOUNDS.updates + end] = position, low
    return 0
