"""A product over the rows of two tall arrays, such as a dense layer's gradient, as an edge program.

A generated loop is up to twice as fast on those as jaxlib 0.12.2, and no faster than 0.10.2.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jaxscatter._accelerate.products import has_one_dtype
from jaxscatter._jaxprs import aval_of
from jaxscatter._lowering.preferences import OLD_XLA
from jaxscatter._meshes import bind
from jaxscatter._primitives.edges import edge_p
from jaxscatter._program import Body, Grid, Program, Read, Write
from jaxscatter._program.body import bytes_of
from jaxscatter._reductions import ADD

FEWEST_ROWS = 1 << 13
_SHORTEST_ROW = 16
_LARGEST_RESULT = 1 << 17  # elements. Each task keeps one, which must stay in its cache.
_LONGEST_ROW = 1 << 12
_MOST_BATCHES = 16  # each is a stream of its own, and more would evict each other


def as_loop(product: JaxprEqn, budget: int) -> Callable[..., list[jax.Array]] | None:
    """A function of the operands, if they have the axes (*batch, rows, columns)."""
    if OLD_XLA or product.primitive is not lax.dot_general_p or not has_one_dtype(product):
        return None
    avals, result = [*map(aval_of, product.invars)], aval_of(product.outvars[0])
    axis = result.ndim - 2
    if product.params["dimension_numbers"] != _numbers(axis) or any(
        x.ndim != axis + 2 for x in avals
    ):
        return None
    program = _program(*avals, result, budget)
    return None if program is None else partial(_run, program)


def _numbers(axis: int) -> Any:
    return ((axis,),) * 2, (tuple(range(axis)),) * 2


@lru_cache  # so that equal layers share a trace
def _program(left: Any, right: Any, result: Any, budget: int) -> Program | None:
    avals, axis = (left, right), result.ndim - 2
    count, size = avals[0].shape[axis], sum(map(bytes_of, avals))
    rows = [ShapedArray((*x.shape[:axis], x.shape[-1]), x.dtype) for x in avals]
    if count < FEWEST_ROWS or size <= budget or result.size > _LARGEST_RESULT:
        return None
    if math.prod(result.shape[:axis]) > _MOST_BATCHES:
        return None
    if any(x.shape[-1] < _SHORTEST_ROW or math.prod(x.shape) > _LONGEST_ROW for x in rows):
        return None

    def body(*factors: jax.Array) -> list[jax.Array]:
        first, second = (lax.expand_dims(x, [axis]) for x in factors)
        return [lax.dot_general(first, second, _numbers(axis))]

    total = Write((1, *result.shape), result.dtype, ADD)
    # The budget limits the tasks, each of which has a result of its own.
    return Program(
        Grid((count,)),
        (),
        (Read(axis=axis),) * 2,
        Body.trace(body, rows),
        (total,),
        budget=max(budget, size // 8),
    )


def _run(program: Program, *factors: jax.Array) -> list[jax.Array]:
    return [lax.squeeze(x, [0]) for x in bind(edge_p, *factors, program=program)]
