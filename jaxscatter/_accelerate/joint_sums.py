"""Makes one scatter of several sums that are then added up, as those for a table's gradient are.

A generated loop keeps copies of each small table that it writes, so it gains by having only one.
"""

import math
from collections.abc import Hashable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, primitives

from jaxscatter._accelerate.rewriting import Graph, Rewrite, is_plain, rewritten
from jaxscatter._jaxprs import Atom, aval_of
from jaxscatter._layout import Indexing
from jaxscatter._primitives.definitions import scatter, scatter_p
from jaxscatter._program.body import bytes_of
from jaxscatter._reductions import ADD

_LONGEST_ROW = 16  # elements. Longer ones are better off with a sorted loop for each index.


def joined(jaxpr: Jaxpr, budget: int) -> Jaxpr:
    """For an imported jaxpr, and tables that are small beside the budget."""
    graph, rewrites = Graph(jaxpr), dict[JaxprEqn, Rewrite]()
    inner: set[JaxprEqn] = set()

    def terms(total: JaxprEqn) -> Iterator[Atom]:
        """Without recursion, since an unrolled loop can add thousands of cotangents."""
        waiting = list(reversed(total.invars))
        while waiting:
            x = waiting.pop()
            if addition := graph.maker(x, primitives.add_jaxvals_p, alone=True):
                inner.add(addition)
                waiting += reversed(addition.invars)
            else:
                yield x

    for equation in reversed(jaxpr.eqns):
        if equation.primitive is not primitives.add_jaxvals_p or equation in inner:
            continue
        groups: dict[Hashable, list[Atom]] = {}
        for x in terms(equation):
            groups.setdefault(_kind(graph, x, budget), []).append(x)
        sums = max((own for kind, own in groups.items() if kind), key=len, default=[])
        if len(sums) > 1:
            calls = [graph.makers[x] for x in sums]  # type: ignore[index]
            others = [x for own in groups.values() if own is not sums for x in own]
            statics = calls[0].params["indexing"], len(calls)
            rows = (call.invars[n] for n in (1, 2) for call in calls)
            rewrites[equation] = Rewrite(_joint_sum, statics, [calls[0].invars[0], *rows, *others])
    return rewritten(jaxpr, rewrites)


def _kind(graph: Graph, x: Atom, budget: int) -> Hashable:
    """What sums must share to be joined, or `None` if `x` is no such sum."""
    call = graph.maker(x, scatter_p, alone=True)
    if call is None or call.params["reduction"] is not ADD:
        return None
    table, rows, indices = avals = [*map(aval_of, call.invars)]
    start, indexing = graph.maker(call.invars[0], lax.broadcast_in_dim_p), call.params["indexing"]
    if not (start and isinstance(zero := start.invars[0], Literal) and not np.any(zero.val)):
        return None
    if not (indexing.lenient and all(map(is_plain, avals))):
        return None
    is_small = bytes_of(table) <= min(budget // 4, bytes_of(rows))
    is_short = rows.size <= _LONGEST_ROW * math.prod(indices.shape[:-1])
    return (indexing, rows.shape, indices.shape, indices.dtype) if is_small and is_short else None


def _joint_sum(indexing: Indexing, count: int, zeros: jax.Array, *arrays: jax.Array) -> jax.Array:
    axis = arrays[0].ndim - indexing.inner
    rows, indices = (jnp.stack(arrays[n : n + count], axis) for n in (0, count))
    return sum(arrays[2 * count :], scatter(zeros, rows, indices, indexing, ADD))
