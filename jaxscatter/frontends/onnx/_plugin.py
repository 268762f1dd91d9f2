"""The jax2onnx plugins. Importing this module registers them.

A rule from `_rules` is traced, and jax2onnx converts its equations like any others.
"""

import weakref
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax2onnx.converter.lowering_dispatch import lower_jaxpr_with_plugins
from jax2onnx.plugins._patching import AssignSpec
from jax2onnx.plugins.plugin_system import (
    PLUGIN_REGISTRY,
    PrimitiveLeafPlugin,
    register_native_primitive,
)

from jaxscatter.frontends.onnx import _graph as graph
from jaxscatter.frontends.onnx._importing import REDUCTION_OPSETS
from jaxscatter.frontends.onnx._nodes import node_p
from jaxscatter.frontends.onnx._rules import RULES, rule_for
from jaxscatter.frontends.onnx._stand_ins import stand_ins

_OLDEST_OPSET, _ALLOW_ZERO_OPSET = 13, 14
# jax2onnx remembers constants by `id()`. If a jaxpr died first, its ids could pass to variables.
_KEPT_ALIVE: weakref.WeakKeyDictionary[Any, list[ClosedJaxpr]] = weakref.WeakKeyDictionary()


class RulePlugin(PrimitiveLeafPlugin):
    def lower(self, ctx: Any, eqn: JaxprEqn) -> None:
        inputs = [ctx.require_value_for_var(var) for var in eqn.invars]
        # As in the StableHLO lowering, 64-bit accumulators exist whether x64 is on or not.
        with jax.enable_x64(True), NodePlugin.plugin_binding():
            rule = rule_for(eqn, graph.constant(inputs[-1]))
            traced = jax.make_jaxpr(rule)(*(var.aval for var in eqn.invars))
            _KEPT_ALIVE.setdefault(ctx, []).append(traced)
            ctx.bind_captured_arrays(traced.jaxpr.constvars, traced.consts)
            for var, value in zip(traced.jaxpr.invars, inputs, strict=True):
                ctx.bind_value_for_var(var, value)
            lower_jaxpr_with_plugins(
                ctx=ctx, jaxpr=traced.jaxpr, registry=PLUGIN_REGISTRY, source="jaxscatter"
            )
        for var, result in zip(eqn.outvars, traced.jaxpr.outvars, strict=True):
            ctx.bind_value_for_var(var, ctx.require_value_for_var(result))
        for reshape in graph.new_reshapes(ctx.builder.graph):
            graph.pin(reshape, ctx.builder)
            if ctx.opset >= _ALLOW_ZERO_OPSET:
                graph.allow_zero(reshape)


class NodePlugin(PrimitiveLeafPlugin):
    @classmethod
    def binding_specs(cls) -> list[Any]:
        return [AssignSpec(*stand_in) for stand_in in stand_ins()]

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
for _primitive in RULES:
    register_native_primitive(jaxpr_primitive=_primitive.name)(RulePlugin)
