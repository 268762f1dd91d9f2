"""How every call is lowered: by the first pass that applies, or the first back end that accepts.

A pass rewrites the call as simpler calls, each of which starts again at the top of its own list.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxscatter._layout import Indexing
from jaxscatter._lowering import origins, target
from jaxscatter._meshes import sharded_like, with_result_type


class Rewrite(NamedTuple):
    """A JAX function of a call's arguments. It sees an explicit mesh only if it is `typed`."""

    function: Callable[..., Any]
    typed: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """A call that is being lowered: JAX's context for it, and its lowered arguments."""

    ctx: Any
    values: Sequence[Any]

    @property
    def avals(self) -> Sequence[Any]:
        return self.ctx.avals_in

    @property
    def can_raise(self) -> bool:
        return target.can_raise(self.ctx)

    def lower(self, function: Callable[..., Any], typed: bool = False) -> Any:
        """Inside `function`, 64-bit accumulators exist whether x64 is on or not."""
        ctx, several = self.ctx, self.ctx.primitive.multiple_results
        avals = list(ctx.avals_out) if several else ctx.avals_out[0]
        function = function if typed else with_result_type(avals, function)

        # Only tracing is affected: lowering under x64 would also widen symbolic dimensions.
        def with_x64(*arrays: jax.Array) -> jax.Array:
            with jax.enable_x64(True):
                return jax.tree.map(sharded_like, avals, function(*arrays))

        with jax.sharding.use_abstract_mesh(ctx.avals_out[0].sharding.mesh):
            return mlir.lower_fun(with_x64, multiple_results=several)(ctx, *self.values)

    def lower_on_origins(self, function: Callable[..., Any], first: int = 0) -> Any:
        """Lowers `function(writable, *arrays)`, with what `origins` finds from `first` on."""
        found = [
            origins.find(value, aval)
            if number >= first
            else origins.Origin(value, aval, aval.shape, False)
            for number, (value, aval) in enumerate(zip(self.values, self.avals, strict=True))
        ]

        def on_origins(*arrays: jax.Array) -> jax.Array:
            shaped = (x.reshape(origin.shape) for x, origin in zip(arrays, found, strict=True))
            return function(found[0].writable, *shaped)

        ctx = self.ctx.replace(avals_in=[origin.aval for origin in found])
        return Site(ctx, [origin.value for origin in found]).lower(on_origins)

    def with_shared_indices(self, number: int, indexing: Indexing) -> Site:
        """With one index for all the lanes that the caller broadcast that argument along."""
        aval = self.avals[number]
        is_static = all(isinstance(size, int) for size in aval.shape)
        if not is_static or not aval.size or aval.sharding.mesh.explicit_axes:
            return self
        origin, outer, inner = (
            origins.find(self.values[number], aval),
            indexing.outer,
            ~indexing.inner,
        )
        lanes = origin.shape[:outer], origin.shape[inner:-1]
        shape = (*lanes[0], *aval.shape[outer:inner], *lanes[1], aval.shape[-1])
        if shape == aval.shape:
            return self

        def shared(x: jax.Array) -> jax.Array:
            return jnp.broadcast_to(x.reshape(origin.shape), shape).astype(aval.dtype)

        avals, values = list(self.avals), list(self.values)
        avals[number] = aval.update(shape=shape)
        ctx = self.ctx.replace(avals_in=[origin.aval], avals_out=[avals[number]])
        (values[number],) = mlir.lower_fun(shared, multiple_results=False)(ctx, origin.value)
        return Site(self.ctx.replace(avals_in=avals), values)


@dataclasses.dataclass(frozen=True)
class Backend[Call]:
    """`why_not` gives the reason for which it declines a call, or `None` if it accepts."""

    lower: Callable[[Site, Call], Any]
    why_not: Callable[[Site, Call], str | None] = lambda site, call: None


@dataclasses.dataclass(frozen=True)
class Pipeline[Call]:
    """`describe` takes a `Site` and the primitive's parameters. It may simplify the site."""

    describe: Callable[..., tuple[Site, Call]]
    passes: Sequence[Callable[[Site, Call], Rewrite | None]]
    backends: Sequence[Backend[Call]]

    def __call__(self, ctx: Any, *values: Any, **params: Any) -> Any:
        site, call = self.describe(Site(ctx, values), **params)
        for each in self.passes:
            if rewrite := each(site, call):
                return site.lower(*rewrite)
        return next(x for x in self.backends if x.why_not(site, call) is None).lower(site, call)


# A cached rule sees only placeholders for its arguments. That would leave `origins` blind, and make
# calls slower, but change no value.
register: Callable[[Primitive, Any], None] = partial(mlir.register_lowering, cacheable=False)
