"""The loops of every kernel, in Numba.

They take the operations on a single value or row as function addresses. `codegen` supplies those
as constants and LLVM inlines them, so each loop is written and compiled by Numba only once. Each
operation is called with the slab, the three loop counters and a position.
"""

from typing import Any

from numba import int64, uint64

from jaxscatter._cpu.formats import MODE, RING, SLAB
from jaxscatter._cpu.intrinsics import call, rarely

_GOLDEN_RATIO = 0x9E3779B1  # of 2**32: multiplying by it spreads neighbours evenly


def locate(slab: Any, a: int, b: int, c: int, read_index: int, rank: int, signed: int) -> int:
    """The flat position that an index tuple names, or -1. Every table access goes through here."""
    position = 0
    for axis in range(rank):
        size = slab[SLAB.sizes + axis]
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
    return position


def direct(
    slab: Any, find: int, apply: int, miss: int, prefetch: int, prefetch_run: int, lookahead: int
) -> int:
    """Visits every value in order. Returns whether any index was out of range."""
    lost = 0
    inner = slab[SLAB.inner]
    for a in range(slab[SLAB.outer]):
        for b in range(slab[SLAB.middle]):
            call(prefetch_run, slab, a, b, 0, 0)
            for c in range(inner):
                if lookahead:
                    later = min(c + lookahead, inner - 1)
                    call(prefetch, slab, a, b, later, call(find, slab, a, b, later, 0))
                position = call(find, slab, a, b, c, 0)
                if rarely(position < 0):
                    lost = 1
                    call(miss, slab, a, b, c, 0)
                else:
                    call(apply, slab, a, b, c, position)
    return lost


def owned(slab: Any, ring: Any, find: int, apply: int, prefetch: int, lookahead: int) -> int:
    """Visits, in order, the values that land on this task's share of the positions.

    Blocks of positions are dealt to the tasks by a hash, which balances sorted and skewed indices.
    A task's own values are queued without a branch, since that branch could not be predicted. Only
    the owner of position 0 reports an index out of range, because it alone may write the mark.
    """
    lost = 0
    inner, owners, shift = slab[SLAB.inner], slab[SLAB.owners], slab[SLAB.owner_shift]
    owner = slab[SLAB.task] % owners
    for a in range(slab[SLAB.outer]):
        for b in range(slab[SLAB.middle]):
            start = head = tail = 0
            while start < inner:
                stop = min(start + RING // 2, inner)
                for c in range(start, stop):
                    position = call(find, slab, a, b, c, 0)
                    if rarely(position < 0):
                        lost = 1
                        continue
                    ring[head & (RING - 1)] = c
                    ring[RING + (head & (RING - 1))] = position
                    share = ((position >> shift) * _GOLDEN_RATIO & 0xFFFFFFFF) * owners >> 32
                    head += share == owner
                start = stop
                while tail < (head if stop == inner else head - lookahead):
                    later = min(tail + lookahead, head - 1) & (RING - 1)
                    call(prefetch, slab, a, b, ring[later], ring[RING + later])
                    now = tail & (RING - 1)
                    call(apply, slab, a, b, ring[now], ring[RING + now])
                    tail += 1
    return lost if owner == 0 else 0
