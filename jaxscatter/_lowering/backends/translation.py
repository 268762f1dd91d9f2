"""Describes a program to the compiler of tiles.

All that plain JAX can say goes into the loop's jaxpr: index modes, casts, and leaving out the edges
that a block repeats. What is the same for every edge is taken out of it, for XLA to compute once.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxscatter import _jaxprs
from jaxscatter._cpu import operations
from jaxscatter._cpu.emitter import LANES, strides
from jaxscatter._cpu.formats import MOST_RESULTS
from jaxscatter._cpu.tiles import steps
from jaxscatter._cpu.tiles.folds import MOST_SUMMED_ALONG
from jaxscatter._cpu.tiles.loop import (
    Direct,
    IsNew,
    Loop,
    Operand,
    Products,
    Result,
    Scattered,
    Shared,
    Table,
    Total,
)
from jaxscatter._dtypes import decode_fill, position_dtype
from jaxscatter._jaxprs import aval_of
from jaxscatter._layout import Indexing, Shape
from jaxscatter._lowering.backends import blocks, native
from jaxscatter._lowering.backends.division import Division, written_indices
from jaxscatter._lowering.target import Target
from jaxscatter._meshes import NO_MESH
from jaxscatter._positions import apply_mode
from jaxscatter._primitives.composition import accumulator, summed_product
from jaxscatter._primitives.guards import guard_p
from jaxscatter._program import Body, Index, Program
from jaxscatter._program.body import bytes_of
from jaxscatter._reductions import neutral
from jaxscatter._samples import LONGEST_PLAIN_SUM

_MOST_TASKS = 64
_MOST_SCRATCH_BYTES = 4 << 20  # for each thread
_LARGEST_MATRIX = 1 << 17  # elements. A larger one leaves the cache between tiles.
_VIEWS = ("broadcast_in_dim", "reshape", "squeeze")


@dataclasses.dataclass(frozen=True)
class RangeCheck:
    """A check of a read, a write or a guard in the body, with its rows of indices and of values."""

    indices: Sequence[_jaxprs.Atom]
    sizes: tuple[Shape, ...]
    values: Any
    indexing: Indexing


def range_checks(program: Program, written: Sequence[int]) -> Iterator[RangeCheck]:
    """`written` are the indices that the loop itself writes through."""
    jaxpr = program.body.flat.jaxpr
    uses = [(read.index, row) for read, row in zip(program.reads, program.body.inputs, strict=True)]
    uses += [(write.index, write) for write in program.writes if write.index in written]
    for number, values in uses:
        if number is not None and (index := program.indices[number]).indexing.check:
            yield RangeCheck([jaxpr.outvars[number]], (index.sizes,), values, index.indexing)
    for step in jaxpr.eqns:
        if step.primitive is guard_p and step.params["active"]:
            values, *indices = step.invars
            yield RangeCheck(indices, step.params["sizes"], values.aval, step.params["indexing"])


def why_not(program: Program, operands: Sequence[Any]) -> str | None:
    """The reason for which no loop can hold the program's rows or run its body."""
    if LANES * blocks.temporary_bytes(program, operands) > _MOST_SCRATCH_BYTES * program.grid.edges:
        return "its rows are too long"
    checked = {id(x) for check in range_checks(program, ()) for x in check.indices}
    if len(program.writes) + len(written_indices(program)) + len(checked) > MOST_RESULTS:
        return "it has too many results"
    jaxpr = program.body.flat.jaxpr
    pairs = zip(jaxpr.invars, program.reads, operands, strict=False)
    shared = [v for v, read, x in pairs if read.index is None and not program.spans(read, x.shape)]
    inside = _with_shared_work_hoisted(jaxpr, shared)
    atoms = [x for step in inside.eqns for x in (*step.invars, *step.outvars)]
    rows = map(aval_of, (*atoms, *inside.invars, *jaxpr.outvars))
    for aval in (*rows, *operands, *program.writes):
        if not steps.holds(aval.dtype) or 0 in aval.shape:
            return f"the kernels hold no rows of {aval.dtype}{list(aval.shape)}"
    for step in inside.eqns:
        sizes = (aval_of(x).size for x in (*step.invars, *step.outvars))
        if step.primitive is lax.dot_general_p and max(sizes) > _LARGEST_MATRIX:
            return "XLA multiplies such large matrices faster"
    return next(
        filter(None, (steps.why_not(x) for x in inside.eqns if x.primitive is not guard_p)), None
    )


def _with_shared_work_hoisted(jaxpr: Jaxpr, shared: Sequence[Var]) -> Jaxpr:
    """Takes as inputs what is computed from `shared` inputs alone.

    Views of those stay inside, and so does arithmetic on literals, which LLVM then knows.
    """
    same, literals, hoisted = set(shared), set[Var](), set[Var]()
    for step in jaxpr.eqns:
        inputs, is_view = _jaxprs.variables(step.invars), step.primitive.name in _VIEWS
        if literals.issuperset(inputs) and (is_view or _is_foldable(step)):
            literals.update(step.outvars)
        elif same.issuperset(inputs) and not is_view:
            hoisted.update(step.outvars)
        same.update(step.outvars if same.issuperset(inputs) else ())
    inside = _jaxprs.needed_for(jaxpr.eqns, jaxpr.outvars, hoisted)
    return _with_inputs(jaxpr.replace(eqns=inside), _jaxprs.free_variables(inside, jaxpr.outvars))


def _is_foldable(step: JaxprEqn) -> bool:
    avals = [*map(aval_of, (*step.invars, *step.outvars))]
    is_number = all(x.size == 1 and steps.holds(x.dtype) for x in avals)
    return is_number and not operations.why_not_on_rows(step)


def _with_matrices_turned(jaxpr: Jaxpr, shared: Sequence[Var]) -> Jaxpr:
    """Transposes each shared factor of a product, so that its vectors can run along its rows."""
    same = set(shared)
    for step in jaxpr.eqns:
        same.update(step.outvars if same.issuperset(_jaxprs.variables(step.invars)) else ())

    def turned(side: int, params: Any, *factors: jax.Array) -> jax.Array:
        contracted, batch = (list(pair) for pair in params["dimension_numbers"])
        matrix = factors[side]
        free = [n for n in range(matrix.ndim) if n not in (*contracted[side], *batch[side])]
        is_few = math.prod(matrix.shape[n] for n in free) <= MOST_SUMMED_ALONG
        order = [
            *batch[side],
            *([*free, *contracted[side]] if is_few else [*contracted[side], *free]),
        ]
        for axes in contracted, batch:
            axes[side] = tuple(map(order.index, axes[side]))
        own = (lax.transpose(x, order) if n == side else x for n, x in enumerate(factors))
        numbers = tuple(contracted), tuple(batch)
        return lax.dot_general_p.bind(*own, **params | {"dimension_numbers": numbers})

    def expansion(step: JaxprEqn) -> Any:
        if (
            step not in products
            or (sides := [isinstance(x, Var) and x in same for x in step.invars]).count(True) != 1
        ):
            return None
        function = partial(turned, sides.index(True), step.params)
        with jax.sharding.use_abstract_mesh(NO_MESH):
            return jax.make_jaxpr(function)(*map(aval_of, step.invars))

    products = {x for x in jaxpr.eqns if x.primitive is lax.dot_general_p}
    return _jaxprs.expanded(jaxpr, expansion)[0]


def _with_inputs(jaxpr: Jaxpr, inputs: Sequence[Var]) -> Jaxpr:
    return jaxpr.replace(constvars=[], invars=inputs)


class Translation:
    """A program's loop, and which of its results is which.

    Attributes:
      arguments: the arrays of the loop's operands.
      writes: the number of the result for each write. Writes of the same rows share one.
      coordinates: the same for each index whose writes are left to the scatter kernels.
      checks: each range check, with the results that hold its indices.
    """

    def __init__(self, program: Program, target: Target, operands: Sequence[jax.Array]):
        self._program, self._target = program, target
        self.division, self._starts = Division.of(program, target), program.starts(operands)
        is_inside = self.division.scatters
        self._written_inside = written_indices(program) if is_inside else []
        self._left_for_scatters = [] if is_inside else written_indices(program)
        self._checks = list(range_checks(program, self._written_inside))
        self._block = self._block_length()
        jaxpr, ports, arrays = self._traced(operands)
        shared = [x for x in jaxpr.invars if isinstance(ports[x], Shared)]
        jaxpr = _with_matrices_turned(jaxpr, shared)
        inside = _with_shared_work_hoisted(jaxpr, shared)
        hoisted = [x for x in inside.invars if x not in ports]
        outside = Body(_with_inputs(jaxpr.replace(outvars=hoisted), shared))
        found = outside.apply(*(jnp.reshape(arrays[x], aval_of(x).shape) for x in shared))
        arrays.update(zip(hoisted, found, strict=True))
        self.arguments = [arrays[x] for x in inside.invars if ports.get(x) != IsNew()]

        outputs, results = iter(inside.outvars), dict[Any, Any]()

        def number(result: Result) -> int:
            atoms = list(itertools.islice(outputs, 1 + isinstance(result, Products)))
            key = len(results) if isinstance(result, Scattered) else (result, *map(id, atoms))
            return results.setdefault(key, (len(results), result, atoms))[0]

        positions = [next(outputs) for _ in (*program.indices, *self._written_inside)]
        self.coordinates = {
            n: number(Direct(program.indices[n].indexing.outer, whole=False))
            for n in self._left_for_scatters
        }
        self.checks = [
            (x, [number(Direct(0, whole=False)) for _ in x.indices]) for x in self._checks
        ]
        self.writes = [number(self._result(n)) for n in range(len(program.writes))]
        _, kinds, atoms = zip(*results.values(), strict=True)
        self.loop = self._in_tasks(
            Loop(
                inside.replace(outvars=[*positions, *itertools.chain(*atoms)]),
                tuple(ports.get(x, Shared()) for x in inside.invars),
                kinds,
                len(positions),
                program.grid.edges,
                edges=self._block,
                task_edges=self._block,
                is_sorted=self.division.sorted_by is not None,
            )
        )

    @property
    def is_one_call(self) -> bool:
        """Whether it needs no blocks."""
        return self.division.scatters or not self._indices_out

    @functools.cached_property
    def _index_operands(self) -> list[int]:
        return self._program.body.flat.returning(range(len(self._program.indices))).used_inputs

    @property
    def _half_budget(self) -> int:
        """One half is for the rows of a block, and the other for the sums that the tasks keep."""
        assert self._program.budget is not None
        return max(1, self._program.budget // 2)

    @property
    def _indices_out(self) -> list[_jaxprs.Atom]:
        outputs = self._program.body.flat.jaxpr.outvars
        checked = (x for check in self._checks for x in check.indices)
        return [*(outputs[n] for n in self._left_for_scatters), *checked]

    def _block_length(self) -> int:
        """Whole tiles. If those do not divide the edges, the last block overlaps its neighbour."""
        program, length = self._program, self._program.grid.edges
        if self.is_one_call:
            return length
        rows = zip(
            program.writes, program.body.flat.jaxpr.outvars[len(program.indices) :], strict=True
        )
        kept = _jaxprs.variables([*self._indices_out, *(x for w, x in rows if w.index is not None)])
        needed, tiles = length * sum(bytes_of(x.aval) for x in kept), -(-length // LANES)
        fewest = min(tiles, max(-(-needed // self._half_budget), 1 + bool(length % LANES)))
        count = next((n for n in range(fewest, 2 * fewest) if tiles % n == 0), fewest)
        return -(-tiles // count) * LANES

    def _in_tasks(self, loop: Loop) -> Loop:
        """Their number depends on shapes alone, and so do the bits of the sums that they share."""
        each = zip(loop.arrays, loop.results, strict=True)
        task_bytes = sum(bytes_of(x) for x, result in each if isinstance(result, Total | Products))
        tasks = self.division.copies or min(
            _MOST_TASKS, max(1, self._half_budget // max(1, task_bytes))
        )
        loop = dataclasses.replace(loop, task_edges=-(-loop.edges // (LANES * tasks)) * LANES)
        wide = tuple(map(_for_long_sums, loop.results))
        if wide != loop.results and loop.length > LONGEST_PLAIN_SUM * LANES * loop.tasks:
            return self._in_tasks(dataclasses.replace(loop, results=wide, task_edges=loop.edges))
        return loop

    def _product(self, number: int) -> JaxprEqn | None:
        """That of a write which sums matrix products, unless they are tiny."""
        is_large = self._program.written_rows[number].size > LANES
        return summed_product(self._program, number) if is_large else None

    def _result(self, number: int) -> Result:
        program, write = self._program, self._program.writes[number]
        if write.index in self._written_inside:
            assert write.index is not None and write.reduction
            position = len(program.indices) + self._written_inside.index(write.index)
            table, start = self._table(write.index, write.shape, position), self._starts[number]
            dtype = blocks.Result.of(program, number, self._target).dtype
            return Scattered(table, write.reduction, dtype, start is None or start.size == 1)
        if write.index is not None or program.spans(write, write.shape):
            return Direct(program.axis(write), whole=write.index is None)
        assert write.reduction
        if product := self._product(number):
            row, numbers = program.written_rows[number], product.params["dimension_numbers"]
            return Products(numbers, row.shape, accumulator(write, row.dtype))
        wide = accumulator(write, program.written_rows[number].dtype)
        return Total(write.reduction, wide if write.reduction.rounds else write.dtype)

    def _operand(self, number: int, x: jax.Array) -> Operand:
        read = self._program.reads[number]
        if read.index is None:
            if not self._program.spans(read, x.shape):
                return Shared()
            is_index = self.division.sorted_by is not None and number in self._index_operands
            return Direct(
                read.axis, True, is_in_order=is_index and x.size == self._program.grid.edges
            )
        drops = self._program.indices[read.index].indexing.mode == "drop"
        fill = decode_fill(read.fill, x.dtype).tobytes() if drops else None
        return self._table(read.index, x.shape, read.index, fill)

    def _table(self, number: int, shape: Shape, position: int, fill: bytes | None = None) -> Table:
        index = self._program.indices[number]
        axis, rank = index.indexing.outer, len(index.sizes)
        return Table(
            (*shape[:axis], math.prod(index.sizes), *shape[axis + rank :]), axis, position, fill
        )

    def _traced(
        self, operands: Sequence[jax.Array]
    ) -> tuple[Jaxpr, dict[Var, Any], dict[Var, Any]]:
        """The jaxpr of `_body`, and for each of its inputs how it is read and from which array."""
        operands = operands[: len(self._program.reads)]
        each = zip(self._program.body.inputs, operands, strict=True)
        rows = [ShapedArray(row.shape, x.dtype) for row, x in each]
        with jax.sharding.use_abstract_mesh(NO_MESH):
            closed = jax.make_jaxpr(self._body)(ShapedArray((), bool), *rows)
        jaxpr = _with_inputs(closed.jaxpr, [*closed.jaxpr.constvars, *closed.jaxpr.invars])
        jaxpr, _ = _jaxprs.merged(_jaxprs.inlined(jaxpr, _jaxprs.is_any_call), lambda _: True)
        ports = [*[Shared()] * len(closed.consts), IsNew()]
        ports += itertools.starmap(self._operand, enumerate(operands))
        arrays = *closed.consts, None, *operands
        return (
            jaxpr,
            dict(zip(jaxpr.invars, ports, strict=True)),
            dict(zip(jaxpr.invars, arrays, strict=True)),
        )

    def _body(self, is_new: jax.Array, *rows: jax.Array) -> list[Any]:
        """Each index's position, the indices that leave the loop, and the rows of the writes."""
        program, jaxpr = self._program, self._program.body.flat.jaxpr
        count, leaving = len(program.indices), self._indices_out
        written = [
            product.invars if (product := self._product(number)) else [atom]
            for number, atom in enumerate(jaxpr.outvars[count:])
        ]
        jaxpr = jaxpr.replace(
            outvars=[*jaxpr.outvars[:count], *leaving, *itertools.chain(*written)]
        )
        found = iter(native.evaluate(Body(_without_guards(jaxpr)), rows))
        positions = [position(x, index) for index, x in zip(program.indices, found, strict=False)]
        read = {x.index for x in program.reads}
        outputs: list[Any] = [x if n in read else 0 for n, x in enumerate(positions)]
        edges = program.grid.edges
        repeats = edges % self._block or edges % LANES or self.division.sorted_by is not None
        for x in (positions[n] for n in self._written_inside):
            outputs.append(jnp.where(is_new, x, -1) if repeats else x)
        outputs += itertools.islice(found, len(leaving))
        for write, atoms in zip(program.writes, written, strict=True):
            reduction = None if program.spans(write, write.shape) else write.reduction
            for x in itertools.islice(found, len(atoms)):
                x = x.astype(
                    accumulator(write, x.dtype) if reduction and reduction.rounds else write.dtype
                )
                if (
                    repeats
                    and reduction
                    and reduction.rounds
                    and write.index not in self._written_inside
                ):
                    x = jnp.where(is_new, x, neutral(reduction, x.dtype))
                outputs.append(x)
        return outputs


def _for_long_sums(result: Result) -> Result:
    if isinstance(result, Direct | Scattered) or (
        isinstance(result, Total) and not result.reduction.sums
    ):
        return result
    is_narrow = result.dtype == np.float32
    return dataclasses.replace(result, dtype=np.dtype(np.float64)) if is_narrow else result


def _without_guards(jaxpr: Jaxpr) -> Jaxpr:
    """Their checks are made outside the loop."""
    equations = [
        _jaxprs.like(x, _jaxprs.alias_p, x.invars[:1], x.outvars) if x.primitive is guard_p else x
        for x in jaxpr.eqns
    ]
    return _jaxprs.expanded(jaxpr.replace(eqns=equations), lambda _: None)[0]


def position(coordinates: jax.Array, index: Index) -> jax.Array:
    """Along the indexed axes as one, or -1."""
    coordinates, in_range = apply_mode(coordinates, index.sizes, index.indexing)
    dtype = position_dtype(math.prod(index.sizes))
    each = zip(jnp.unstack(coordinates.astype(dtype), axis=-1), strides(index.sizes), strict=True)
    return jnp.where(in_range, sum(x * stride for x, stride in each), -1)
