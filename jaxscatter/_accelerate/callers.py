"""`scan` and `shard_map` in parts, so that values can be added to what goes in and comes out."""

import abc
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Var, unmapped_aval

from jaxscatter import _jaxprs
from jaxscatter._jaxprs import aval_of
from jaxscatter._meshes import as_spec, shard_count


class Port(NamedTuple):
    """A value outside a call, that value in its body, and how `shard_map` splits it."""

    outer: Any
    inner: Any
    spec: Any = None


@dataclasses.dataclass(frozen=True)
class Caller(abc.ABC):
    """A call whose body runs many times, each on its own part of `parts_in` and `parts_out`."""

    equation: JaxprEqn
    steps: list[JaxprEqn]
    parts_in: list[Port]
    parts_out: list[Port]
    shared: list[Port] = dataclasses.field(default_factory=list)
    carried_in: list[Port] = dataclasses.field(default_factory=list)
    carried_out: list[Port] = dataclasses.field(default_factory=list)

    @property
    def inputs(self) -> list[Port]:
        return [*self.shared, *self.carried_in, *self.parts_in]

    @property
    def outputs(self) -> list[Port]:
        return [*self.carried_out, *self.parts_out]

    @property
    def body(self) -> Jaxpr:
        inputs, outputs = ([x.inner for x in ports] for ports in (self.inputs, self.outputs))
        original = _jaxprs.opened(self.equation.params["jaxpr"])
        return original.replace(invars=inputs, eqns=self.steps, outvars=outputs)

    @property
    def call(self) -> JaxprEqn:
        inputs, outputs = ([x.outer for x in ports] for ports in (self.inputs, self.outputs))
        return self.equation.replace(invars=inputs, outvars=outputs)

    @property
    @abc.abstractmethod
    def parting(self) -> Hashable:
        """Equal for calls that cut an array into the same parts."""

    @abc.abstractmethod
    def new_output(self, x: Var) -> Port | None:
        """A port that keeps each run's own `x`, if there can be one."""

    @abc.abstractmethod
    def equations(self, around: Jaxpr) -> list[JaxprEqn]: ...


def caller_of(equation: JaxprEqn, opens: Callable[[JaxprEqn], bool]) -> Caller | None:
    """`None` unless it is one of the two, on plain arrays, and outside any other `shard_map`."""
    name, params = equation.primitive.name, equation.params
    avals = [x.aval for x in (*equation.invars, *equation.outvars)]
    if (
        name not in ("scan", "shard_map")
        or equation.effects
        or bool(getattr(params["jaxpr"], "consts", None))
    ):
        return None
    if not all(type(x) is ShapedArray and not x.sharding.mesh.manual_axes for x in avals):
        return None
    body = _jaxprs.inlined(_jaxprs.opened(params["jaxpr"]), opens)
    inputs = [Port(*pair) for pair in zip(equation.invars, body.invars, strict=True)]
    outputs = [Port(*pair) for pair in zip(equation.outvars, body.outvars, strict=True)]
    if name == "shard_map":
        sides = (inputs, params["in_specs"]), (outputs, params["out_specs"])
        inputs, outputs = (
            [x._replace(spec=spec) for x, spec in zip(*side, strict=True)] for side in sides
        )
        return _ShardMap(equation, body.eqns, inputs, outputs)
    whole, carries = (
        sum(x.outer.aval.ndim == x.inner.aval.ndim for x in own) for own in (inputs, outputs)
    )
    shared, carried = inputs[: whole - carries], inputs[whole - carries : whole]
    return _Scan(
        equation, body.eqns, inputs[whole:], outputs[carries:], shared, carried, outputs[:carries]
    )


class _Scan(Caller):
    @property
    def parting(self) -> Hashable:
        return "by turns"

    def new_output(self, x: Var) -> Port | None:
        return Port(Var(unmapped_aval(self.equation.params["length"], 0, x.aval)), x)

    def equations(self, around: Jaxpr) -> list[JaxprEqn]:
        """As JAX writes it, since the parameters of `scan` differ between its versions."""
        body, params, carries = self.body, self.equation.params, len(self.carried_in)

        def run(shared: Any, start: Any, parts: Any) -> Any:
            def turn(carry: Any, own: Any) -> Any:
                results = jax.core.eval_jaxpr(body, (), *shared, *carry, *own)
                return results[:carries], results[carries:]

            return lax.scan(
                turn, start, parts, params["length"], params["reverse"], params["unroll"]
            )

        groups = self.shared, self.carried_in, self.parts_in
        with self.equation.ctx.manager:
            traced = jax.make_jaxpr(run)(*([x.outer.aval for x in group] for group in groups))
        return _jaxprs.spliced(around, self.call, traced)


class _ShardMap(Caller):
    @property
    def parting(self) -> Hashable:
        return tuple(
            sorted(
                x
                for x in self.equation.params.items()
                if x[0] not in ("jaxpr", "in_specs", "out_specs")
            )
        )

    def new_output(self, x: Var) -> Port | None:
        """The shards' values lie end to end along the first axis."""
        aval, like = aval_of(x), self.parts_out[0].outer.aval
        mesh = aval.sharding.mesh
        varying = (
            aval.manual_axis_type.varying if self.equation.params["check_vma"] else mesh.manual_axes
        )
        names = tuple(name for name in mesh.axis_names if name in varying)
        if mesh.explicit_axes or mesh.empty or (names and not aval.shape):
            return None
        shape = [
            size * shard_count(mesh, names * (axis == 0)) for axis, size in enumerate(aval.shape)
        ]
        typed = tuple(name for name in names if name in like.sharding.mesh.explicit_axes)
        sharding = like.sharding.update(
            spec=as_spec([typed * (axis == 0) for axis in range(aval.ndim)])
        )
        outer = like.update(
            shape=tuple(shape), dtype=aval.dtype, weak_type=aval.weak_type, sharding=sharding
        )
        return Port(Var(outer), x, as_spec([names] if names else []))

    def equations(self, around: Jaxpr) -> list[JaxprEqn]:
        specs = {"in_specs": self.inputs, "out_specs": self.outputs}
        changes = {name: tuple(x.spec for x in ports) for name, ports in specs.items()}
        return [self.call.replace(params=self.equation.params | changes | {"jaxpr": self.body})]
