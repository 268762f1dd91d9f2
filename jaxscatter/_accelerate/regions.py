"""Regions: the stretches of a function whose chains are fused when it is lowered.

Until then a region holds the caller's own operations. So its derivatives are JAX's, with every
custom rule and every rule for bad indices, and fusion has only values to preserve.

Loops, branches and effects stay outside the regions, under JAX's own rules, and their bodies get
regions of their own. No rows pass from one region to the next: the later one computes them again.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Primitive,
    Var,
    jaxprs_in_params,
    no_effects,
)

from jaxscatter import _jaxprs
from jaxscatter._accelerate import checkpoints, importer, residuals
from jaxscatter._accelerate.stages import unstored_rows
from jaxscatter._jaxprs import Atom, variables

region_p = Primitive("jaxscatter_region")
region_p.multiple_results = True
region_p.def_impl(lambda *arrays, jaxpr, budget: jax.core.eval_jaxpr(jaxpr, (), *arrays))
region_p.def_abstract_eval(lambda *_, jaxpr, budget: [x.aval for x in jaxpr.outvars])

# The parameters that hold the bodies of each. A `jit` is here only if it cannot be inlined.
BODIES = {
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "shard_map": ("jaxpr",),
    "jit": ("jaxpr",),
    checkpoints.NAME: ("jaxpr",),
}


def enclosed(jaxpr: Jaxpr, budget: int | None, tangents: Collection[Var] = ()) -> Jaxpr:
    """The same jaxpr with regions.

    Args:
      tangents: inputs that some equations are linear in. Those equations get regions of their own,
        which JAX can then put off and transpose.
    """
    if not has_indexing(jaxpr.eqns):
        return jaxpr
    jaxpr = _jaxprs.without_dead_code(_jaxprs.inlined(jaxpr, _is_inlined))
    jaxpr = checkpoints.without_crossing_rows(jaxpr, _is_inlined, _rows)
    jaxpr = residuals.without_saved_rows(jaxpr, _is_inlined, _rows)
    known, linear = split_by_dependence(jaxpr.eqns, tangents)
    made = {x for equation in known for x in equation.outvars}
    results = [x for x in variables(jaxpr.outvars) if x in made]
    kept = [x for x in _jaxprs.free_variables(linear) if x in made]
    stretches, rows = [*filter(None, (*_stretches(known), *_stretches(linear)))], set()
    if len(stretches) > 1:
        rows = _rows(jaxpr.replace(eqns=known, outvars=[*results, *kept]), results)
    repeats = {x.outvars[0] for x in known if importer.is_repeat(x)}
    stored = made - rows - repeats

    wanted, equations = set(variables(jaxpr.outvars)), []
    for stretch in reversed(stretches):
        outputs = [x for equation in stretch for x in equation.outvars if x in wanted]
        stretch = _jaxprs.needed_for(stretch, outputs)
        inputs = _jaxprs.free_variables(stretch)
        if stretch and _stays_outside(stretch[0]):
            stretch = [with_enclosed_bodies(stretch[0], budget)]
        elif has_indexing(stretch) or not rows.isdisjoint(inputs):
            steps = [
                *_jaxprs.needed_for([x for x in known if not x.effects], inputs, stored),
                *stretch,
            ]
            stretch = [_region(jaxpr, list(dict.fromkeys(steps)), outputs, budget)]
        wanted.update(_jaxprs.free_variables(stretch))
        equations += stretch[::-1]
    return jaxpr.replace(eqns=equations[::-1])


def has_indexing(equations: Sequence[JaxprEqn]) -> bool:
    inner = (jaxpr for x in equations for jaxpr in jaxprs_in_params(x.params))
    return any(x.primitive.name in importer.INDEXING for x in equations) or any(
        has_indexing(x.eqns) for x in inner
    )


def split_by_dependence(
    equations: Sequence[JaxprEqn], inputs: Collection[Var]
) -> tuple[list[JaxprEqn], list[JaxprEqn]]:
    """The equations that do not depend on `inputs`, and those that do."""
    reached, free, dependent = set(inputs), [], []
    for equation in equations:
        if reached.isdisjoint(variables(equation.invars)):
            free.append(equation)
        else:
            reached.update(equation.outvars)
            dependent.append(equation)
    return free, dependent


def with_enclosed_bodies(equation: JaxprEqn, budget: int | None) -> JaxprEqn:
    def each(body: Any) -> Any:
        if isinstance(body, tuple):
            return tuple(map(each, body))
        if not has_indexing(body.eqns):
            return body
        is_closed = isinstance(body, ClosedJaxpr)
        return (
            body.replace(jaxpr=enclosed(body.jaxpr, budget))
            if is_closed
            else enclosed(body, budget)
        )

    bodies = {name: each(equation.params[name]) for name in BODIES.get(equation.primitive.name, ())}
    return equation.replace(params=equation.params | bodies) if bodies else equation


def is_opened_to_fuse(equation: JaxprEqn) -> bool:
    return _jaxprs.is_any_call(equation) or equation.primitive is region_p


def _is_inlined(equation: JaxprEqn) -> bool:
    if equation.primitive is region_p:
        return True
    return _jaxprs.is_plain_call(equation) and not getattr(equation.ctx, "compute_type", None)


def _stays_outside(equation: JaxprEqn) -> bool:
    avals = [x.aval for x in (*equation.invars, *equation.outvars)]
    return bool(
        equation.effects
        or equation.primitive.name in BODIES
        or "axis_name" in equation.params
        or getattr(equation.ctx, "compute_type", None)
        or not all(type(aval) is ShapedArray for aval in avals)
        or equation.primitive.is_high(*avals[: len(equation.invars)], **equation.params)
    )


def _stretches(equations: Sequence[JaxprEqn]) -> list[list[JaxprEqn]]:
    """Each equation that stays outside is a stretch of its own."""
    stretches: list[list[JaxprEqn]] = [[]]
    for equation in equations:
        if _stays_outside(equation):
            stretches += [[equation], []]
        else:
            stretches[-1].append(equation)
    return stretches


def _rows(jaxpr: Jaxpr, results: Sequence[Atom]) -> set[Var]:
    outside = {x for equation in jaxpr.eqns if _stays_outside(equation) for x in equation.outvars}
    return unstored_rows(jaxpr, results, is_opened_to_fuse) - outside


def _region(
    around: Jaxpr, equations: list[JaxprEqn], outputs: list[Var], budget: int | None
) -> JaxprEqn:
    inputs = _jaxprs.free_variables(equations)
    body = around.replace(
        constvars=(), invars=inputs, outvars=outputs, eqns=equations, effects=no_effects
    )
    return _jaxprs.like(equations[-1], region_p, inputs, outputs, jaxpr=body, budget=budget)
