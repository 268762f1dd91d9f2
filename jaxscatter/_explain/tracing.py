"""Traces a call, and finds the passes that the primitives make over its indices."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params

from jaxscatter._layout import Layout, Side
from jaxscatter._lowering import target
from jaxscatter._primitives.definitions import fused_p, gather_p, scatter_p
from jaxscatter._primitives.shapes import fused_layout, split
from jaxscatter._primitives.shortcuts import shortcut_p

_SIDES: dict[Primitive, tuple[Side, ...]] = {
    gather_p: ("table",),
    scatter_p: ("table", "values"),
    shortcut_p: ("table", "values"),
    fused_p: (),  # a parameter
}
# These run their one jaxpr once, on their own arguments.
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    """One use of a primitive, with its traced arguments and first result."""

    primitive: Primitive
    params: dict[str, Any]
    arguments: list[tuple[Side, jax.Array]]
    indices: list[jax.Array]
    result: jax.Array
    layout: Layout

    @classmethod
    def of(cls, equation: JaxprEqn, inputs: Sequence[jax.Array], result: jax.Array) -> "Pass":
        primitive, params = equation.primitive, equation.params
        arguments, indices = split(inputs, _SIDES[primitive] or params["sides"])
        if primitive is fused_p:
            layout = fused_layout(inputs, **params)
        else:
            values = result if primitive is gather_p else inputs[1]
            layout = Layout.of(params["indexing"], inputs[0].shape, values.shape, indices[0].shape)
        return cls(primitive, params, arguments, indices, result, layout)


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A call as a jaxpr. `inputs` are the values of its constants, and then of its arguments."""

    jaxpr: Jaxpr
    inputs: tuple[Sequence[Any], Sequence[Any]]

    @classmethod
    def trace(cls, function: Callable[..., Any], *arrays: Any) -> "Program":
        closed = jax.make_jaxpr(function)(*arrays)
        return cls(closed.jaxpr, (closed.consts, arrays))

    @classmethod
    def with_traced_indices(cls, function: Callable[..., Any], args: Any, kwargs: Any) -> "Program":
        """Traces the arguments that could be indices, which strict mode then cannot refuse."""
        leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=_holds_integers)
        places = [place for place, leaf in enumerate(leaves) if _holds_integers(leaf)]

        def call(*arrays: jax.Array) -> Any:
            traced = dict(enumerate(leaves)) | dict(zip(places, arrays, strict=True))
            args, kwargs = jax.tree.unflatten(tree, traced.values())
            return function(*args, **kwargs)

        return cls.trace(call, *(_saturated(np.asarray(leaves[place])) for place in places))

    def choices(self) -> list[target.Choice]:
        """Lowers the call without compiling it."""
        with target.recorded() as choices:
            jax.jit(lambda inputs: _evaluate(self.jaxpr, *inputs)).lower(self.inputs)
        return choices

    def inspect(self, select: Callable[[list[Pass], list[jax.Array]], Any]) -> Any:
        """Computes what `select` picks from the passes and the results, and nothing else."""

        def run(inputs: Any) -> Any:
            return select(list(_passes(self.jaxpr, *inputs)), _evaluate(self.jaxpr, *inputs))

        with target.without_raising():  # a bad index is one of the things to show
            return jax.device_get(jax.jit(run)(self.inputs))

    def hidden_by(self) -> list[str]:
        """The loops, branches and the like that hold passes which `inspect` cannot reach."""
        return sorted(set(_obstacles(self.jaxpr)))


def _holds_integers(x: Any) -> bool:
    if isinstance(x, list):
        return bool(x) and all(type(item) is int or _holds_integers(item) for item in x)
    return isinstance(x, jax.Array | np.ndarray) and jax.dtypes.issubdtype(x.dtype, np.integer)


def _saturated(indices: np.ndarray) -> np.ndarray:
    """`jit` would wrap a wide index around to a small one."""
    dtype = jax.dtypes.canonicalize_dtype(indices.dtype)
    return indices.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def _evaluate(jaxpr: Jaxpr, constants: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr, constants, *arguments)


def _has_passes(equation: JaxprEqn) -> bool:
    inner = (each for jaxpr in jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return equation.primitive in _SIDES or any(map(_has_passes, inner))


def _obstacles(jaxpr: Jaxpr) -> Iterator[str]:
    for equation in filter(_has_passes, jaxpr.eqns):
        if equation.primitive.name in _CALLS:
            yield from _obstacles(*jaxprs_in_params(equation.params))
        elif equation.primitive not in _SIDES:
            yield equation.primitive.name


def _passes(jaxpr: Jaxpr, constants: Sequence[Any], arguments: Sequence[Any]) -> Iterator[Pass]:
    equations = list(filter(_has_passes, jaxpr.eqns))
    exposed = [atom for each in equations for atom in (*each.invars, *each.outvars[:1])]
    unnamed = jaxpr.debug_info._replace(result_paths=None)
    found = iter(
        _evaluate(jaxpr.replace(outvars=exposed, debug_info=unnamed), constants, arguments)
    )
    for equation in equations:
        inputs, results = (
            [jax.numpy.asarray(next(found)) for _ in atoms]
            for atoms in (equation.invars, equation.outvars[:1])
        )
        if equation.primitive in _SIDES:
            yield Pass.of(equation, inputs, *results)
        elif equation.primitive.name in _CALLS:
            inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            (body,) = jaxprs_in_params(equation.params)
            yield from _passes(body, getattr(inner, "consts", ()), inputs)
