"""Picks the routes to show. One call can make several passes over the same indices."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxscatter._dtypes import kind
from jaxscatter._explain.routes import Route
from jaxscatter._explain.tracing import Pass
from jaxscatter._ops import gathers, messages, scatters, segments, values
from jaxscatter._positions import resolve
from jaxscatter._primitives.definitions import gather_p, scatter_p
from jaxscatter._primitives.edges import edge_p
from jaxscatter._program import Program

_TITLED = ("axis", "batch_dims", "include_self", "mode")
_SEVERAL_PASSES = "a reduction in several passes"


def is_public(function: Callable[..., Any]) -> bool:
    """A wrapper such as `jax.jit` copies the module and the name, and is not the function."""
    module = inspect.getmodule(function)
    return (
        module in (gathers, messages, scatters, segments)
        and getattr(module, function.__name__, None) is function
    )


def of_public_call(
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    passes: list[Pass],
    results: list[jax.Array],
) -> list[Route]:
    """One route, which holds the caller's data and result in place of any pass's."""
    call = inspect.signature(function).bind(*args, **kwargs)
    given = {key: value for key, value in (call.arguments | kwargs).items() if key in _TITLED}
    call.apply_defaults()
    name, main = function.__name__, max(reversed(passes), key=_importance)
    route, (result,) = _route(main), results
    arrays: dict[str, Any] = dict(route.arrays)
    title, reduction = name, route.reduction
    if "reduction" in call.arguments:
        reduction = call.arguments["reduction"]
        title += f", reduction={_literal(reduction)}"
    elif function is scatters.scatter_add:
        reduction = "add"
    elif name.startswith("segment_"):
        reduction, arrays = name.removeprefix("segment_"), {}
        if "data" in call.arguments:
            data = values.as_data(name, call.arguments["data"])
            shape = main.layout.values
            fits = data.size == math.prod(shape)
            arrays["values"] = data.reshape(shape) if fits else jnp.broadcast_to(data, shape)
    title += "".join(f", {key}={_literal(value)}" for key, value in given.items())
    by_segment = "segment_ids" in call.arguments
    route = dataclasses.replace(route, title=title, reduction=reduction, by_segment=by_segment)
    result = jax.random.key_data(result) if kind(result.dtype) == "key" else result
    arrays["result"] = result.reshape(
        main.layout.values if route.result_per_entry else main.layout.table
    )
    return [_with_arrays(route, arrays)]


def of_any_call(passes: list[Pass], _: list[jax.Array]) -> list[Route]:
    """A route for each array of indices that is read through, or written through."""
    groups: dict[tuple[int, bool], list[Pass]] = {}
    for each in passes:
        # An edge program with no reduction only spreads what another pass has reduced.
        if each.primitive is not edge_p or each.reduction is not None:
            groups.setdefault((id(each.indices[0]), each.primitive is gather_p), []).append(each)
    routes = []
    for group in groups.values():
        route = _route(max(reversed(group), key=_importance))
        if not route.source and any(x.primitive not in (gather_p, scatter_p) for x in group):
            route = dataclasses.replace(route, title=_SEVERAL_PASSES, reduction="", arrays={})
        routes.append(_with_arrays(route, route.arrays))
    return routes


def _literal(value: Any) -> str:
    return f'"{value}"' if isinstance(value, str) else str(value)


def _importance(each: Pass) -> tuple[Any, ...]:
    """Ranks the pass that moves the data above those that count, reorder or reset."""
    return (
        bool(each.source),
        each.primitive is not gather_p,
        each.layout.is_empty,  # a count's layout has one lane where the data has none
        math.prod(each.layout.values),
        not each.params.get("include_self", True),
    )


def _with_arrays(route: Route, arrays: dict[str, Any]) -> Route:
    """Only a drawing needs the values. Without them, the call itself never runs."""
    return dataclasses.replace(route, arrays=arrays if route.is_small else {})


def _route(each: Pass) -> Route:
    layout, title = each.layout, "a gather"
    reduction = each.reduction.name if each.reduction else None
    arrays: dict[str, Any] = {"result": each.result}
    if each.primitive is gather_p:
        arrays["table"] = each.arguments[0]
    elif each.primitive is scatter_p:
        title, arrays["values"] = f"a scatter with {reduction}", each.arguments[1]
        if each.params["include_self"]:
            arrays["table"] = each.arguments[0]
    elif each.source:
        title, arrays = f"a gather and a scatter with {reduction}", arrays | _messages(each)
    shape = jnp.broadcast_shapes(*(x.shape[:-1] for x in each.indices))
    tables = zip(each.indices, (layout.table, each.source), strict=False)
    coordinates: list[Any] = [
        resolve(x, layout.middle(table), each.indexing)[0] for x, table in tables
    ]
    indices: list[Any] = each.indices
    layout, check = dataclasses.replace(layout, indices=shape), each.indexing.check
    refuses = check is not None and not check.pads
    return Route(title, reduction, layout, each.source, indices, coordinates, arrays, refuses)


def _messages(each: Pass) -> dict[str, jax.Array]:
    """The rows and weights of `gather_reduce`. Its derivatives can have other terms."""
    program: Program = each.params["program"]
    term = program.body.returning([len(program.indices)])
    steps = [equation.primitive for equation in term.jaxpr.eqns]
    # The rows come first, as the factor that is looked up.
    used = sorted(term.used_inputs, key=lambda number: program.reads[number].index is None)
    through = [program.reads[number].index for number in used]
    is_product = steps in ([], [lax.mul_p], [lax.and_p]) and program.writes[0].index not in through
    if not is_product or through[0] is None or program.is_empty:
        return {}
    rows, *weights = (each.arguments[number] for number in used)
    if not weights:
        return {"source": rows}
    if through[1] is not None:  # every edge has the same weights
        weights[0] = lax.index_in_dim(weights[0], 0, each.layout.outer)
    return {"source": rows, "weights": jnp.broadcast_to(weights[0], each.layout.values)}
