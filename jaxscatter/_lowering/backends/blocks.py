"""An edge program as a loop over blocks of edges, which bounds the memory that any body needs.

Each turn runs the plain composition on one block, and adds to the results so far. If the blocks do
not divide the edges, the last one overlaps its neighbour. Sums and products leave that overlap out,
and the other writes just repeat it.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from jaxscatter._dtypes import position_dtype
from jaxscatter._jaxprs import variables
from jaxscatter._layout import Layout, Shape
from jaxscatter._lowering.scatters import is_long_sum
from jaxscatter._lowering.target import Target
from jaxscatter._meshes import varying_alike
from jaxscatter._primitives.composition import accumulator, compose, summed_product
from jaxscatter._primitives.definitions import full
from jaxscatter._program import Program, Write
from jaxscatter._program.body import bytes_of
from jaxscatter._reductions import UPDATE, neutral


def why_not(program: Program, target: Target, operands: Sequence[Any]) -> str | None:
    if program.budget is None:
        return "it has no budget"
    if not program.is_static or program.is_empty or not program.grid.edge_axes:
        return "it has no fixed number of edges"
    if target.devices > 1:
        return "XLA would gather the edges of a block from several devices"
    if block_length(program, operands) >= program.grid.shape[program.grid.outer]:
        return "its temporaries are within the budget"
    return None


def temporary_bytes(program: Program, operands: Sequence[Any]) -> int:
    """The most that the rows of all the edges take at once, if nothing is fused."""
    jaxpr = program.body.flat.jaxpr
    live = {
        var
        for var, read, x in zip(jaxpr.invars, program.reads, operands, strict=False)
        if read.index is not None or program.spans(read, x.shape)
    }
    totals = {x.outvars[0] for n in range(len(program.writes)) if (x := summed_product(program, n))}
    last_use: dict[Var, Any] = {x: step for step in jaxpr.eqns for x in variables(step.invars)}
    last_use |= dict.fromkeys(variables(jaxpr.outvars))
    most = size = sum(bytes_of(x.aval) for x in live)
    for step in jaxpr.eqns:
        if varying := live.intersection(variables(step.invars)):
            made = set(step.outvars) - totals
            size += sum(bytes_of(x.aval) for x in made)
            most, ended = (
                max(most, size),
                {x for x in varying | made if last_use.get(x, step) is step},
            )
            size -= sum(bytes_of(x.aval) for x in ended)
            live = (live | made) - ended
    return most * math.prod(program.grid.shape)


def block_length(program: Program, operands: Sequence[Any]) -> int:
    """Along the first edge axis. It divides that axis if a length within a factor of 2 does."""
    assert program.budget is not None
    length = program.grid.shape[program.grid.outer]
    # Each turn passes over the totals of all the edges, so a block must be no smaller than those.
    totals = (x for x in program.writes if x.index is None and not program.spans(x, x.shape))
    allowed = max(program.budget, sum(map(bytes_of, totals)))
    longest = max(1, allowed * length // max(1, temporary_bytes(program, operands)))
    fewest = -(-length // longest)
    count = next((n for n in range(fewest, 2 * fewest) if length % n == 0), fewest)
    return -(-length // count)


def run(program: Program, target: Target, *operands: jax.Array) -> list[jax.Array]:
    grid, axis = program.grid, program.grid.outer
    length, block = grid.shape[axis], block_length(program, operands)
    kept = [Result.of(program, number, target) for number in range(len(program.writes))]
    inner = program.with_indexing(order="any").replace(
        grid=dataclasses.replace(grid, shape=_resized(grid.shape, axis, block)),
        writes=tuple(x.in_block(block) for x in kept),
        budget=None,
    )

    def turn(state: tuple[jax.Array, list[Any]]) -> tuple[jax.Array, list[Any]]:
        done, results = state
        first, fresh = jnp.minimum(done, length - block), None
        if length % block:
            shape = _resized((1,) * len(grid.shape), axis, block)
            fresh = first + lax.broadcasted_iota(done.dtype, shape, axis) >= done
        parts = [
            _part(x, first, block, axis + read.axis) if program.spans(read, x.shape) else x
            for read, x in zip(program.reads, operands, strict=False)
        ]
        pairs = list(zip(kept, results, inner.writes, strict=True))
        parts += [x.start_of_block(so_far, first, block) for x, so_far, own in pairs if own.onto]
        found = compose(inner, *parts, fresh=fresh)
        return done + block, [
            x.after_block(so_far, new, first)
            for (x, so_far, _), new in zip(pairs, found, strict=True)
        ]

    def like_operands(x: jax.Array) -> jax.Array:
        return varying_alike(x, *operands)[0]

    starts = [x.start(own) for x, own in zip(kept, program.starts(operands), strict=True)]
    state = jnp.zeros((), position_dtype(length + block)), jax.tree.map(like_operands, starts)
    _, results = lax.while_loop(lambda state: state[0] < length, turn, state)
    return [x.finish(so_far) for x, so_far in zip(kept, results, strict=True)]


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _part(x: jax.Array, first: jax.Array, size: int, axis: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, first, size, axis, allow_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class Result:
    """How the loop keeps one result.

    Attributes:
      dtype: what it is kept in.
      axis: the axis of which each block fills its own stretch, if there is one.
      compensated: whether each block is summed apart, and added to a total and its rounding error.
    """

    write: Write
    dtype: np.dtype
    axis: int | None = None
    compensated: bool = False

    @classmethod
    def of(cls, program: Program, number: int, target: Target) -> Result:
        write, reduction = program.writes[number], program.writes[number].reduction
        if program.spans(write, write.shape):
            return cls(write, write.dtype, program.grid.outer + write.axis)
        if reduction is None or not reduction.rounds:
            return cls(write, write.dtype)
        dtype = accumulator(write, program.written_rows[number].dtype)
        if write.index is None:
            return cls(write, dtype)
        # Each block's sum is accurate, but there can be too many of them to add up in float32.
        values = program.grid.around(program.written_rows[number].shape, program.axis(write))
        layout = Layout.of(program.indexing(write.index), write.shape, values, (*values, 1))
        if not is_long_sum(layout, program.indexing(write.index), reduction, dtype):
            return cls(write, dtype)
        if target.has_float64:
            return cls(write, np.promote_types(dtype, np.float64))
        return cls(write, dtype, compensated=True)

    def in_block(self, block: int) -> Write:
        if self.axis is not None:
            return self.write.replace(shape=_resized(self.write.shape, self.axis, block))
        return self.write.replace(dtype=self.dtype, onto=not self.compensated)

    def start(self, own: jax.Array | None) -> Any:
        reduction = self.write.reduction or UPDATE
        empty = full(self.write.shape, reduction.identity(self.dtype))
        total = empty if own is None else own.astype(self.dtype)
        if self.axis is not None and own is not None:  # an overlap must not start from its result
            return total, total
        return (
            (total, full(total.shape, neutral(reduction, self.dtype)))
            if self.compensated
            else (total,)
        )

    def start_of_block(self, so_far: Any, first: jax.Array, block: int) -> jax.Array:
        return so_far[0] if self.axis is None else _part(so_far[1], first, block, self.axis)

    def after_block(self, so_far: Any, new: jax.Array, first: jax.Array) -> Any:
        if self.axis is not None:
            filled = lax.dynamic_update_slice_in_dim(
                so_far[0], new, first, self.axis, allow_negative_indices=False
            )
            return filled, *so_far[1:]
        if not self.compensated:
            return (new,)
        old, error = so_far
        total = old + new
        lost = jnp.where(abs(old) >= abs(new), (old - total) + new, (new - total) + old)
        return total, error + jnp.where(jnp.isfinite(total), lost, 0)

    def finish(self, so_far: Any) -> jax.Array:
        return (so_far[0] + so_far[1] if self.compensated else so_far[0]).astype(self.write.dtype)
