"""A call that `jet` does not look into. `jet` fails on a `jax.custom_jvp`, or ignores its rule."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Jaxpr
from jax.interpreters import ad, batching

from jaxscatter._primitives.definitions import define
from jaxscatter._primitives.tangents import is_zero

sealed_p = define("jaxscatter_sealed", lambda *_, jaxpr: jaxpr.outvars[0].aval)


def sealed(function: Callable[..., jax.Array], *arguments: Any) -> jax.Array:
    closed = jax.make_jaxpr(function)(*arguments)
    inputs = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
    jaxpr = closed.jaxpr.replace(constvars=(), invars=inputs)
    return sealed_p.bind(*closed.consts, *jax.tree.leaves(arguments), jaxpr=jaxpr)


def unsealed(*arrays: jax.Array, jaxpr: Jaxpr) -> jax.Array:
    return jax.core.eval_jaxpr(jaxpr, (), *arrays)[0]


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, jaxpr: Jaxpr) -> Any:
    varied = {n: x for n, x in enumerate(tangents) if not is_zero(x)}

    def function(changed: dict[int, jax.Array]) -> jax.Array:
        return unsealed(*(dict(enumerate(primals)) | changed).values(), jaxpr=jaxpr)

    return jax.jvp(function, ({n: primals[n] for n in varied},), (varied,))


def _batch(axis_data: Any, arrays: Sequence[jax.Array], dims: Any, *, jaxpr: Jaxpr) -> Any:
    if all(dim is None for dim in dims):
        return sealed_p.bind(*arrays, jaxpr=jaxpr), None
    names = {"axis_name": axis_data.name, "spmd_axis_name": axis_data.spmd_name}
    return sealed(jax.vmap(partial(unsealed, jaxpr=jaxpr), tuple(dims), **names), *arrays), 0


ad.primitive_jvps[sealed_p] = _jvp
batching.fancy_primitive_batchers[sealed_p] = _batch
