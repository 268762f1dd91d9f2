"""Shardings as parts of types. Only the explicit axes of a mesh appear in them."""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh, PartitionSpec

Names = tuple[Any, ...]  # the mesh axes that split one axis of an array, slowest first
NO_MESH = AbstractMesh((), ())


def splits(aval: Any) -> tuple[Names, ...]:
    """The mesh axes along each axis of a type."""
    entries = aval.sharding.spec.partitions
    return tuple(x if isinstance(x, tuple) else () if x is None else (x,) for x in entries)


def as_spec(names: Sequence[Names]) -> PartitionSpec:
    return PartitionSpec(*(x or None for x in names))


def shard_count(mesh: Any, names: Names) -> int:
    return math.prod(mesh.shape[name] for name in names)


def spans_devices(*arrays: Any) -> bool:
    """Whether an array is on a mesh that could shard it, outside `shard_map`."""
    return any(map(is_on_several_devices, map(jax.typeof, jax.tree.leaves(arrays))))


def is_on_several_devices(aval: Any) -> bool:
    mesh = aval.sharding.mesh
    return shard_count(mesh, mesh.auto_axes + mesh.explicit_axes) > 1


def is_automatic(aval: Any) -> bool:
    """Whether XLA may shard the array in ways that its type does not show."""
    return shard_count(aval.sharding.mesh, aval.sharding.mesh.auto_axes) > 1


def summed(x: Any) -> Any:
    """`x` with no reduced or unreduced mesh axes, which the primitives have no rules for."""
    aval = jax.typeof(x)
    spec = aval.sharding.spec
    return sharded_like(aval, x) if spec.reduced or spec.unreduced else x


def bind(primitive: Primitive, *arguments: Any, **params: Any) -> Any:
    """Binds `primitive` with every argument varying over the same `shard_map` axes.

    Without that, the gradient of a replicated table read by sharded indices would miss its sum.
    """
    return primitive.bind(*varying_alike(*map(summed, arguments)), **params)


def varying_alike(*arrays: Any) -> list[Any]:
    union = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))
    return [varying_over(union, x) for x in arrays]


def varying_over(names: frozenset[Any], x: Any) -> Any:
    missing = names - jax.typeof(x).manual_axis_type.varying
    return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x


def sharded_like(aval: Any, x: jax.Array) -> jax.Array:
    """`x` with the sharding of `aval` along each axis that they have the same size on."""
    sizes = zip(splits(aval), aval.shape, x.shape, strict=True)
    spec = as_spec([names if size == own else () for names, size, own in sizes])
    own = jax.typeof(x).sharding
    on_mesh = own if aval.sharding.mesh.empty else aval.sharding
    return x if own.spec == spec else jax.sharding.reshard(x, on_mesh.update(spec=spec))


def repeated(x: jax.Array, shape: tuple[Any, ...], along: Sequence[Names]) -> jax.Array:
    """Broadcasts `x`, and splits each axis that grows by those of `along` that are free."""
    aval = jax.typeof(x)
    own = splits(aval)
    spec = [
        new if size != grown and set(new).isdisjoint(chain(*own)) else old
        for size, grown, old, new in zip(x.shape, shape, own, along, strict=False)
    ]
    sharding = aval.sharding.update(spec=as_spec(spec)) if any(spec) else None
    return jnp.broadcast_to(x, shape, out_sharding=sharding)


def indices_like(values: Any, indices: jax.Array) -> jax.Array:
    """Canonical `indices` with the sharding of the type `values`."""
    sharding = values.sharding.update(spec=as_spec([*splits(values), ()]))
    return sharded_like(values.update(shape=(*values.shape, 1), sharding=sharding), indices)


def with_result_type(avals: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """On explicit axes, leaves shardings to XLA inside `function`, whose results get `avals`."""
    axes = jax.tree.leaves(avals)[0].sharding.mesh.explicit_axes
    if not axes:
        return function
    shardings = jax.tree.map(lambda aval: aval.sharding, avals)
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=shardings)
