"""How a generated loop divides its edges among tasks, so that no two write one position.

| Division | For | Each task has |
|---|---|---|
| Sorted | Long rows, written through one index | Its own positions, and the edges that lead there |
| Copies | Small tables | Its own copy of each table |
| Blocks | The rest | A stretch of a block of rows, which a scatter takes afterwards |

The choice depends on shapes alone, and so do the bits of the results.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter import _jaxprs
from jaxscatter._cpu import operations
from jaxscatter._dtypes import is_inexact
from jaxscatter._jaxprs import aval_of
from jaxscatter._layout import Indexing
from jaxscatter._lowering.backends import blocks, sweeps
from jaxscatter._lowering.passes import strict
from jaxscatter._lowering.target import Target
from jaxscatter._primitives.definitions import gather
from jaxscatter._program import Program
from jaxscatter._program.body import bytes_of
from jaxscatter._reductions import ADD, MAX, MIN, MUL, UPDATE

SHORTEST_SORTED_ROW = 128  # bytes. On fewer, the sort costs more than the cache saves.
FEWEST_SORTED_POSITIONS = 1024  # a task cannot split a position, so fewer would not balance
_FEWEST_COPIES, _MOST_COPIES = 4, 16
_MOST_BUCKETS = 1024  # the sort writes to the end of each, and those must stay in the cache
_BLOCK_COST = 12  # the operations that take as long as an element's trip through a block
_FREE = ("broadcast_in_dim", "reshape", "slice", "split", "squeeze", "transpose")


@dataclasses.dataclass(frozen=True)
class Division:
    """With neither `copies` nor an index that it is `sorted_by`, it is in blocks."""

    copies: int = 0
    sorted_by: int | None = None

    @property
    def scatters(self) -> bool:
        """Whether the loop itself writes the tables."""
        return bool(self.copies) or self.sorted_by is not None

    @classmethod
    def of(cls, program: Program, target: Target) -> Division:
        writes = _indexed(program)
        if not writes or not all(_can_scatter(program, target, n) for n in writes):
            return cls()
        index, *others = written_indices(program)
        if not others and _sorting_pays(program, index):
            return cls(sorted_by=index)
        return cls(copies=_copies(program, target))


def written_indices(program: Program) -> list[int]:
    return sorted({write.index for write in program.writes if write.index is not None})


def passes(program: Program, target: Target) -> list[list[int]]:
    """The writes of each loop. Those through each index get their own if that is cheaper."""
    everything, indices = list(range(len(program.writes))), written_indices(program)
    if len(indices) < 2 or Division.of(program, target).scatters:
        return [everything]
    groups = [[n for n in everything if program.writes[n].index == index] for index in indices]
    for number in (n for n in everything if program.writes[n].index is None):
        min(groups, key=lambda x: _cost(program, [*x, number]) - _cost(program, x)).append(number)
    spared = sum(
        _written(own) for own, _ in map(program.only, groups) if Division.of(own, target).scatters
    )
    repeated = sum(_cost(program, x) for x in groups) - _cost(program, everything)
    return groups if repeated < _BLOCK_COST * spared else [everything]


def _indexed(program: Program) -> list[int]:
    return [n for n, write in enumerate(program.writes) if write.index is not None]


def _written(program: Program) -> int:
    """The elements that an edge writes to tables."""
    return sum(program.written_rows[n].size for n in _indexed(program))


def _can_scatter(program: Program, target: Target, number: int) -> bool:
    """Only a scatter can mark a bad index."""
    write = program.writes[number]
    assert write.index is not None
    check = program.indices[write.index].indexing.check
    kinds = (MIN, MAX, UPDATE) if write.dtype == bool else (ADD, MUL, MIN, MAX, UPDATE)
    return write.reduction in kinds and (
        not check or strict.raises(check, write.dtype, target.can_raise)
    )


def _cost(program: Program, writes: Sequence[int]) -> float:
    """About how many operations an edge takes for some writes."""
    total, outputs = 0.0, [len(program.indices) + n for n in writes]
    for step in program.body.flat.returning(outputs).jaxpr.eqns:
        name, avals = step.primitive.name, [*map(aval_of, (*step.invars, *step.outvars))]
        if name == "dot_general":
            (contracted, _), _ = step.params["dimension_numbers"]
            total += avals[-1].size * math.prod(avals[0].shape[n] for n in contracted) / 2
        elif name not in _FREE:
            total += max(x.size for x in avals) * operations.cost(name, avals[0].dtype)
    return total


def _updates_for_each_position(program: Program, index: int) -> float:
    tuples = math.prod(program.body.outputs[index].shape[:-1])
    return program.grid.edges * tuples / math.prod(program.indices[index].sizes)


def _copies(program: Program, target: Target) -> int:
    """Their number limits the threads, so a body with much work needs many, or none."""
    assert program.budget is not None
    results = [blocks.Result.of(program, n, target) for n in _indexed(program)]
    size = sum(math.prod(x.write.shape) * x.dtype.itemsize for x in results)
    density = min(_updates_for_each_position(program, n) for n in written_indices(program))
    work = _cost(program, range(len(program.writes))) / _written(program)
    needed = max(_FEWEST_COPIES, work / _BLOCK_COST)
    affordable = min(program.budget // size, density * 2, _MOST_COPIES)
    if affordable < min(needed, _MOST_COPIES) or any(
        x.write.reduction in (MUL, UPDATE) for x in results
    ):
        return 0
    return 1 << int(math.log2(min(affordable, max(1.5 * needed, density / 4))))


def _inputs(program: Program, index: int) -> list[int]:
    return program.body.flat.returning([index]).used_inputs


def _sorting_pays(program: Program, index: int) -> bool:
    """XLA finds the keys, so it must get the loop's positions exactly: from integers alone."""
    body = program.body.flat.returning([index])
    atoms = (x for step in body.jaxpr.eqns for x in step.invars)
    is_exact = not any(is_inexact(aval_of(x).dtype) for x in _jaxprs.variables(atoms))
    is_direct = all(program.reads[n].index is None for n in body.used_inputs)
    alike = [n for n in range(len(program.indices)) if _inputs(program, n) == body.used_inputs]
    pairs: Any = zip(
        (*program.reads, *program.writes),
        (*program.body.inputs, *program.written_rows),
        strict=True,
    )
    row_bytes = sum(bytes_of(row) for access, row in pairs if access.index in alike)
    return (
        is_exact
        and is_direct
        and math.prod(body.outputs[0].shape[:-1]) == 1
        and row_bytes >= SHORTEST_SORTED_ROW
        and math.prod(program.indices[index].sizes) >= FEWEST_SORTED_POSITIONS
        and _updates_for_each_position(program, index) >= 0.5
    )


def sorted_edges(positions: jax.Array, length: int, tasks: int) -> list[Any]:
    """A sorted loop's first argument and its order, from each edge's position or -1.

    The edges are only put into buckets of neighbouring positions, which is faster than a full sort.
    """
    edges, shift = len(positions), ((length - 1) // _MOST_BUCKETS).bit_length()
    buckets = ((length - 1) >> shift) + 1
    # An edge that is dropped may go to any task, so runs of those take turns with the buckets.
    anywhere = lax.iota(np.uint32, edges) >> 6 & (1 << buckets.bit_length() - 1) - 1
    keys = jnp.where(
        positions < 0, anywhere.astype(np.uint16), (positions >> shift).astype(np.uint16)
    )
    order, starts = sweeps.counting_sort(keys, buckets)
    shares = np.append(np.arange(tasks) * edges // tasks, edges + 1).astype(starts.dtype)
    first = (starts[None, :-1] < shares[:, None]).sum(1, np.int64)
    header = jnp.stack([starts[first].astype(np.int64), jnp.minimum(first << shift, length)])
    return [header, order]


def in_order(x: jax.Array, order: jax.Array) -> jax.Array:
    """For an array of one number for each edge. Several loops can share the result."""
    return gather(x.ravel(), order[:, None], Indexing(0, 0, "clip"), order.shape).reshape(x.shape)
