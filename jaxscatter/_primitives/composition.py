"""An edge program as gathers, its body under `vmap`, and scatters. This defines what it computes.

Means and writes `among` winners are first rewritten into simpler programs.
"""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxscatter._dtypes import arithmetic_dtype, decode_fill
from jaxscatter._jaxprs import aval_of
from jaxscatter._meshes import Names, as_spec, splits
from jaxscatter._positions import apply_mode
from jaxscatter._primitives.definitions import full, gather, scatter
from jaxscatter._primitives.guards import OWN_LANES
from jaxscatter._program import Body, Program, Write
from jaxscatter._reductions import ADD, UPDATE, neutral


def compose(program: Program, *operands: jax.Array, fresh: Any = None) -> list[jax.Array]:
    """The results. Where `fresh` is false, an edge is left out of the sums and products."""
    return Composition(program, operands, fresh).results()


class Composition:
    """Its arrays have the axes of the grid first, and then those of a row."""

    def __init__(self, program: Program, operands: Sequence[jax.Array], fresh: Any = None):
        self.program, self.operands, self.fresh = program, operands, fresh
        self.rank = len(program.grid.shape)
        self._read = functools.cache(self._read_once)
        self.coordinates = functools.cache(self._coordinates_once)

    def results(self) -> list[jax.Array]:
        program = self.program
        atoms = program.body.flat.jaxpr.outvars[len(program.indices) :]
        products = [summed_product(program, number) for number in range(len(atoms))]
        wanted = [x.invars if x else [atom] for x, atom in zip(products, atoms, strict=True)]
        rows = iter(
            self._evaluate(Body(program.body.flat.jaxpr.replace(outvars=[*chain(*wanted)])))
        )
        results = []
        for write, start, product in zip(
            program.writes, program.starts(self.operands), products, strict=True
        ):
            if product:
                total = self._contracted(write, product, next(rows), next(rows))
                result = total if start is None else start.astype(total.dtype) + total
            else:
                result = self._reduced(write, start, self._masked(write, next(rows)))
            results.append(result.astype(write.dtype))
        return results

    def values(self, number: int) -> jax.Array:
        """What one write reduces, as a direct array."""
        program = self.program
        (rows,) = self._evaluate(program.body.returning([len(program.indices) + number]))
        return self._masked(program.writes[number], rows)

    def _evaluate(self, body: Body) -> list[jax.Array]:
        """The outputs, with size 1 on each axis of the grid along which no input varies."""
        arrays = [self._read(number) for number in body.used_inputs]
        body = body.taking(body.used_inputs)
        places = [body.passed_through(number) for number in range(len(body.outputs))]
        if None not in places:
            return [arrays[place] for place in places if place is not None]
        function = body.apply
        for _ in range(self.rank):
            function = partial(_mapped, function)
        return function(*_sharded_alike(arrays, self.rank))

    def _read_once(self, number: int) -> jax.Array:
        program, x = self.program, self.operands[number]
        read, row = program.reads[number], program.body.inputs[number]
        axis = program.axis(read)
        if read.index is not None:
            indexing = program.indexing(read.index).without_promises()
            shape = program.grid.around(row.shape, axis)
            x = gather(x, self.coordinates(read.index), indexing, shape, read.fill)
        return jnp.moveaxis(x, program.grid.places(axis), range(self.rank)).astype(row.dtype)

    def _coordinates_once(self, index: int) -> jax.Array:
        program = self.program
        (rows,) = self._evaluate(program.body.returning([index]))
        places = program.grid.places(program.indices[index].indexing.outer)
        return jnp.moveaxis(rows, range(self.rank), places)

    def _counts(self, write: Write) -> list[jax.Array]:
        """Conditions on the grid under which an edge takes part in a write."""
        program = self.program
        conditions = [
            apply_mode(self.coordinates(number), index.sizes, index.indexing)[1]
            for number, index in enumerate(program.indices)
            if program.elementwise and number != write.index
        ]
        if (
            self.fresh is not None
            and write.reduction
            and write.reduction.rounds
            and not program.spans(write, write.shape)
        ):
            conditions.append(self.fresh)
        return conditions

    def _only_where(self, write: Write, rows: jax.Array, otherwise: np.ndarray) -> jax.Array:
        for condition in self._counts(write):
            rows, condition = _sharded_alike([rows, condition], self.rank)
            rows = jnp.where(
                lax.expand_dims(condition, range(self.rank, rows.ndim)), rows, otherwise
            )
        return rows

    def _masked(self, write: Write, rows: jax.Array) -> jax.Array:
        grid, reduction = self.program.grid, write.reduction
        rounds = reduction is not None and reduction.rounds
        rows = rows.astype(accumulator(write, rows.dtype) if rounds else write.dtype)
        otherwise = (
            neutral(reduction, rows.dtype) if reduction else decode_fill(write.fill, rows.dtype)
        )
        if reduction is UPDATE and self._counts(write):
            raise TypeError(
                "An edge program cannot overwrite through one index and skip by another."
            )
        rows = full(
            (*grid.shape, *rows.shape[self.rank :]), self._only_where(write, rows, otherwise)
        )
        return jnp.moveaxis(rows, range(self.rank), grid.places(self.program.axis(write)))

    def _reduced(self, write: Write, start: jax.Array | None, values: jax.Array) -> jax.Array:
        reduction, dtype = write.reduction, values.dtype
        if reduction is None:
            return values
        if write.index is None:
            axes = [n for n, size in enumerate(write.shape) if size != values.shape[n]]
            total = lax.expand_dims(reduction.join_all(values, axes), axes) if axes else values
            return total if start is None else reduction.join(start.astype(dtype), total)
        table = (
            full(write.shape, reduction.identity(dtype)) if start is None else start.astype(dtype)
        )
        where = self.coordinates(write.index), self.program.indexing(write.index)
        return scatter(table, values, *where, reduction, include_self=write.counts_start)

    def _contracted(self, write: Write, product: JaxprEqn, *factors: jax.Array) -> jax.Array:
        contracting, batch = (
            [[axis + 1 for axis in axes] for axes in pair]
            for pair in product.params["dimension_numbers"]
        )
        edges = self.program.grid.shape
        masked = (self._only_where(write, x, np.zeros((), x.dtype)) for x in factors)
        left, right = (full((*edges, *x.shape[1:]), x) for x in masked)
        numbers: Any = [[0, *axes] for axes in contracting], batch
        dtype = accumulator(write, aval_of(product.outvars[0]).dtype)
        precision = product.params["precision"]
        return lax.dot_general(left, right, numbers, precision, preferred_element_type=dtype)[None]


def summed_product(program: Program, number: int) -> JaxprEqn | None:
    """The matrix product that gives the rows of a write, if that adds them up over all the edges.

    That is the gradient of a parameter matrix, of which `vmap` would store one for each edge.
    """
    write, jaxpr = program.writes[number], program.body.flat.jaxpr
    is_total = write.index is None and write.reduction is ADD and len(program.grid.shape) == 1
    if not (is_total and write.axis == 0 and write.shape[0] == 1):
        return None
    products = (x for x in jaxpr.eqns if x.primitive is lax.dot_general_p)
    rows = jaxpr.outvars[len(program.indices) + number]
    return next((x for x in products if x.outvars[0] is rows), None)


def accumulator(write: Write, rows: np.dtype) -> np.dtype:
    """The dtype in which a sum or a product of `rows` is taken."""
    dtypes = [arithmetic_dtype(dtype) for dtype in (write.dtype, rows)]
    return max(dtypes, key=lambda dtype: dtype.itemsize)


def _mapped(function: Callable[..., list[jax.Array]], *arrays: jax.Array) -> list[jax.Array]:
    """`vmap` over the first axis, which is shared where it has size 1."""
    axes = [None if x.shape[0] == 1 else 0 for x in arrays]
    arguments = [
        x if axis == 0 else lax.squeeze(x, [0]) for x, axis in zip(arrays, axes, strict=True)
    ]
    if 0 not in axes:
        return [lax.expand_dims(x, [0]) for x in function(*arguments)]
    return jax.vmap(function, axes, axis_name=OWN_LANES)(*arguments)


def _sharded_alike(arrays: Sequence[jax.Array], rank: int) -> list[jax.Array]:
    """On an explicit mesh, `vmap` needs each axis of the grid split in one way."""
    own = [splits(jax.typeof(x)) for x in arrays]
    grid: list[Names] = [next((x[axis] for x in own if x[axis]), ()) for axis in range(rank)]
    if not any(grid):
        return list(arrays)
    wanted = (
        [() if n == 1 else names for n, names in zip(x.shape, grid, strict=False)] for x in arrays
    )
    return list(map(jax.sharding.reshard, arrays, map(as_spec, wanted)))
