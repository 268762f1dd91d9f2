"""The jax2onnx plugins for the two primitives of export. Importing this module registers them."""

import contextlib
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, DropVar, JaxprEqn, Literal
from jax2onnx.converter.lowering_dispatch import lower_jaxpr_with_plugins
from jax2onnx.plugins._loop_extent_meta import AXIS0_OVERRIDE_META_KEY as _HINT
from jax2onnx.plugins.plugin_system import (
    PLUGIN_REGISTRY,
    PrimitiveLeafPlugin,
    register_native_primitive,
)

from jaxscatter.frontends.onnx import _graph as graph
from jaxscatter.frontends.onnx._importing import REDUCTION_OPSETS
from jaxscatter.frontends.onnx._legalising import replaced_p
from jaxscatter.frontends.onnx._nodes import node_p

_OLDEST_OPSET, _ALLOW_ZERO_OPSET = 13, 14
# jax2onnx remembers constants by `id()`. If a jaxpr died first, its ids could pass to variables.
_KEPT_ALIVE: weakref.WeakKeyDictionary[Any, list[ClosedJaxpr]] = weakref.WeakKeyDictionary()


class ReplacedPlugin(PrimitiveLeafPlugin):
    def lower(self, ctx: Any, eqn: JaxprEqn) -> None:
        inputs = [ctx.require_value_for_var(var) for var in eqn.invars]
        sizes: list[Any] = [size for result in eqn.params["results"] for size in result.shape]
        for size in sizes:
            # jax2onnx cannot broadcast to a length that no array has yet.
            if not isinstance(size, int) and not ctx.get_symbolic_dim_origin(size):
                _convert(ctx, jax.make_jaxpr(partial(jax.lax.iota, np.int32, size))(), [])
        traced = eqn.params["expansion"](graph.constant(inputs[-1]) if inputs else None)
        for var, value in zip(eqn.outvars, _convert(ctx, traced, inputs), strict=True):
            ctx.bind_value_for_var(var, value)
        for reshape in graph.new_reshapes(ctx.builder.graph):
            graph.pin(reshape, ctx.builder)
            if ctx.opset >= _ALLOW_ZERO_OPSET:
                graph.allow_zero(reshape)


def _convert(ctx: Any, traced: ClosedJaxpr, inputs: list[Any]) -> list[Any]:
    """Has jax2onnx add the equations to the graph, and gives the values of the results."""
    _KEPT_ALIVE.setdefault(ctx, []).append(traced)
    ctx.bind_captured_arrays(traced.jaxpr.constvars, traced.consts)
    for var, value in zip(traced.jaxpr.invars, inputs, strict=True):
        ctx.bind_value_for_var(var, value)
    for step in traced.jaxpr.eqns:
        jaxpr = traced.jaxpr.replace(eqns=[step], outvars=step.outvars)
        with jax.enable_x64(True), _without_hints(ctx, step):
            lower_jaxpr_with_plugins(
                ctx=ctx, jaxpr=jaxpr, registry=PLUGIN_REGISTRY, source="jaxscatter"
            )
    return [ctx.require_value_for_var(var) for var in traced.jaxpr.outvars]


@contextlib.contextmanager
def _without_hints(ctx: Any, eqn: JaxprEqn) -> Iterator[None]:
    """An equation that is lowered meanwhile neither sees nor leaves a hint of its first length.

    jax2onnx notes that length on the result of a slice, a broadcast or a concatenation, and then
    puts it in place of a symbolic one: (4, 2) broadcast to (B, 4, 2) would become (4, 4, 2).
    """

    def values(atoms: Any) -> set[Any]:
        variables = (atom for atom in atoms if not isinstance(atom, Literal | DropVar))
        return set(map(ctx.require_value_for_var, variables))

    hints = {value: value.meta.pop(_HINT) for value in values(eqn.invars) if _HINT in value.meta}
    yield
    for value in values(eqn.outvars):
        value.meta.pop(_HINT, None)
    for value, hint in hints.items():  # the caller's loops may rely on them
        value.meta[_HINT] = hint


class NodePlugin(PrimitiveLeafPlugin):
    def lower(self, ctx: Any, eqn: JaxprEqn) -> None:
        op_type, attributes = eqn.params["op_type"], dict(eqn.params["attributes"])
        reduction = attributes.pop("reduction", "none")
        if ctx.opset < max(_OLDEST_OPSET, REDUCTION_OPSETS[reduction]):
            raise NotImplementedError(
                f"jaxscatter: this call cannot be exported at opset {ctx.opset}. Pass opset=18 or "
                "later to to_onnx."
            )
        if reduction != "none":
            attributes["reduction"] = reduction
        inputs = [graph.without_detour(ctx.require_value_for_var(var)) for var in eqn.invars]
        outputs = [
            ctx.allocate_value_for_var(var, name_hint=ctx.fresh_name(op_type))
            for var in eqn.outvars
        ]
        ctx.builder.op_multi_out(op_type, inputs, attributes, outputs=outputs)
        for var, output in zip(eqn.outvars, outputs, strict=True):
            ctx.bind_value_for_var(var, output)


register_native_primitive(jaxpr_primitive=node_p.name)(NodePlugin)
register_native_primitive(jaxpr_primitive=replaced_p.name)(ReplacedPlugin)
