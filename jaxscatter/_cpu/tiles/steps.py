"""The equations of a body, as operations on the rows of a tile."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jaxscatter._cpu import operations
from jaxscatter._cpu.emitter import Place
from jaxscatter._cpu.tiles import folds
from jaxscatter._cpu.tiles.rows import ACROSS, ALONG, Direction, Row, RowEmitter, is_wide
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

    emit: RowEmitter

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
        rows = [x if x.size == aval.size else emit.cheap(x) for x in rows]
        if any(x.direction is ALONG for x in rows):
            rows = [emit.along(x) if is_wide(x.shape) else x for x in rows]
        rows = [emit.spread(x, aval.shape) for x in rows]
        direction = next(x for x in Direction if any(row.direction is x for row in rows))

        def at(place: Place) -> Any:
            return emit.math.apply(name, dtypes, aval.dtype, [x.at(place) for x in rows], params)

        cost = operations.cost(name, dtypes[0]) + sum(x.cost for x in rows)
        stretches = frozenset[range]().union(*(x.stretches for x in rows))
        row = Row(aval.shape, aval.dtype, at, direction, cost, stretches)
        return emit.stored(row) if cost > _MOST_FUSED_COST else row

    def _reduced(self, name: str, aval: Any, row: Row, axes: Sequence[int]) -> Row:
        if row.size == aval.size:
            return self.emit.reshaped(row, aval.shape)
        return folds.reduced(self.emit, row, axes, _REDUCTIONS[name])

    def _dot_general(self, aval: Any, *rows: Row, dimension_numbers: Any, **_: Any) -> Row:
        return folds.product(self.emit, rows, dimension_numbers, aval)

    def _squeeze(self, aval: Any, row: Row, **_: Any) -> Row:
        return self.emit.reshaped(row, aval.shape)

    _copy = _name = _stop_gradient = _squeeze

    def _reshape(self, aval: Any, row: Row, *, dimensions: Any, **_: Any) -> Row:
        return self.emit.reshaped(self.emit.transposed(row, dimensions or ()), aval.shape)

    def _transpose(self, aval: Any, row: Row, *, permutation: Any) -> Row:
        return self.emit.transposed(row, permutation)

    def _broadcast_in_dim(self, aval: Any, row: Row, *, broadcast_dimensions: Any, **_: Any) -> Row:
        sizes = dict(zip(broadcast_dimensions, row.shape, strict=True))
        row = self.emit.transposed(row, np.argsort(broadcast_dimensions).tolist())
        row = row if row.size == aval.size else self.emit.cheap(row)
        shape = [sizes.get(axis, 1) for axis in range(aval.ndim)]
        return self.emit.spread(self.emit.reshaped(row, shape), aval.shape)

    def _tile(self, aval: Any, row: Row, *, reps: Any) -> Row:
        pairs = [*zip(reps, row.shape, strict=True)]
        row = self.emit.reshaped(self.emit.cheap(row), [n for _, x in pairs for n in (1, x)])
        return self.emit.reshaped(self.emit.spread(row, tuple(itertools.chain(*pairs))), aval.shape)

    def _slice(self, aval: Any, row: Row, *, start_indices: Any, strides: Any, **_: Any) -> Row:
        return self.emit.window(row, aval.shape, start_indices, strides or [1] * aval.ndim)

    def _rev(self, aval: Any, row: Row, *, dimensions: Any) -> Row:
        starts = [size - 1 if n in dimensions else 0 for n, size in enumerate(row.shape)]
        return self.emit.window(row, row.shape, starts, [-1 if x else 1 for x in starts])

    def _split(self, aval: Any, row: Row, *, sizes: Any, axis: int) -> Iterator[Row]:
        shapes = [(*row.shape[:axis], int(size), *row.shape[axis + 1 :]) for size in sizes]
        if row.direction is ALONG and not all(map(is_wide, shapes)):
            row = self.emit.stored(row)  # once for all the parts
        for shape, end in zip(shapes, itertools.accumulate(sizes), strict=True):
            yield self.emit.window(row, shape, *_from(end - shape[axis], axis, len(shape)))

    def _unstack(self, aval: Any, row: Row, *, axis: int) -> Iterator[Row]:
        parts = self._split(aval, row, sizes=[1] * row.shape[axis], axis=axis)
        return (self.emit.reshaped(x, aval.shape) for x in parts)

    def _concatenate(self, aval: Any, *rows: Row, dimension: int) -> Row:
        direction = ALONG if any(x.direction is ALONG for x in rows) else ACROSS
        result, start = self.emit.new_row(aval.shape, aval.dtype, direction), 0
        for row in rows:
            self.emit.fill(result, row, self.emit.stepping(*_from(start, dimension, aval.ndim)))
            start += row.shape[dimension]
        return result

    def _stack(self, aval: Any, *rows: Row, axis: int) -> Row:
        shape = (*aval.shape[:axis], 1, *aval.shape[axis + 1 :])
        parts = (self.emit.reshaped(x, shape) for x in rows)
        return self._concatenate(aval, *parts, dimension=axis)

    def _pad(self, aval: Any, row: Row, value: Row, *, padding_config: Any) -> Row:
        """Negative padding cuts elements off."""
        if not aval.shape:
            return row
        emit, steps = self.emit, [1 + between for _, _, between in padding_config]
        goes_along = row.direction is ALONG and is_wide(aval.shape) and steps[-1] == 1
        padding = emit.spread(emit.cheap(value), aval.shape)
        result = emit.copied(padding, ALONG if goes_along else ACROSS)
        kept = [
            [n for n in range(size) if 0 <= low + n * step < length]
            for size, length, (low, _, _), step in zip(
                row.shape, aval.shape, padding_config, steps, strict=True
            )
        ]
        if all(kept):
            part = emit.window(row, [*map(len, kept)], [x[0] for x in kept], [1] * aval.ndim)
            each = zip(padding_config, kept, steps, strict=True)
            starts = [low + x[0] * step for (low, _, _), x, step in each]
            emit.fill(result, part, emit.stepping(starts, steps))
        return result


def _from(start: int, axis: int, rank: int) -> tuple[list[int], list[int]]:
    """The starts and steps of a stretch along one axis."""
    return [start * (n == axis) for n in range(rank)], [1] * rank
