"""The primitive that runs an edge program, with its shape, dead-code and batching rules."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.interpreters import batching, partial_eval

from jaxscatter._dtypes import arithmetic_dtype, is_inexact
from jaxscatter._layout import Indexing, Layout, Shape
from jaxscatter._meshes import Names, as_spec, bind, splits
from jaxscatter._primitives.definitions import define
from jaxscatter._primitives.guards import OWN_LANES, Guard
from jaxscatter._program import Body, Grid, Index, Program, Read, Write
from jaxscatter._program.verifier import verify

# Where an argument of `Edges.run` is read: at the edge itself, or through the first index.
DIRECT, TABLE = None, 0
Argument = tuple[int | None, jax.Array]


def _shape_rule(*avals: Any, program: Program) -> list[ShapedArray]:
    verify(program, avals)
    on_mesh = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    return [
        on_mesh.update(
            shape=write.shape,
            dtype=write.dtype,
            weak_type=start is not None and start.weak_type and start.dtype == write.dtype,
            sharding=on_mesh.sharding.update(spec=as_spec(_splits(program, write, start, avals))),
        )
        for write, start in zip(program.writes, program.starts(avals), strict=True)
    ]


def _splits(program: Program, write: Write, start: Any, avals: Sequence[Any]) -> list[Names]:
    """Shards each axis like the first operand that is sharded along it, nearest kin first."""
    labels = program.labels(write, len(write.shape))
    spec: dict[Hashable, Names] = {}
    operands = list(zip(program.accesses, avals, strict=True))
    operands.sort(key=lambda pair: (pair[1] is not start, pair[0].index != write.index))
    for access, aval in operands:
        own = program.labels(access, aval.ndim)
        for label, size, names in zip(own, aval.shape, splits(aval), strict=True):
            fits = (
                label is not None and label in labels and size == write.shape[labels.index(label)]
            )
            if fits and not spec.get(label) and set(names).isdisjoint(chain(*spec.values())):
                spec[label] = names
    return [spec.get(label, ()) for label in labels]


edge_p = define("jaxscatter_edges", _shape_rule, multiple_results=True)


def run(
    program: Program, operands: Sequence[jax.Array], writes: Sequence[int] | None = None
) -> list[jax.Array]:
    """The results of some `writes`, by default all. Operands that those do not need are dropped."""
    program, used = program.only(range(len(program.writes)) if writes is None else writes)
    return bind(edge_p, *(operands[number] for number in used), program=program)


def one_write_at_a_time(program: Program, *operands: jax.Array) -> list[jax.Array]:
    """Each write, with its tallies, as a program of its own."""
    results: dict[int, jax.Array] = {}
    for leader in program.leaders:
        group = [n for n, write in enumerate(program.writes) if leader in (n, write.among)]
        results.update(zip(group, run(program, operands, group), strict=True))
    return [results[number] for number in range(len(program.writes))]


class Operand(NamedTuple):
    """A read, its array, and the type of the row that the body gets."""

    read: Read
    array: Any
    row: Any


def operands_of(program: Program, arrays: Sequence[Any]) -> list[Operand]:
    return list(map(Operand, program.reads, arrays, program.body.inputs))


def run_instead(
    program: Program,
    function: Callable[..., Sequence[Any]],
    operands: Sequence[Operand],
    writes: Sequence[Write],
    starts: Sequence[jax.Array] = (),
) -> list[jax.Array]:
    """Runs another body, with other reads and writes, on the grid and indices of `program`."""
    reads, arrays, rows = zip(*operands, strict=True)
    changed = program.replace(reads=reads, body=Body.trace(function, rows), writes=tuple(writes))
    return run(changed, [*arrays, *starts])


@dataclasses.dataclass(frozen=True, eq=False)
class Edges:
    """Values in the canonical form with stored indices, on which to run a function of numbers.

    An edge is skipped if any of its indices is out of range.
    """

    program: Program
    coordinates: tuple[jax.Array, ...]

    @classmethod
    def of_program(cls, program: Program, operands: Sequence[jax.Array]) -> Edges:
        """Those of an elementwise program."""
        return cls(program, tuple(program.stored_indices(operands)))

    @classmethod
    def of(cls, indices: jax.Array, layout: Layout, indexing: Indexing) -> Edges:
        grid, unset = (
            Grid(layout.values, layout.outer, layout.inner),
            Body.trace(lambda *rows: rows, ()),
        )
        return cls(Program(grid, (), (), unset, (), elementwise=True), ()).also(
            indices, layout.sizes, indexing
        )

    def also(self, indices: jax.Array, sizes: Shape, indexing: Indexing) -> Edges:
        """With one more index."""
        index = Index(sizes, indexing.replace(outer=0, inner=0))
        program = self.program.replace(indices=(*self.program.indices, index))
        return Edges(program, (*self.coordinates, indices))

    def unchecked(self) -> Edges:
        return Edges(self.program.with_indexing(check=None), self.coordinates)

    @property
    def guard(self) -> Guard:
        """The check of all the indices."""
        program, indexing = self.program, self.program.indexing(0)
        if indexing.check:
            checks = (index.indexing.check for index in program.indices)
            names = tuple(name for check in checks if check for name in check.arguments)
            indexing = indexing.replace(check=dataclasses.replace(indexing.check, arguments=names))
        sizes = tuple(index.sizes for index in program.indices)
        return Guard(self.coordinates, sizes, program.grid.shape, indexing)

    def run(
        self,
        term: Callable[..., Any],
        arguments: Sequence[Argument],
        *writes: Write,
        starts: Sequence[jax.Array] = (),
    ) -> list[jax.Array]:
        """`term` gets narrow floats as float32, and returns a number for each write."""
        operands = [
            Operand(Read(index), x, ShapedArray((), arithmetic_dtype(x.dtype)))
            for index, x in arguments
        ]
        operands += [
            Operand(Read(), x, ShapedArray(x.shape[-1:], x.dtype)) for x in self.coordinates
        ]

        def body(*rows: jax.Array) -> list[jax.Array]:
            return [*rows[len(arguments) :], *jax.tree.leaves(term(*rows[: len(arguments)]))]

        return run_instead(self.program, body, operands, writes, starts)


def _without_dead_code(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    equation: JaxprEqn = rest[-1]  # newer versions of JAX pass something before it
    program: Program = equation.params["program"]
    wanted = {number for number, is_used in enumerate(used) if is_used}
    writes = sorted(wanted | {x for n in wanted if (x := program.writes[n].among) is not None})
    if not writes:
        return [False] * len(equation.invars), None
    program, operands = program.only(writes)
    inputs, outputs = [equation.invars[n] for n in operands], [equation.outvars[n] for n in writes]
    # A result's sharding can come from an operand that only a dead write needs.
    avals = [x.aval for x in outputs]
    if not operands or _shape_rule(*(x.aval for x in inputs), program=program) != avals:
        return [True] * len(equation.invars), equation
    pruned = equation.replace(invars=inputs, outvars=outputs, params={"program": program})
    return [n in operands for n in range(len(equation.invars))], pruned


def _batch(
    axis_data: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], *, program: Program
) -> tuple[list[jax.Array], list[int | None]]:
    """A batch becomes one more axis of the grid."""
    if all(dim is None for dim in dims):
        return edge_p.bind(*operands, program=program), [None] * len(program.writes)
    grid, accesses = program.grid, program.accesses
    if axis_data.name != OWN_LANES:
        program = _with_batched_checks(program, dims)
    batched = (access for access, dim in zip(accesses, dims, strict=True) if dim is not None)
    shares_tables = program.elementwise and all(
        access.index is None for access in (*batched, *program.writes)
    )
    if shares_tables:  # the batch is just more edges, so no table or cotangent of one is copied
        axis = grid.outer
        each = (Index(x.sizes, x.indexing.without_promises()) for x in program.indices)
        program = program.replace(indices=tuple(each))
    else:
        axis, grid = 0, dataclasses.replace(grid, outer=grid.outer + 1)

    def grown(shape: Shape) -> Shape:
        return (*shape[:axis], axis_data.size, *shape[axis:])

    def place(access: Read | Write, x: jax.Array, dim: int | None) -> jax.Array:
        if shares_tables and access.index is not None:
            return x
        if (
            dim is None
            and access.index is None
            and isinstance(access, Read)
            and not is_inexact(x.dtype)
        ):
            return lax.expand_dims(x, [axis])
        x = batching.bdim_at_front(x, dim, axis_data.size, axis_data.explicit_mesh_axis)
        return jnp.moveaxis(x, 0, axis)

    program = program.replace(
        grid=dataclasses.replace(grid, shape=grown(grid.shape)),
        writes=tuple(write.replace(shape=grown(write.shape)) for write in program.writes),
    )
    results = bind(edge_p, *map(place, accesses, operands, dims), program=program)
    return results, [axis] * len(results)


def _with_batched_checks(program: Program, dims: Sequence[int | None]) -> Program:
    inputs = program.body.returning(range(len(program.indices))).used_inputs
    if all(dims[number] is None for number in inputs):
        return program
    each = (Index(x.sizes, x.indexing.batched()) for x in program.indices)
    return program.replace(indices=tuple(each))


partial_eval.dce_rules[edge_p] = _without_dead_code
batching.fancy_primitive_batchers[edge_p] = _batch
