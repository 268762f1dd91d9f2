"""Structural work on jaxprs. Nothing here traces."""

import dataclasses
import operator
import os
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    Var,
    new_jaxpr_eqn,
    no_effects,
)
from jax.interpreters import mlir

Atom = Var | Literal
_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (jax.__file__, __file__))
CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call", "jaxscatter_sealed")


@dataclasses.dataclass(frozen=True, eq=False)
class _Constant:
    value: Any


# Stands for a constant of a call that was inlined, as the jaxpr around it may not have any.
constant_p = Primitive("jaxscatter_constant")
constant_p.def_impl(lambda *, constant: constant.value)
constant_p.def_abstract_eval(lambda *, constant: jax.typeof(constant.value))
mlir.register_lowering(constant_p, mlir.lower_fun(constant_p.impl, multiple_results=False))


# Gives a value a second name. The next call of `expanded` removes it.
alias_p = Primitive("jaxscatter_alias")


def aval_of(atom: Atom) -> Any:
    return atom.aval


def variables(atoms: Iterable[Atom]) -> list[Var]:
    """Each of them once, without the literals."""
    return list({atom: None for atom in atoms if isinstance(atom, Var)})


def is_plain_call(equation: JaxprEqn) -> bool:
    """Whether the equation only runs its jaxpr, so that inlining it changes no derivative."""
    if equation.effects or equation.primitive.name not in ("jit", "closed_call", "eval_jaxpr"):
        return False
    params = equation.params
    shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    layouts = (*params.get("in_layouts", ()), *params.get("out_layouts", ()))
    return not (any(isinstance(x, jax.sharding.Sharding) for x in shardings) or any(layouts))


def is_any_call(equation: JaxprEqn) -> bool:
    """Whether inlining the equation changes no value."""
    is_custom = equation.primitive.name in CUSTOM_CALLS and not equation.effects
    return is_custom or is_plain_call(equation)


def called(equation: JaxprEqn) -> Any:
    """The jaxpr of a call, with its constants if it has any."""
    return equation.params["jaxpr" if "jaxpr" in equation.params else "call_jaxpr"]


def opened(jaxpr: Any) -> Jaxpr:
    """Without its constants' values."""
    return jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr


def expanded(
    jaxpr: Jaxpr, expansion: Callable[[JaxprEqn], Any | None]
) -> tuple[Jaxpr, dict[Var, Atom]]:
    """Puts the jaxpr that `expansion` gives in place of each equation that has one, recursively.

    Returns:
      The new jaxpr, and what stands in it for each result of an equation that was replaced.
    """
    equations: list[JaxprEqn] = []

    def copy(steps: Sequence[JaxprEqn], names: dict[Var, Atom], site: JaxprEqn | None) -> None:
        for step in steps:
            inputs = _renamed(step.invars, names)
            if step.primitive is alias_p:
                names[step.outvars[0]] = inputs[0]
                continue
            if (inner := expansion(step)) is None:
                outputs = [Var(x.aval) for x in step.outvars] if site else step.outvars
                equations.append(_rewired(step, inputs, outputs))
                names.update(zip(step.outvars, outputs, strict=True))
                continue
            body = opened(inner)
            own: dict[Var, Atom] = dict(zip(body.invars, inputs, strict=True))
            for var, value in zip(body.constvars, getattr(inner, "consts", ()), strict=True):
                own[var] = result = Var(var.aval)
                equations.append(like(step, constant_p, [], [result], constant=_Constant(value)))
            # A library function's jaxpr is cached, with the line of its first caller.
            steps_here = body.eqns
            if _is_library_code(body):
                steps_here = [x.replace(source_info=step.source_info) for x in body.eqns]
            copy(steps_here, own, step)
            names.update(zip(step.outvars, _renamed(body.outvars, own), strict=True))

    names: dict[Var, Atom] = {}
    copy(jaxpr.eqns, names, None)
    return jaxpr.replace(eqns=equations, outvars=_renamed(jaxpr.outvars, names)), names


def _is_library_code(jaxpr: Jaxpr) -> bool:
    return (jaxpr.debug_info.func_filename or "").startswith(_LIBRARIES)


def spliced(around: Jaxpr, call: JaxprEqn, body: Any) -> list[JaxprEqn]:
    """Equations that compute the results of `call` from its operands, by `body`."""
    alone = around.replace(eqns=[call], outvars=call.outvars)
    alone, _ = expanded(alone, lambda equation: body if equation is call else None)
    results = zip(alone.outvars, call.outvars, strict=True)
    return [*alone.eqns, *(like(call, alias_p, [x], [own]) for x, own in results)]


def inlined(jaxpr: Jaxpr, opens: Callable[[JaxprEqn], bool]) -> Jaxpr:
    return expanded(jaxpr, lambda equation: called(equation) if opens(equation) else None)[0]


def _renamed(atoms: Iterable[Atom], names: dict[Var, Atom]) -> list[Atom]:
    return [names.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


def _rewired(equation: JaxprEqn, inputs: list[Atom], outputs: list[Var]) -> JaxprEqn:
    """Most equations stay as they are, and copying them all would slow each pass."""
    is_same = outputs is equation.outvars and all(map(operator.is_, inputs, equation.invars))
    return equation if is_same else equation.replace(invars=inputs, outvars=outputs)


def like(
    site: JaxprEqn,
    primitive: Primitive,
    inputs: Sequence[Atom],
    outputs: Sequence[Var],
    **params: Any,
) -> JaxprEqn:
    """A new equation with the source line and the mesh of `site`."""
    where = site.source_info, site.ctx
    return new_jaxpr_eqn(list(inputs), list(outputs), primitive, params, no_effects, *where)


def needed_for(
    equations: Sequence[JaxprEqn], outputs: Iterable[Atom], known: Container[Var] = ()
) -> list[JaxprEqn]:
    """The equations that have effects or lead to `outputs` from `known` values, in order."""
    wanted, kept = set(variables(outputs)), []
    for equation in reversed(equations):
        if equation.effects or any(x in wanted and x not in known for x in equation.outvars):
            wanted.update(variables(equation.invars))
            kept.append(equation)
    return kept[::-1]


def free_variables(equations: Sequence[JaxprEqn], outputs: Iterable[Atom] = ()) -> list[Var]:
    defined = {x for equation in equations for x in equation.outvars}
    read = (x for equation in equations for x in equation.invars)
    return [x for x in variables([*read, *outputs]) if x not in defined]


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr.replace(eqns=needed_for(jaxpr.eqns, jaxpr.outvars))


def merged(jaxpr: Jaxpr, may_merge: Callable[[JaxprEqn], bool]) -> tuple[Jaxpr, dict[Var, Atom]]:
    """Keeps the first of equal equations. Also returns what stands for the others' results."""
    seen: dict[Hashable, JaxprEqn] = {}
    names: dict[Var, Atom] = {}
    equations = []
    for equation in jaxpr.eqns:
        equation = first = _rewired(equation, _renamed(equation.invars, names), equation.outvars)
        if may_merge(equation):
            first = seen.setdefault(signature(equation, lambda var: var), equation)
        if first is equation:
            equations.append(equation)
        names.update(zip(equation.outvars, first.outvars, strict=True))
    return jaxpr.replace(eqns=equations, outvars=_renamed(jaxpr.outvars, names)), names


def structure(jaxpr: Jaxpr) -> Hashable:
    """A key that is equal for jaxprs that differ only in the names of their variables."""
    defined = [*jaxpr.invars, *(x for equation in jaxpr.eqns for x in equation.outvars)]
    number = {var: place for place, var in enumerate(defined)}.__getitem__
    return (
        tuple(x.aval for x in jaxpr.invars),
        tuple(signature(equation, number) for equation in jaxpr.eqns),
        tuple(_atom_key(x, number) for x in jaxpr.outvars),
    )


def signature(equation: JaxprEqn, name: Callable[[Var], Hashable]) -> Hashable:
    """A key for what it computes, in which `name` stands for each variable."""
    inputs = tuple(_atom_key(x, name) for x in equation.invars)
    return equation.primitive, inputs, tuple(sorted(equation.params.items()))


def _atom_key(atom: Atom, name: Callable[[Var], Hashable]) -> Hashable:
    """A literal goes by its bits, since -0.0 equals 0.0 and NaN equals nothing."""
    return name(atom) if isinstance(atom, Var) else (atom.aval, value_of(atom).tobytes())


def value_of(literal: Literal) -> np.ndarray:
    return np.asarray(literal.val, aval_of(literal).dtype)
