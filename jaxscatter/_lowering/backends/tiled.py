"""An edge program as one generated loop on the CPU, beside the scatters of its writes.

The loop does every read, the body, and the writes that need no index. What goes through an index
it leaves in a block of rows, which a scatter then takes while they are still in the cache. So each
position's updates keep their order, whatever the number of threads.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, Var

from jaxscatter import _jaxprs
from jaxscatter._cpu.formats import MOST_RESULTS
from jaxscatter._cpu.tiles import steps
from jaxscatter._cpu.tiles.emitter import LANES, strides
from jaxscatter._cpu.tiles.loop import Direct, Loop, Products, Shared, Table, Total
from jaxscatter._dtypes import decode_fill, position_dtype
from jaxscatter._jaxprs import aval_of
from jaxscatter._lowering.backends import blocks, native
from jaxscatter._lowering.target import Target
from jaxscatter._meshes import varying_alike
from jaxscatter._positions import apply_mode
from jaxscatter._primitives.composition import accumulator, summed_product
from jaxscatter._primitives.definitions import full, scatter
from jaxscatter._program import Body, Program
from jaxscatter._program.body import bytes_of
from jaxscatter._reductions import ADD, MAX, MIN, MUL, neutral

FEWEST_EDGES = 1 << 10  # below which compiling a loop is not worth its time
_MOST_TASKS = 64
_MOST_SCRATCH_BYTES = 4 << 20
_LARGEST_MATRIX = 1 << 17  # elements. A larger one leaves the cache between tiles.
_VIEWS = ("broadcast_in_dim", "reshape", "squeeze", "transpose")


def why_not(program: Program, target: Target, operands: Sequence[Any]) -> str | None:
    if not target.has_kernels:
        return "no CPU kernel can run here"
    if program.budget is None or program.elementwise or len(program.grid.shape) != 1:
        return "it is not a chain of rows"
    if not program.is_static or program.is_empty or program.grid.edges < FEWEST_EDGES:
        return f"it has fewer than {FEWEST_EDGES:,} edges"
    if any(x.indexing.implementation in ("xla", "gpu") for x in program.indices):
        return "an index asks for XLA"
    if any(x.index is not None and program.indices[x.index].indexing.check for x in program.reads):
        return "a gather checks its range"
    for write in program.writes:
        is_plain = write.reduction in (None, ADD, MUL, MIN, MAX) and not write.onto
        if write.among is not None or (write.index is None and not is_plain):
            return "a write is not a plain reduction"
    if LANES * blocks.temporary_bytes(program, operands) > _MOST_SCRATCH_BYTES * program.grid.edges:
        return "its rows are too long"
    if 2 * len(program.writes) > MOST_RESULTS:
        return "it has too many results"
    return _why_not_body(program, operands)


def _why_not_body(program: Program, operands: Sequence[Any]) -> str | None:
    jaxpr = program.body.flat.jaxpr
    pairs = zip(jaxpr.invars, program.reads, operands, strict=False)
    shared = [v for v, read, x in pairs if read.index is None and not program.spans(read, x.shape)]
    inside = _with_shared_work_hoisted(jaxpr, shared)
    atoms = [x for step in inside.eqns for x in (*step.invars, *step.outvars)]
    avals = [*map(aval_of, (*atoms, *inside.invars, *jaxpr.outvars)), *operands, *program.writes]
    for aval in avals:
        if not steps.holds(aval.dtype) or 0 in aval.shape:
            return f"the kernels hold no rows of {aval.dtype}{list(aval.shape)}"
    for step in inside.eqns:
        sizes = (aval_of(x).size for x in (*step.invars, *step.outvars))
        if step.primitive is lax.dot_general_p and max(sizes) > _LARGEST_MATRIX:
            return "XLA multiplies such large matrices faster"
    return next(filter(None, map(steps.why_not, inside.eqns)), None)


def _with_shared_work_hoisted(jaxpr: Jaxpr, shared: Sequence[Var]) -> Jaxpr:
    """Takes as inputs what is computed from `shared` inputs alone. Views of those stay inside."""
    same, hoisted = set(shared), set()
    for step in jaxpr.eqns:
        if same.issuperset(_jaxprs.variables(step.invars)):
            same.update(step.outvars)
            hoisted.update(step.outvars if step.primitive.name not in _VIEWS else ())
    inside = _jaxprs.needed_for(jaxpr.eqns, jaxpr.outvars, hoisted)
    return jaxpr.replace(invars=_jaxprs.free_variables(inside, jaxpr.outvars), eqns=inside)


@dataclasses.dataclass(frozen=True)
class _Call:
    """The sizes of a program's blocks and tasks, and the body that its loop runs."""

    program: Program
    operands: Sequence[jax.Array]

    @property
    def length(self) -> int:
        return self.program.grid.edges

    @cached_property
    def scattered(self) -> list[int]:
        """The indices that are written through."""
        return sorted({x.index for x in self.program.writes if x.index is not None})

    @cached_property
    def block(self) -> int:
        """Whole tiles. If those do not divide the edges, the last block overlaps its neighbour."""
        program = self.program
        assert program.budget is not None
        outputs = program.body.jaxpr.outvars
        rows = zip(program.writes, outputs[len(program.indices) :], strict=True)
        kept = [*(outputs[n] for n in self.scattered), *(x for w, x in rows if w.index is not None)]
        edge_bytes = sum(bytes_of(x.aval) for x in _jaxprs.variables(kept))
        count = max(-(-edge_bytes * self.length // program.budget), 1 + bool(self.length % LANES))
        tiles = -(-self.length // LANES)
        count = next((n for n in range(count, 2 * count) if tiles % n == 0), count)
        return -(-tiles // count) * LANES

    @property
    def overlaps(self) -> bool:
        return self.length % self.block != 0

    def task_edges(self, task_bytes: int) -> int:
        """It depends on shapes alone, and so do the bits of the sums that the tasks share."""
        assert self.program.budget is not None
        tasks = min(_MOST_TASKS, max(1, self.program.budget // max(1, 2 * task_bytes)))
        return -(-self.block // (LANES * tasks)) * LANES

    def product(self, number: int) -> Any:
        """The equation of a write that is a sum of matrix products with rows of some length."""
        equation = summed_product(self.program, number)
        shape = self.program.written_rows[number].shape
        return equation if equation and math.prod(shape) > LANES else None

    def result(self, number: int) -> Direct | Total | Products:
        program, write = self.program, self.program.writes[number]
        if write.index is not None or program.spans(write, write.shape):
            return Direct(program.axis(write), whole=write.index is None)
        assert write.reduction
        if equation := self.product(number):
            row = program.written_rows[number]
            numbers = equation.params["dimension_numbers"]
            return Products(numbers, row.shape, accumulator(write, row.dtype))
        return Total(write.reduction)

    def operand(self, number: int) -> tuple[Shared | Direct | Table, ShapedArray]:
        read, x = self.program.reads[number], self.operands[number]
        row = ShapedArray(self.program.body.inputs[number].shape, x.dtype)
        if read.index is None:
            return Direct(read.axis, True) if self.program.spans(read, x.shape) else Shared(), row
        index = self.program.indices[read.index]
        axis, rank = index.indexing.outer, len(index.sizes)
        shape = (*x.shape[:axis], math.prod(index.sizes), *x.shape[axis + rank :])
        fill = decode_fill(read.fill, x.dtype).tobytes() if index.indexing.mode == "drop" else None
        return Table(shape, axis, read.index, fill), row

    def body(self, fresh: jax.Array, *rows: jax.Array) -> list[Any]:
        """Each index's position, the coordinates of those `scattered`, and the writes' rows."""
        program, jaxpr = self.program, self.program.body.flat.jaxpr
        count = len(program.indices)
        atoms = [
            equation.invars if (equation := self.product(number)) else [atom]
            for number, atom in enumerate(jaxpr.outvars[count:])
        ]
        body = Body(jaxpr.replace(outvars=[*jaxpr.outvars[:count], *itertools.chain(*atoms)]))
        found = native.evaluate(body, rows)
        outputs, rest = [], iter(found[count:])
        for number, (index, x) in enumerate(zip(program.indices, found, strict=False)):
            is_read = any(read.index == number for read in program.reads)
            outputs.append(_position(x, index) if is_read else 0)
        outputs += [found[number] for number in self.scattered]
        for write, own in zip(program.writes, atoms, strict=True):
            reduction, written = write.reduction, [next(rest) for _ in own]
            if reduction is None or not reduction.rounds or program.spans(write, write.shape):
                outputs.append(written[0].astype(write.dtype))
                continue
            for x in written:
                x = x.astype(accumulator(write, x.dtype))
                outputs.append(
                    jnp.where(fresh, x, neutral(reduction, x.dtype)) if self.overlaps else x
                )
        return outputs


def _position(coordinates: jax.Array, index: Any) -> jax.Array:
    """Along the indexed axes as one, or -1."""
    coordinates, in_range = apply_mode(coordinates, index.sizes, index.indexing)
    dtype = position_dtype(math.prod(index.sizes))
    each = zip(jnp.unstack(coordinates.astype(dtype), axis=-1), strides(index.sizes), strict=True)
    return jnp.where(in_range, sum(x * stride for x, stride in each), -1)


def run(program: Program, target: Target, *operands: jax.Array) -> list[jax.Array]:
    from jaxscatter._cpu.tiles import plans  # imports LLVM

    call, count = _Call(program, operands), len(program.indices)
    length, block = call.length, call.block
    described, rows = zip(*map(call.operand, range(len(program.reads))), strict=True)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        closed = jax.make_jaxpr(call.body)(ShapedArray((), bool), *rows)
    jaxpr = closed.jaxpr.replace(
        constvars=[], invars=[*closed.jaxpr.constvars, *closed.jaxpr.invars]
    )
    jaxpr = _jaxprs.merged(_jaxprs.inlined(jaxpr, _jaxprs.is_any_call), lambda _: True)[0]

    kinds = [*[Shared()] * len(closed.consts), Direct(0, whole=False), *described]
    ports = dict(zip(jaxpr.invars, kinds, strict=True))
    arrays = dict(zip(jaxpr.invars, (*closed.consts, None, *operands), strict=False))
    shared = [x for x in jaxpr.invars if isinstance(ports[x], Shared)]
    inside = _with_shared_work_hoisted(jaxpr, shared)
    hoisted = [x for x in inside.invars if x not in ports]
    outside = Body(jaxpr.replace(invars=shared, outvars=hoisted))
    found = outside.apply(*(jnp.reshape(arrays[x], aval_of(x).shape) for x in shared))
    arrays.update(zip(hoisted, found, strict=True))

    # Writes of the same rows share one result.
    kinds = [Direct(program.indices[n].indexing.outer, whole=False) for n in call.scattered]
    kinds += map(call.result, range(len(program.writes)))
    rest, numbers, results = iter(inside.outvars[count:]), [], {}
    for kind in kinds:
        atoms = [next(rest) for _ in range(1 + isinstance(kind, Products))]
        numbers.append(results.setdefault((kind, *map(id, atoms)), (len(results), kind, atoms))[0])
    written = [x for *_, atoms in results.values() for x in atoms]
    loop = Loop(
        inside.replace(outvars=[*inside.outvars[:count], *written]),
        tuple(ports.get(x, Shared()) for x in inside.invars),
        tuple(kind for _, kind, _ in results.values()),
        count,
        length,
        block,
        block,
    )
    sums = (
        x for x, kind in zip(loop.arrays, loop.results, strict=True) if not isinstance(kind, Direct)
    )
    loop = dataclasses.replace(loop, task_edges=call.task_edges(sum(map(bytes_of, sums))))
    plan = plans.plan(loop)

    coordinates = dict(zip(call.scattered, numbers, strict=False))
    numbers = numbers[len(call.scattered) :]
    carried = {
        n: full(x.shape, (kind.reduction if isinstance(kind, Total) else ADD).identity(x.dtype))
        for n, (x, kind) in enumerate(zip(loop.arrays, loop.results, strict=True))
        if not isinstance(kind, Direct) or kind.whole
    }
    tables = {
        n: blocks.Result.of(program, n, target).start(start)[0]
        for n, start in enumerate(program.starts(operands))
        if program.writes[n].index is not None
    }

    def turn(state: Any) -> Any:
        done, carried, tables = state
        first = jnp.minimum(done, length - block)
        fresh = first + lax.iota(done.dtype, block) >= done
        inputs = [first, *(fresh if arrays[x] is None else arrays[x] for x in inside.invars)]
        aliases = dict(enumerate(carried, len(inputs)))
        found = native.launch(plan, [*map(jnp.asarray, inputs), *carried.values()], aliases)
        found = [like_operands(x) for x in found]
        for n, table in dict(tables).items():
            write = program.writes[n]
            indexing = program.indexing(write.index).replace(order="any")
            where = found[coordinates[write.index]], indexing
            values = found[numbers[n]].astype(table.dtype)
            tables[n] = scatter(
                table, values, *where, write.reduction, include_self=write.counts_start
            )
        return done + block, {n: found[n] for n in carried}, tables

    def like_operands(x: jax.Array) -> jax.Array:
        return varying_alike(x, *operands)[0]

    state = jnp.zeros((), np.int64), *jax.tree.map(like_operands, (carried, tables))
    _, carried, tables = lax.while_loop(lambda state: state[0] < length, turn, state)

    def finished(n: int) -> jax.Array:
        write, kind = program.writes[n], loop.results[numbers[n]]
        x = tables[n] if n in tables else carried[numbers[n]]
        if not isinstance(kind, Direct):
            x = write.reduction.join_all(x, [0, x.ndim - 1] if isinstance(kind, Total) else [0])
        return x.reshape(write.shape).astype(write.dtype)

    return list(map(finished, range(len(program.writes))))
