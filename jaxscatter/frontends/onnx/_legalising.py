"""Rewrites a jaxpr so that jax2onnx can convert it and onnxruntime can run it.

An equation that they cannot take becomes one of `replaced_p`, of the same type. What stands in its
place is traced only when the graph is built. By then jax2onnx has put back the parts of `jax.numpy`
that it swaps while it traces, and the graph shows which indices are constant.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Primitive,
    Var,
    jaxpr_as_fun,
    jaxprs_in_params,
    no_effects,
)

from jaxscatter._accelerate.regions import region_p
from jaxscatter._jaxprs import constant_p
from jaxscatter._primitives.sealed import sealed_p
from jaxscatter.frontends.onnx._replacements import replacement_for
from jaxscatter.frontends.onnx._rules import RULES, rule_for

# From the last argument's elements, if they are constant, to a legal jaxpr with new variables.
Expansion = Callable[[np.ndarray | None], ClosedJaxpr]

replaced_p = Primitive("jaxscatter_onnx_replaced")
replaced_p.multiple_results = True
replaced_p.def_abstract_eval(lambda *_, results, expansion: results)


def legalised(jaxpr: Jaxpr, opset: int) -> Jaxpr:
    """The same function, without the equations that nothing reads."""
    kept, read = [], {var for var in jaxpr.outvars if isinstance(var, Var)}
    for eqn in reversed(jaxpr.eqns):
        if _has_effect(eqn) or read.intersection(eqn.outvars):
            kept.append(_legal_equation(eqn, opset))
            read.update(var for var in kept[-1].invars if isinstance(var, Var))
    return jaxpr.replace(eqns=kept[::-1])


def _has_effect(eqn: JaxprEqn) -> bool:
    """`checkify.debug_check` declares one, but does nothing outside `checkify`."""
    return bool(eqn.effects) and not (eqn.primitive.name == "check" and eqn.params["debug"])


def _legal_equation(eqn: JaxprEqn, opset: int) -> JaxprEqn:
    if eqn.primitive in RULES:
        return _replaced(eqn, partial(_by_rule, eqn, opset))
    if replacement := replacement_for(eqn, opset):
        return _replaced(eqn, lambda _: _trace(replacement, eqn))
    if None in (platforms := eqn.params.get("branches_platforms") or ()):
        default = eqn.params["branches"][platforms.index(None)]  # of `lax.platform_dependent`
        return _inlined(eqn.replace(invars=eqn.invars[1:]), default, opset)
    if eqn.primitive in (region_p, sealed_p):
        return _inlined(eqn, ClosedJaxpr(eqn.params["jaxpr"], ()), opset)
    if eqn.primitive is constant_p:
        return _replaced(eqn, lambda _: _trace(partial(constant_p.impl, **eqn.params), eqn))
    if (body := _function_body(eqn)) and _calls_jaxscatter(body.jaxpr):
        return _inlined(eqn, body, opset)
    return eqn.replace(params={name: _legal_param(x, opset) for name, x in eqn.params.items()})


def _legal_param(param: Any, opset: int) -> Any:
    if isinstance(param, ClosedJaxpr):
        return ClosedJaxpr(legalised(param.jaxpr, opset), param.consts)
    if isinstance(param, Jaxpr):
        return legalised(param, opset)
    return tuple(_legal_param(x, opset) for x in param) if type(param) is tuple else param


def _replaced(eqn: JaxprEqn, expansion: Expansion) -> JaxprEqn:
    params = {"results": tuple(var.aval for var in eqn.outvars), "expansion": expansion}
    return eqn.replace(primitive=replaced_p, params=params, effects=no_effects)


def _by_rule(eqn: JaxprEqn, opset: int, constant_indices: np.ndarray | None) -> ClosedJaxpr:
    with jax.enable_x64(True):
        return _legal_param(_trace(rule_for(eqn, constant_indices), eqn), opset)


def _inlined(eqn: JaxprEqn, body: ClosedJaxpr, opset: int) -> JaxprEqn:
    # The result types of jax2onnx's own primitives depend on x64.
    as_now = jax.enable_x64(jax.config.jax_enable_x64)  # type: ignore[attr-defined]
    function = as_now(jaxpr_as_fun(_legal_param(body, opset)))
    return _replaced(eqn, lambda _: _trace(function, eqn))


def _trace(function: Callable[..., Any], eqn: JaxprEqn) -> ClosedJaxpr:
    # As in the StableHLO lowering, 64-bit accumulators exist whether x64 is on or not.
    with jax.enable_x64(True):
        # A new function each time, since jax2onnx can convert a variable only once.
        return jax.make_jaxpr(lambda *x: function(*x))(*(var.aval for var in eqn.invars))


def _function_body(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """jax2onnx would trace the body of an `@onnx_function` later, out of this pass's reach."""
    if not eqn.primitive.name.startswith("onnx_fn::"):
        return None
    return _trace(partial(eqn.primitive.impl, **eqn.params), eqn)


def _calls_jaxscatter(jaxpr: Jaxpr) -> bool:
    return any(
        eqn.primitive in (*RULES, region_p)
        or any(map(_calls_jaxscatter, jaxprs_in_params(eqn.params)))
        or ((body := _function_body(eqn)) is not None and _calls_jaxscatter(body.jaxpr))
        for eqn in jaxpr.eqns
    )
