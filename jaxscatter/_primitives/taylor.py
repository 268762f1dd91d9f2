"""Rules for `jax.experimental.jet`, from the JVP rules."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import jet
from jax.extend.core import Primitive

from jaxscatter._dtypes import is_inexact
from jaxscatter._primitives.definitions import gather_p, scatter_p
from jaxscatter._primitives.edges import edge_p
from jaxscatter._primitives.guards import guard_p
from jaxscatter._primitives.ordering import order_p
from jaxscatter._primitives.product import slopes_p
from jaxscatter._primitives.sealed import sealed_p
from jaxscatter._reductions import MUL


def _coefficients(
    primitive: Primitive, primals: Sequence[Any], series: Sequence[Sequence[Any]], **params: Any
) -> tuple[Any, Any]:
    varied = [slot for slot, x in enumerate(primals) if is_inexact(jnp.result_type(x))]
    order = len(series[0])

    def apply(*inputs: jax.Array) -> Any:
        arguments = dict(enumerate(primals)) | dict(zip(varied, inputs, strict=True))
        return primitive.bind(*arguments.values(), **params)

    point = [primals[slot] for slot in varied]
    terms = [[series[slot][n] for slot in varied] for n in range(order)]
    result = apply(*point)
    if primitive in (gather_p, scatter_p, guard_p) and params.get("reduction") is not MUL:
        # Linear, or for a minimum or maximum linear in the winners.
        outputs = [jax.jvp(apply, point, term)[1] for term in terms]
    else:
        outputs = _along_curve(apply, point, terms)

    def typed(like: jax.Array, *own: jax.Array) -> Any:
        return list(own) if is_inexact(like.dtype) else jet.zero_series

    return result, jax.tree.map(typed, result, *outputs)


def _along_curve(function: Any, point: Sequence[Any], terms: Sequence[Sequence[Any]]) -> list[Any]:
    """Taylor coefficients by nested JVPs. Each takes one more derivative of the inputs' curve."""

    def inexact_results(*derivatives: Any) -> Any:
        results = function(*derivatives[0])
        return jax.tree.map(lambda x: x if is_inexact(x.dtype) else jnp.zeros(()), results)

    def differentiated(inner: Any, *derivatives: Any) -> Any:
        return jax.jvp(inner, derivatives[:-1], derivatives[1:])[1]

    derivatives, derivative, outputs = [list(point)], inexact_results, []
    for n, term in enumerate(terms, 1):
        scale = float(math.factorial(n))
        derivatives.append([x * scale for x in term])
        derivative = partial(differentiated, derivative)
        outputs.append(jax.tree.map(lambda x, scale=scale: x / scale, derivative(*derivatives)))
    return outputs


def register(primitive: Primitive) -> None:
    jet.jet_rules[primitive] = partial(_coefficients, primitive)


for _primitive in (gather_p, scatter_p, edge_p, slopes_p, order_p, guard_p, sealed_p):
    register(_primitive)
