"""Moves rows between arrays, where an edge's elements are neighbours, and a tile's vectors."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from llvmlite import ir

from jaxscatter._cpu.arithmetic import Arithmetic
from jaxscatter._cpu.emitter import LANES, LINE, Emitter, Place, Word

_SQUARE = 4  # every processor shuffles fastest within groups of four numbers


def load(
    emit: Emitter,
    starts: Sequence[ir.Value],
    width: int,
    dtype: np.dtype,
    ahead: Callable[[Word], ir.Value] | None = None,
) -> Iterator[tuple[Word, ir.Value]]:
    """Each column's number and vector. A lane has `width` elements from its start.

    `ahead` gives a lane's start in the next tile, which is prefetched at the pace of this one.
    """
    math = emit.math
    for first, count in emit.chunks(width, _SQUARE):
        if ahead and width * dtype.itemsize >= LINE:
            lines = _SQUARE * LANES * dtype.itemsize // LINE
            (done, _) = emit.unflat(first, (width, _SQUARE))
            for n in range(lines):
                line, lane = emit.unflat(emit.sum([done], [lines], n), (width, LANES))
                emit.prefetch(emit.moved(ahead(lane), line, LINE))
        narrow = Arithmetic(emit.builder, count)
        pieces = [narrow.load(emit.moved(x, first, dtype.itemsize), dtype, False) for x in starts]
        if count == 1:
            yield first, _joined(math, pieces)
            continue
        if count < _SQUARE:
            pieces = [math.shuffle(x, [n % count for n in range(_SQUARE)]) for x in pieces]
        squares = [_joined(math, pieces[n::_SQUARE]) for n in range(_SQUARE)]
        for column, vector in enumerate(_transposed(math, squares)[:count]):
            yield emit.sum([first], [1], column), vector


type Combine = Callable[[Arithmetic, ir.Value, ir.Value], ir.Value]  # an old vector and a new one


def store(
    emit: Emitter,
    starts: Sequence[ir.Value],
    column: Callable[[Place], ir.Value],
    width: int,
    dtype: np.dtype,
    combine: Combine | None = None,
) -> None:
    """The reverse of `load`. Lanes with the same start are stored in order."""
    for first, count in emit.chunks(width, _SQUARE):
        columns = [column((emit.sum([first], [1], n),)) for n in range(count)]
        squares = _transposed(emit.math, (columns * _SQUARE)[:_SQUARE]) if count > 1 else None
        narrow = Arithmetic(emit.builder, count)
        for lane, start in enumerate(starts):
            address = emit.moved(start, first, dtype.itemsize)
            if squares:
                picks = [lane - lane % _SQUARE + n for n in range(count)]
                piece = narrow.shuffle(squares[lane % _SQUARE], picks)
            else:
                piece = narrow.shuffle(columns[0], [lane])
            if combine:
                piece = combine(narrow, narrow.load(address, dtype, repeats=False), piece)
            emit.builder.store(piece, address, align=1)


def folded(math: Arithmetic, vectors: Sequence[ir.Value], combine: Combine) -> ir.Value:
    """A vector whose lane n joins all the lanes of vector n."""
    while (half := len(vectors) // 2) > 0:
        low = [n + LANES - half if n & half else n for n in range(LANES)]
        picks = low, [n + half for n in low]
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [combine(math, *(math.shuffle(x, own, y) for own in picks)) for x, y in pairs]
    return vectors[0]


def _joined(math: Arithmetic, pieces: Sequence[ir.Value]) -> ir.Value:
    while len(pieces) > 1:
        picks = list(range(2 * pieces[0].type.count))
        pieces = [math.shuffle(x, picks, y) for x, y in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]


def _transposed(math: Arithmetic, vectors: Sequence[ir.Value]) -> list[ir.Value]:
    """Four vectors hold squares of four by four side by side. Transposes each of those."""

    def mixed(x: ir.Value, y: ir.Value, *pattern: int) -> ir.Value:
        return math.shuffle(x, [at + n for at in range(0, LANES, _SQUARE) for n in pattern], y)

    halves = [
        [mixed(x, y, n, LANES + n, n + 1, LANES + n + 1) for x, y in (vectors[:2], vectors[2:])]
        for n in (0, 2)
    ]
    return [mixed(x, y, n, n + 1, LANES + n, LANES + n + 1) for x, y in halves for n in (0, 2)]
