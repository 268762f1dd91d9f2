"""Moves matrix products from the edges to the tables, which have fewer rows.

    x[i] @ w                  = (x @ w)[i]
    segment_sum(m @ w + b, i) = segment_sum(m, i) @ w + count(i) * b
    x[i].T @ g                = x.T @ segment_sum(g, i)

A product with a concatenation is first cut into parts, and so is one whose result is split.

The sums have two *slots* beyond the table's positions, for indices below and above its range. So a
read that clamps and a write that drops can share one. A position that no edge reaches is masked,
since a NaN there must not spread.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from jaxscatter._accelerate.rewriting import Graph, Rewrite, is_plain, rewritten
from jaxscatter._dtypes import INT32_MAX, decode_fill
from jaxscatter._jaxprs import Atom, aval_of
from jaxscatter._layout import Indexing
from jaxscatter._positions import apply_mode
from jaxscatter._primitives.definitions import gather, gather_p, scatter, scatter_p
from jaxscatter._program.body import bytes_of
from jaxscatter._reductions import ADD
from jaxscatter._samples import LONGEST_PLAIN_SUM

SMALLEST_MATRIX = 256  # elements
FEWEST_EDGES_FOR_A_POSITION = 3
_MOVE_COST = 16  # the multiplications that take as long as gathering or scattering an element


def moved_to_tables(jaxpr: Jaxpr, budget: int) -> Jaxpr:
    """For an imported jaxpr. Rows within the budget are left as they are."""
    while rewrites := _Finder(jaxpr, budget).rewrites():
        jaxpr = rewritten(jaxpr, rewrites)
    return jaxpr


class _Finder(Graph):
    def __init__(self, jaxpr: Jaxpr, budget: int):
        super().__init__(jaxpr)
        self._budget = budget

    def rewrites(self) -> dict[JaxprEqn, Rewrite]:
        rules = {
            lax.dot_general_p: lambda x: self._of_rows(x) or self._over_edges(x),
            lax.split_p: self._split,
            scatter_p: self._sum,
        }
        found = ((x, rules[x.primitive](x)) for x in self.equations if x.primitive in rules)
        return {equation: rewrite for equation, rewrite in found if rewrite}

    def _parts(self, x: Atom) -> Sequence[Atom]:
        joined = self.maker(x, lax.concatenate_p)
        is_joined = joined and joined.params["dimension"] == aval_of(x).ndim - 1
        return joined.invars if joined and is_joined else [x]

    def _gains(self, call: JaxprEqn | None, width: int) -> bool:
        """Whether a gather or a scatter had better move rows of `width`, and spare a product."""
        if call is None:
            return False
        table, *_, indices = map(aval_of, call.invars)
        rows = aval_of(call.outvars[0] if call.primitive is gather_p else call.invars[1])
        indexing, own = call.params["indexing"], rows.shape[-1]
        avals = table, indices, rows
        if (indexing.outer, indexing.inner, table.ndim) != (0, 1, 2) or not all(
            map(is_plain, avals)
        ):
            return False
        return (
            indices.shape == (*rows.shape[:-1], 1, 1)
            and table.shape[1] == own
            and bytes_of(rows) > self._budget
            and own * width >= max(SMALLEST_MATRIX, _MOVE_COST * (width - own))
            and rows.size >= FEWEST_EDGES_FOR_A_POSITION * table.shape[0] * max(own, width)
        )

    def _gains_by_a_sum(self, call: JaxprEqn | None, width: int) -> bool:
        if call is None or not self._gains(call, width):
            return False
        indexing, indices = call.params["indexing"], aval_of(call.invars[-1])
        is_counted = max(indices.size, aval_of(call.invars[0]).shape[0] + 2) <= INT32_MAX
        return is_counted and indexing.mode != "wrap" and not indexing.check

    def _of_rows(self, product: JaxprEqn) -> Rewrite | None:
        if (own := _RowProduct.of(product)) is None:
            return None
        rows, matrix = product.invars
        width, parts = aval_of(product.outvars[0]).shape[-1], self._parts(rows)
        lookups = [self.maker(x, gather_p) for x in parts]
        if not any(self._gains(x, width) for x in lookups):
            return None
        if len(parts) > 1:
            return Rewrite(_RowProduct.of_parts, (own,), [matrix, *parts])
        assert lookups[0]
        statics = own, *map(lookups[0].params.get, ("indexing", "fill"))
        return Rewrite(_RowProduct.of_lookup, statics, [matrix, *lookups[0].invars])

    def _over_edges(self, product: JaxprEqn) -> Rewrite | None:
        """The gradient of a matrix."""
        left, right = map(aval_of, product.invars)
        edges = tuple(range(left.ndim - 1))
        (first, second), (batch, _) = product.params["dimension_numbers"]
        if not (has_one_dtype(product) and left.ndim == right.ndim > 1):
            return None
        if batch or not tuple(first) == tuple(second) == edges:
            return None

        def is_movable(x: Atom, other: Atom) -> bool:
            return self._gains_by_a_sum(self.maker(x, gather_p), aval_of(other).shape[-1])

        for side, (rows, other) in enumerate((product.invars, product.invars[::-1])):
            own, parts = _EdgeProduct(side, product.params["precision"]), self._parts(rows)
            if not any(is_movable(x, other) for x in parts):
                continue
            if len(parts) > 1:
                return Rewrite(_EdgeProduct.of_parts, (own,), [other, *parts])
            lookup = self.makers[parts[0]]  # type: ignore[index]
            indexing = lookup.params["indexing"].replace(lenient=self._is_summed_plainly(lookup))
            statics = own, indexing, lookup.params["fill"]
            return Rewrite(_EdgeProduct.of_lookup, statics, [other, *lookup.invars])
        return None

    def _is_summed_plainly(self, lookup: JaxprEqn) -> bool:
        """Whether the caller has a plain sum through the same indices, and ours may share it.

        A long plain sum is less accurate than the product that it would replace.
        """
        table, indices = lookup.invars
        is_short = aval_of(indices).size <= LONGEST_PLAIN_SUM * aval_of(table).shape[0]
        calls = (x for x in self.users[indices] if x and x.primitive is scatter_p)  # type: ignore[index]
        sums = (x for x in calls if x.params["reduction"] is ADD and x.params["indexing"].lenient)
        return is_short and any(aval_of(x.outvars[0]).dtype.kind == "f" for x in sums)

    def _split(self, split: JaxprEqn) -> Rewrite | None:
        product = self.maker(split.invars[0], lax.dot_general_p, alone=True)
        own = product and _RowProduct.of(product)
        if not (product and own and split.params["axis"] == aval_of(split.invars[0]).ndim - 1):
            return None
        width = aval_of(product.invars[0]).shape[-1]
        users = (self.users[x] for x in split.outvars)
        if not any(len(x) == 1 and self._is_movable_sum(x[0], width) for x in users):
            return None
        return Rewrite(_RowProduct.split, (own, split.params["sizes"]), product.invars)

    def _is_movable_sum(self, call: JaxprEqn | None, width: int) -> bool:
        if call is None or call.primitive is not scatter_p or call.params["reduction"] is not ADD:
            return False
        return call.params["indexing"].mode == "drop" and self._gains_by_a_sum(call, width)

    def _sum(self, call: JaxprEqn) -> Rewrite | None:
        start, rows, indices = call.invars
        biases: list[Atom] = []
        if (biased := self.maker(rows, lax.add_p, alone=True)) and aval_of(rows).ndim:
            rows, *biases = sorted(biased.invars, key=lambda x: -aval_of(x).size)
            if math.prod(aval_of(biases[0]).shape[:-1]) > 1:
                return None
        product = self.maker(rows, lax.dot_general_p, alone=True)
        own = product and _RowProduct.of(product)
        if not (product and own and aval_of(rows).shape == aval_of(call.invars[1]).shape):
            return None
        if not self._is_movable_sum(call, aval_of(product.invars[0]).shape[-1]):
            return None
        arguments = [start, indices, *product.invars, *biases]
        return Rewrite(_RowProduct.summed, (own, call.params["indexing"]), arguments)


def has_one_dtype(product: JaxprEqn) -> bool:
    """Parts that are rounded to 16 bits would be less accurate than the whole."""
    avals = [aval_of(x) for x in (*product.invars, *product.outvars)]
    dtypes = {x.dtype.name for x in avals}
    is_usual = isinstance(product.params["precision"], tuple | None) and all(map(is_plain, avals))
    return is_usual and dtypes in ({"float32"}, {"float64"})


@dataclasses.dataclass(frozen=True)
class _RowProduct:
    """A product of the rows' last axis with the `axis` of a matrix."""

    axis: int
    precision: Any

    @classmethod
    def of(cls, product: JaxprEqn) -> _RowProduct | None:
        rows, matrix = map(aval_of, product.invars)
        (own, other), (batch, _) = product.params["dimension_numbers"]
        if (
            batch
            or tuple(own) != (rows.ndim - 1,)
            or matrix.ndim != 2
            or not has_one_dtype(product)
        ):
            return None
        return cls(other[0], product.params["precision"])

    def __call__(self, rows: jax.Array, matrix: jax.Array) -> jax.Array:
        return lax.dot_general(
            rows, matrix, (([rows.ndim - 1], [self.axis]), ((), ())), self.precision
        )

    def of_parts(self, matrix: jax.Array, *parts: jax.Array) -> jax.Array:
        pieces = lax.split(matrix, [x.shape[-1] for x in parts], self.axis)
        return functools.reduce(lax.add, map(self, parts, pieces))

    def split(self, sizes: Sequence[int], rows: jax.Array, matrix: jax.Array) -> list[jax.Array]:
        return [self(rows, piece) for piece in lax.split(matrix, sizes, 1 - self.axis)]

    def of_lookup(
        self,
        indexing: Indexing,
        fill: bytes | None,
        matrix: jax.Array,
        table: jax.Array,
        indices: jax.Array,
    ) -> jax.Array:
        products = self(table, matrix)
        shape = (*indices.shape[:-2], products.shape[1])
        rows = gather(products, indices, indexing, shape, fill)
        if indexing.mode != "drop":
            return rows
        in_range = apply_mode(indices, table.shape[:1], indexing)[1]
        filled = self(jnp.full(table.shape[1:], decode_fill(fill, table.dtype)), matrix)
        kept = in_range | (rows != rows) if indexing.check else in_range  # a mark is a NaN
        return jnp.where(kept, rows, lax.expand_dims(filled, range(rows.ndim - 1)))

    def summed(
        self,
        indexing: Indexing,
        start: jax.Array,
        indices: jax.Array,
        rows: jax.Array,
        matrix: jax.Array,
        *biases: jax.Array,
    ) -> jax.Array:
        sums, counts = _in_slots(rows, indices, len(start), indexing)
        total, counts = (lax.slice_in_dim(x, 0, len(start)) for x in (self(sums, matrix), counts))
        for bias in biases:
            total += counts.astype(total.dtype) * jnp.reshape(bias, (1, -1))
        return jnp.where(counts > 0, start + total, start)


@dataclasses.dataclass(frozen=True)
class _EdgeProduct:
    """A product that is summed over the edges. `side` says which factor is being taken apart."""

    side: int
    precision: Any

    def __call__(self, rows: jax.Array, other: jax.Array) -> jax.Array:
        edges, factors = range(rows.ndim - 1), (other, rows) if self.side else (rows, other)
        return lax.dot_general(*factors, ((edges, edges), ((), ())), self.precision)

    def of_parts(self, other: jax.Array, *parts: jax.Array) -> jax.Array:
        return lax.concatenate([self(x, other) for x in parts], self.side)

    def of_lookup(
        self,
        indexing: Indexing,
        fill: bytes | None,
        other: jax.Array,
        table: jax.Array,
        indices: jax.Array,
    ) -> jax.Array:
        sums, counts = _in_slots(other, indices, len(table), indexing)
        ends = [lax.slice_in_dim(table, n, n + 1) for n in (0, len(table) - 1)]
        if indexing.mode == "drop":
            ends = [jnp.full_like(x, decode_fill(fill, table.dtype)) for x in ends]
        return self(jnp.where(counts > 0, lax.concatenate([table, *ends], 0), 0), sums)


def _in_slots(
    rows: jax.Array, indices: jax.Array, length: int, indexing: Indexing
) -> tuple[jax.Array, jax.Array]:
    """The sum of the rows in each slot, and their count."""
    positions, in_range = apply_mode(indices, (length,), indexing.replace(mode="drop"))
    beyond = jnp.where(indices < 0, np.int32(length), np.int32(length + 1))
    slots = jnp.where(in_range[..., None], positions.astype(np.int32), beyond)
    ones, own = jnp.ones((*rows.shape[:-1], 1), np.int32), indexing.resolved()
    sums, counts = (
        scatter(jnp.zeros((length + 2, x.shape[-1]), x.dtype), x, slots, own, ADD)
        for x in (rows, ones)
    )
    return sums, counts
