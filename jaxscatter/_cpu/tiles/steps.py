"""The equations of a body, as operations on the rows of a tile."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jaxscatter._cpu import operations
from jaxscatter._cpu.tiles import folds
from jaxscatter._cpu.tiles.emitter import Emitter, Place, Row, Word, spread, transposed
from jaxscatter._dtypes import is_narrow_float, kind
from jaxscatter._jaxprs import aval_of
from jaxscatter._reductions import ADD, MAX, MIN, MUL

_MOST_FUSED_COST = 24  # past which a loop would run out of registers
_REDUCTIONS = {
    "reduce_sum": ADD,
    "reduce_prod": MUL,
    "reduce_min": MIN,
    "reduce_max": MAX,
    "reduce_and": MIN,
    "reduce_or": MAX,
}


def holds(dtype: np.dtype) -> bool:
    """Whether a tile can hold rows of this dtype."""
    if kind(dtype) == "float":
        return not is_narrow_float(dtype) or dtype.itemsize == 2
    return kind(dtype) in ("bool", "integer") and dtype.kind in "biu"


def why_not(equation: JaxprEqn) -> str | None:
    name = equation.primitive.name
    if name == "dot_general":
        avals = [*map(aval_of, (*equation.invars, *equation.outvars))]
        is_plain = isinstance(equation.params["precision"], tuple | None)
        if not (is_plain and all(kind(x.dtype) == "float" for x in avals)):
            return "the kernels multiply only matrices of floats, in their own precision"
    if name in ("reduce_and", "reduce_or") and kind(aval_of(equation.invars[0]).dtype) != "bool":
        return f"the kernels have `{name}` only for bools"
    if name in _REDUCTIONS or hasattr(Steps, f"_{name}"):
        return None
    return operations.why_not_on_rows(equation)


@dataclasses.dataclass(frozen=True)
class Steps:
    """A method with a primitive's name takes the result's type, the operands and the parameters."""

    emit: Emitter

    def __call__(self, equation: JaxprEqn, rows: Sequence[Row]) -> list[Row]:
        name, aval = equation.primitive.name, aval_of(equation.outvars[0])
        if name in _REDUCTIONS:
            return [self._reduced(name, aval, rows[0], equation.params["axes"])]
        if method := getattr(self, f"_{name}", None):
            result = method(aval, *rows, **equation.params)
            return list(result) if equation.primitive.multiple_results else [result]
        return [self._elementwise(name, aval, rows, equation.params)]

    def _elementwise(self, name: str, aval: Any, rows: Sequence[Row], params: Any) -> Row:
        emit, dtypes = self.emit, [x.dtype for x in rows]
        rows = [spread(x if x.size == aval.size else emit.cheap(x), aval.shape) for x in rows]

        def at(place: Place) -> Any:
            return emit.math.apply(name, dtypes, aval.dtype, [x.at(place) for x in rows], params)

        cost = operations.cost(name, dtypes[0]) + sum(x.cost for x in rows)
        stretches = frozenset[range]().union(*(x.stretches for x in rows))
        row = Row(aval.shape, aval.dtype, at, cost, stretches)
        return emit.stored(row) if cost > _MOST_FUSED_COST else row

    def _reduced(self, name: str, aval: Any, row: Row, axes: Sequence[int]) -> Row:
        if row.size == aval.size:
            return self.emit.reshaped(row, aval.shape)
        return folds.reduced(self.emit, row, axes, _REDUCTIONS[name], _REDUCTIONS[name].name)

    def _dot_general(self, aval: Any, *rows: Row, dimension_numbers: Any, **_: Any) -> Row:
        return folds.product(self.emit, rows, dimension_numbers, aval)

    def _squeeze(self, aval: Any, row: Row, **_: Any) -> Row:
        return self.emit.reshaped(row, aval.shape)

    _copy = _name = _stop_gradient = _squeeze

    def _reshape(self, aval: Any, row: Row, *, dimensions: Any, **_: Any) -> Row:
        return self.emit.reshaped(transposed(row, dimensions or ()), aval.shape)

    def _transpose(self, aval: Any, row: Row, *, permutation: Any) -> Row:
        return transposed(row, permutation)

    def _broadcast_in_dim(self, aval: Any, row: Row, *, broadcast_dimensions: Any, **_: Any) -> Row:
        sizes = dict(zip(broadcast_dimensions, row.shape, strict=True))
        row = transposed(row, np.argsort(broadcast_dimensions).tolist())
        row = row if row.size == aval.size else self.emit.cheap(row)
        shape = [sizes.get(axis, 1) for axis in range(aval.ndim)]
        return spread(self.emit.reshaped(row, shape), aval.shape)

    def _tile(self, aval: Any, row: Row, *, reps: Any) -> Row:
        pairs = [*zip(reps, row.shape, strict=True)]
        row = self.emit.reshaped(self.emit.cheap(row), [n for _, x in pairs for n in (1, x)])
        return self.emit.reshaped(spread(row, tuple(itertools.chain(*pairs))), aval.shape)

    def _stepping(self, starts: Any, steps: Any) -> Callable[[Place], Iterator[Word]]:
        each = [*zip(map(int, starts), steps or [1] * len(starts), strict=True)]
        return lambda place: (
            self.emit.sum([x], [step], start) for x, (start, step) in zip(place, each, strict=True)
        )

    def _slice(self, aval: Any, row: Row, *, start_indices: Any, strides: Any, **_: Any) -> Row:
        return row.view(aval.shape, self._stepping(start_indices, strides))

    def _rev(self, aval: Any, row: Row, *, dimensions: Any) -> Row:
        starts = [size - 1 if n in dimensions else 0 for n, size in enumerate(row.shape)]
        return row.view(row.shape, self._stepping(starts, [-1 if x else 1 for x in starts]))

    def _from(self, start: int, axis: int, rank: int) -> Callable[[Place], Iterator[Word]]:
        return self._stepping([start * (n == axis) for n in range(rank)], None)

    def _split(self, aval: Any, row: Row, *, sizes: Any, axis: int) -> Iterator[Row]:
        for size, end in zip(sizes, itertools.accumulate(sizes), strict=True):
            shape = (*row.shape[:axis], int(size), *row.shape[axis + 1 :])
            yield row.view(shape, self._from(end - size, axis, len(shape)))

    def _unstack(self, aval: Any, row: Row, *, axis: int) -> Iterator[Row]:
        parts = self._split(aval, row, sizes=[1] * row.shape[axis], axis=axis)
        return (self.emit.reshaped(x, aval.shape) for x in parts)

    def _concatenate(self, aval: Any, *rows: Row, dimension: int) -> Row:
        result, start = self.emit.new_row(aval.shape, aval.dtype), 0
        for row in rows:
            self.emit.fill(result, row, self._from(start, dimension, aval.ndim))
            start += row.shape[dimension]
        return result

    def _stack(self, aval: Any, *rows: Row, axis: int) -> Row:
        shape = (*aval.shape[:axis], 1, *aval.shape[axis + 1 :])
        parts = (self.emit.reshaped(x, shape) for x in rows)
        return self._concatenate(aval, *parts, dimension=axis)

    def _pad(self, aval: Any, row: Row, value: Row, *, padding_config: Any) -> Row:
        """Negative padding cuts elements off."""
        result = self.emit.stored(spread(self.emit.cheap(value), aval.shape))
        if not aval.shape:
            return row
        steps = [1 + between for _, _, between in padding_config]
        kept = [
            [n for n in range(size) if 0 <= low + n * step < length]
            for size, length, (low, _, _), step in zip(
                row.shape, aval.shape, padding_config, steps, strict=True
            )
        ]
        if all(kept):
            part = row.view([*map(len, kept)], self._stepping([x[0] for x in kept], None))
            each = zip(padding_config, kept, steps, strict=True)
            starts = [low + x[0] * step for (low, _, _), x, step in each]
            self.emit.fill(result, part, self._stepping(starts, steps))
        return result
