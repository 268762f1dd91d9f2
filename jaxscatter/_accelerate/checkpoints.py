"""Rows that enter or leave a `jax.checkpoint`, where they would have to be stored."""

from collections.abc import Callable

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxscatter import _jaxprs
from jaxscatter._accelerate import axes
from jaxscatter._accelerate.residuals import RowFinder
from jaxscatter._jaxprs import variables
from jaxscatter._program.body import bytes_of

NAME = "remat2"
_NEGLIGIBLE = 8  # times less than the rows


def without_crossing_rows(
    jaxpr: Jaxpr, opens: Callable[[JaxprEqn], bool], find_rows: RowFinder
) -> Jaxpr:
    """Inlines each checkpoint that holds little but a part of a chain, which is run again anyway.

    The others stay, for what they save, and make for themselves the rows that would enter them.
    """
    bodies = {
        x: _jaxprs.inlined(_jaxprs.opened(x.params["jaxpr"]), opens)
        for x in jaxpr.eqns
        if _is_checkpoint(x)
    }
    if not bodies:
        return jaxpr
    parts = {x: _jaxprs.spliced(jaxpr, x, body) for x, body in bodies.items()}
    opened, names = _jaxprs.expanded(_with(jaxpr, parts), lambda _: None)
    virtual = find_rows(opened, opened.outvars)
    rows = {x for x, own in names.items() if isinstance(own, Var) and own in virtual}

    def size(values: list[Var]) -> int:
        return sum(own for x in values if isinstance(own := bytes_of(x.aval), int))

    def is_little_else(equation: JaxprEqn) -> bool:
        crossing = [x for x in variables((*equation.invars, *equation.outvars)) if x in rows]
        steps = (x for x in parts[equation] if x.primitive.name not in axes.VIEWS)
        others = [
            x for step in steps for x in step.outvars if x not in rows and hasattr(x.aval, "shape")
        ]
        return size(crossing) > _NEGLIGIBLE * size(others)

    if inlined := {x: parts[x] for x in bodies if is_little_else(x)}:
        return without_crossing_rows(
            _jaxprs.inlined(_with(jaxpr, inlined), opens), opens, find_rows
        )

    plain = [x for x in jaxpr.eqns if x not in bodies and not x.effects]
    stored = {x for equation in plain for x in equation.outvars} - rows
    changed = {}
    for equation in bodies:
        if steps := _jaxprs.needed_for(plain, equation.invars, stored):
            inputs = _jaxprs.free_variables(steps, equation.invars)
            body = bodies[equation].replace(
                invars=inputs, eqns=[*steps, *parts[equation]], outvars=equation.outvars
            )
            barriers = bool(
                np.any(equation.params["prevent_cse"])
            )  # it can have one for each input
            params = equation.params | {
                "jaxpr": _jaxprs.inlined(body, opens),
                "prevent_cse": barriers,
            }
            changed[equation] = [equation.replace(invars=[*inputs], params=params)]
    return _jaxprs.without_dead_code(_with(jaxpr, changed))


def _is_checkpoint(equation: JaxprEqn) -> bool:
    return equation.primitive.name == NAME and not equation.effects


def _with(jaxpr: Jaxpr, replacements: dict[JaxprEqn, list[JaxprEqn]]) -> Jaxpr:
    return jaxpr.replace(eqns=[x for old in jaxpr.eqns for x in replacements.get(old, [old])])
