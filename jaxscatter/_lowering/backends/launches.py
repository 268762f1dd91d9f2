"""Calls a program's generated loop, once or for each block, with what must run around it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter._cpu.tiles import codegen
from jaxscatter._cpu.tiles.loop import Direct, IsNew, Scattered
from jaxscatter._layout import Shape
from jaxscatter._lowering.backends import blocks, division, native
from jaxscatter._lowering.backends.translation import Translation, position
from jaxscatter._lowering.passes import strict
from jaxscatter._lowering.target import Target
from jaxscatter._meshes import varying_alike
from jaxscatter._primitives.composition import Composition
from jaxscatter._primitives.definitions import full, scatter
from jaxscatter._primitives.guards import Guard
from jaxscatter._program import Program


class Launch:
    """The starts among its operands may have size 1 on the axes that they do not vary along."""

    def __init__(self, program: Program, target: Target, operands: Sequence[jax.Array]):
        self._program, self._target, self._operands = program, target, operands
        self._own = Translation(program, target, operands)
        self.loop = self._own.loop
        self._plan = codegen.plan(self.loop)
        self._starts = program.starts(operands)

    def results(self) -> list[jax.Array]:
        each = self._at_once() if self._own.is_one_call else self._in_blocks()
        writes = zip(each, self._program.writes, strict=True)
        return [x.reshape(write.shape).astype(write.dtype) for x, write in writes]

    def _call(self, arguments: Sequence[Any], kept: dict[int, jax.Array]) -> list[jax.Array]:
        aliases = dict(enumerate(kept, len(arguments)))
        found = native.launch(self._plan, [*arguments, *kept.values()], aliases)
        found = list(map(self._like_operands, found))
        for check, numbers in self._own.checks:
            strict.raise_if_bad(Guard([found[n] for n in numbers], check.sizes, (), check.indexing))
        return found

    def _like_operands(self, x: jax.Array) -> jax.Array:
        return varying_alike(x, *self._operands)[0]

    def _start(self, number: int) -> jax.Array:
        """Of a write through an index, in the dtype that it is kept in."""
        write, start = self._program.writes[number], self._starts[number]
        assert write.reduction
        dtype = blocks.Result.of(self._program, number, self._target).dtype
        first = write.reduction.identity(dtype) if start is None else start.astype(dtype)
        return jnp.array(first, ndmin=len(write.shape))

    def _at_once(self) -> list[jax.Array]:
        program, loop, own = self._program, self.loop, self._own
        tables = [n for n, x in enumerate(own.writes) if isinstance(loop.results[x], Scattered)]
        header, operands, rest = jnp.zeros(2, np.int64), own.arguments, []
        if (number := own.division.sorted_by) is not None:
            index, coordinates = (
                program.indices[number],
                Composition(program, self._operands).coordinates(number),
            )
            positions = jnp.broadcast_to(position(coordinates, index).ravel(), loop.length)
            header, *rest = division.sorted_edges(positions, int(np.prod(index.sizes)), loop.tasks)
            kinds = (x for x in loop.operands if x != IsNew())
            operands = [
                division.in_order(x, rest[0])
                if isinstance(kind, Direct) and kind.is_in_order
                else x
                for kind, x in zip(kinds, operands, strict=True)
            ]
            starts = ((self._start(n), program.writes[n].shape) for n in tables)
            rest += [x if x.size == 1 else full(shape, x) for x, shape in starts]
        found = self._call([header, *operands, *rest], {})
        results = [loop.joined(n, found[n]) for n in own.writes]
        for n in tables if own.division.copies else ():
            write = program.writes[n]
            assert write.reduction
            results[n] = write.reduction.join(
                *varying_alike(self._start(n), results[n].reshape(write.shape))
            )
        return results

    def _in_blocks(self) -> list[jax.Array]:
        program, loop, own = self._program, self.loop, self._own

        def scattered(number: int, table: jax.Array, found: Sequence[jax.Array]) -> jax.Array:
            write = program.writes[number]
            assert write.index is not None and write.reduction
            indexing = program.indexing(write.index).replace(order="any")
            values, indices = found[own.writes[number]], found[own.coordinates[write.index]]
            where = values.astype(table.dtype), indices, indexing
            return scatter(table, *where, write.reduction, include_self=write.counts_start)

        def turn(state: Any) -> Any:
            done, kept, tables = state
            first = jnp.minimum(done, loop.length - loop.edges)
            found = self._call([jnp.stack([first, done]), *arguments], kept)
            tables = {number: scattered(number, table, found) for number, table in tables.items()}
            return done + loop.edges, {n: found[n] for n in kept}, tables

        def made(start: jax.Array, shape: Shape) -> jax.Array:
            if start.shape == shape:
                return start
            earlier.append(native.fresh_copy(start, shape, start.dtype, earlier))
            return earlier[-1]

        # XLA would move a broadcast into the loop, and fill the whole array at each turn.
        arguments = lax.optimization_barrier(own.arguments)
        earlier = list(arguments)
        kept = {
            n: made(jnp.zeros((1,) * x.ndim, x.dtype), x.shape)
            for n, (result, x) in enumerate(zip(loop.results, loop.arrays, strict=True))
            if not isinstance(result, Direct) or result.whole
        }
        indexed = ((n, x) for n, x in enumerate(program.writes) if x.index is not None)
        tables = {n: made(self._start(n), write.shape) for n, write in indexed}
        state: Any = jnp.zeros((), np.int64), *jax.tree.map(self._like_operands, (kept, tables))
        _, kept, tables = lax.while_loop(lambda state: state[0] < loop.length, turn, state)
        return [
            tables[n] if n in tables else loop.joined(x, kept[x]) for n, x in enumerate(own.writes)
        ]
