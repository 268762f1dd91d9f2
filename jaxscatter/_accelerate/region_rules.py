"""A region under JAX's transformations. Each is applied to its jaxpr, which gets regions again.

A derivative that JAX knows to be zero must stay symbolic, or it would turn an infinity into NaN.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var
from jax.interpreters import ad, batching, partial_eval

from jaxscatter import _jaxprs
from jaxscatter._accelerate.regions import enclosed, region_p, split_by_dependence
from jaxscatter._dtypes import is_inexact
from jaxscatter._jaxprs import Atom
from jaxscatter._primitives import taylor
from jaxscatter._primitives.tangents import is_zero, zero_tangent

_KEEPING_ZEROS = ("broadcast_in_dim", "convert_element_type", "pvary", "reshard")


def _run_enclosed(
    closed: ClosedJaxpr, budget: int | None, arrays: Sequence[Any], tangents: Sequence[Any] = ()
) -> tuple[list[Any], set[int]]:
    """The results of a traced function of both lists, and which of them are plain zeros."""
    jaxpr = _jaxprs.inlined(closed.jaxpr, _jaxprs.is_plain_call)
    with_regions = enclosed(jaxpr, budget, jaxpr.invars[len(arrays) :])
    return jax.core.eval_jaxpr(with_regions, closed.consts, *arrays, *tangents), _zeros(jaxpr)


def _zeros(jaxpr: Jaxpr) -> set[int]:
    """A custom rule may give a cotangent that ignores the others, so independence is no proof."""
    zeros: set[Var] = set()

    def is_zeros(x: Atom) -> bool:
        return x in zeros if isinstance(x, Var) else not np.any(x.val)

    for equation in jaxpr.eqns:
        if equation.primitive.name in _KEEPING_ZEROS and is_zeros(equation.invars[0]):
            zeros.update(equation.outvars)
    return {n for n, x in enumerate(jaxpr.outvars) if is_zeros(x)}


def _reached(jaxpr: Jaxpr, inputs: Sequence[int]) -> list[int]:
    """The outputs that depend on some inputs."""
    reached = {jaxpr.invars[n] for n in inputs}
    reached.update(
        x for equation in split_by_dependence(jaxpr.eqns, reached)[1] for x in equation.outvars
    )
    return [n for n, x in enumerate(jaxpr.outvars) if isinstance(x, Var) and x in reached]


def _call(jaxpr: Jaxpr, arguments: dict[int, Any]) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr, (), *(arguments.get(n) for n in range(len(jaxpr.invars))))


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Jaxpr, budget: int | None
) -> Any:
    """The value and the tangent become separate regions. Only stored values pass between them."""
    varied = [
        n for n, x in enumerate(tangents) if not is_zero(x) and is_inexact(jax.typeof(x).dtype)
    ]
    floats = [n for n, x in enumerate(jaxpr.outvars) if is_inexact(_jaxprs.aval_of(x).dtype)]

    def with_tangents(differentiate: Callable[..., Any], *arrays: jax.Array) -> list[jax.Array]:
        def function(*changed: jax.Array) -> Any:
            results = _call(
                jaxpr, dict(enumerate(arrays)) | dict(zip(varied, changed, strict=True))
            )
            return [results[n] for n in floats], results

        point, directions = [arrays[n] for n in varied], list(arrays[len(primals) :])
        _, dots, results = differentiate(function, point, directions, has_aux=True)
        return [*dots, *results]

    given = [tangents[n] for n in varied]
    closed = None
    # This fails if a rule computes its value and its tangent together, and has no transpose.
    with contextlib.suppress(ValueError):
        if not any(map(_has_fixed_tangent, _jaxprs.inlined(jaxpr, _jaxprs.is_plain_call).eqns)):
            closed = jax.make_jaxpr(partial(with_tangents, _jvp_in_two_parts))(*primals, *given)
    closed = closed or jax.make_jaxpr(partial(with_tangents, jax.jvp))(*primals, *given)
    both, zeros = _run_enclosed(closed, budget, primals, given)
    results, dots = (
        both[len(floats) :],
        {n: both[at] for at, n in enumerate(floats) if at not in zeros},
    )
    return results, [dots[n] if n in dots else zero_tangent(x) for n, x in enumerate(results)]


def _has_fixed_tangent(call: JaxprEqn) -> bool:
    """Whether a custom rule gives a tangent that ignores the others. `linearize` would drop it."""
    if call.primitive.name != "custom_jvp_call":
        return False
    inputs, body = _jaxprs.variables(call.invars), _jaxprs.opened(_jaxprs.called(call))
    alone = body.replace(constvars=[], invars=inputs, outvars=call.outvars, eqns=[call])
    constants = call.invars[: call.params["num_consts"]]
    varied = [
        n
        for n, x in enumerate(inputs)
        if is_inexact(_jaxprs.aval_of(x).dtype) and x not in constants
    ]

    def tangents(*arrays: jax.Array) -> list[jax.Array]:
        def function(*changed: jax.Array) -> list[jax.Array]:
            results = _call(
                alone, dict(enumerate(arrays)) | dict(zip(varied, changed, strict=True))
            )
            return [x for x in results if is_inexact(x.dtype)]

        return jax.jvp(function, [arrays[n] for n in varied], list(arrays[len(inputs) :]))[1]

    avals = [x.aval for x in inputs]
    traced = jax.make_jaxpr(tangents)(*avals, *(avals[n] for n in varied)).jaxpr
    traced = _jaxprs.inlined(traced, _jaxprs.is_plain_call)
    usual = {*_reached(traced, range(len(inputs), len(traced.invars))), *_zeros(traced)}
    return len(usual) < len(traced.outvars)


def _jvp_in_two_parts(function: Any, point: Any, directions: Any, *, has_aux: bool) -> Any:
    """`jax.jvp`, with no equation that gives both a value and a tangent."""
    values, linear, rest = jax.linearize(function, *point, has_aux=True)
    return values, linear(*directions), rest


def _transpose(
    cotangents: Sequence[Any], *arguments: Any, jaxpr: Jaxpr, budget: int | None
) -> list[Any]:
    linear = [n for n, x in enumerate(arguments) if ad.is_undefined_primal(x)]
    known = [n for n in range(len(arguments)) if n not in linear]
    given = [n for n in _reached(jaxpr, linear) if not is_zero(cotangents[n])]
    needed = _jaxprs.without_dead_code(jaxpr.replace(outvars=[jaxpr.outvars[n] for n in given]))
    used = set(_jaxprs.free_variables(needed.eqns, needed.outvars))
    linear = [n for n in linear if jaxpr.invars[n] in used]
    if not given:
        return [None] * len(arguments)

    def transposed(*arrays: jax.Array) -> list[jax.Array]:
        def function(*unknown: jax.Array) -> list[jax.Array]:
            return _call(needed, dict(zip([*linear, *known], [*unknown, *arrays], strict=False)))

        avals = (arguments[n].aval for n in linear)
        return list(jax.linear_transpose(function, *avals)(list(arrays[len(known) :])))

    arrays = [*(arguments[n] for n in known), *(cotangents[n] for n in given)]
    results, zeros = _run_enclosed(jax.make_jaxpr(transposed)(*arrays), budget, arrays)
    found = {n: results[at] for at, n in enumerate(linear) if at not in zeros}
    return [found.get(n) for n in range(len(arguments))]


def _batch(
    axis_data: Any,
    arrays: Sequence[Any],
    dims: Sequence[int | None],
    *,
    jaxpr: Jaxpr,
    budget: int | None,
) -> Any:
    reached = _reached(jaxpr, [n for n, dim in enumerate(dims) if dim is not None])
    out_dims = [0 if n in reached else None for n in range(len(jaxpr.outvars))]
    if all(dim is None for dim in dims):
        return region_p.bind(*arrays, jaxpr=jaxpr, budget=budget), out_dims

    def function(*own: jax.Array) -> list[jax.Array]:
        return _call(jaxpr, dict(enumerate(own)))

    mapped = jax.vmap(function, tuple(dims), out_dims, spmd_axis_name=axis_data.spmd_name)
    return _run_enclosed(jax.make_jaxpr(mapped)(*arrays), budget, arrays)[0], out_dims


def _without_dead_code(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    equation: JaxprEqn = rest[-1]  # newer versions of JAX pass something before it
    if not any(used):
        return [False] * len(equation.invars), None
    jaxpr, needed = partial_eval.dce_jaxpr(equation.params["jaxpr"], used)
    inputs = [x for x, is_needed in zip(equation.invars, needed, strict=True) if is_needed]
    outputs = [x for x, is_used in zip(equation.outvars, used, strict=True) if is_used]
    return needed, equation.replace(
        invars=inputs, outvars=outputs, params=equation.params | {"jaxpr": jaxpr}
    )


ad.primitive_jvps[region_p] = _jvp
ad.primitive_transposes[region_p] = _transpose
batching.fancy_primitive_batchers[region_p] = _batch
partial_eval.dce_rules[region_p] = _without_dead_code
taylor.register(region_p)
