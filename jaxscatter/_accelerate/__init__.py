"""The public `accelerate`."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxscatter._accelerate import fusion, region_rules, regions
from jaxscatter._ops.forms import as_length

__all__ = ["accelerate", "fusion", "region_rules"]

_JIT_AGAIN = (
    "accelerate takes the place of jax.jit, and cannot see the keywords of a function that is "
    "jitted already. Give them to accelerate, as in js.accelerate(step, {})."
)


def accelerate(
    function: Callable[..., Any] | None = None, /, *, budget: int | None = None, **keywords: Any
) -> Any:
    """Like `jax.jit`, but stores no array with a row for each index between gathers and scatters.

    It finds each chain of gathers, row-wise arithmetic and reductions, whether written with JAX's
    indexing or with jaxscatter's functions, and runs it a block of edges at a time. Derivatives
    compute those rows again, whether they are taken inside `function` or of the result. Values and
    derivatives are the function's own, up to the order in which floats are added.

    Args:
      function: anything that `jax.jit` takes. Without it, this returns a decorator.
      budget: a chain whose rows take more bytes than this runs in blocks of about this size. By
        default 4 MiB on a CPU, which suits its caches, and 256 MiB on a GPU or TPU.
      **keywords: those of `jax.jit`, such as `donate_argnums` and `static_argnames`.

    Returns:
      A jitted function.

    Examples:
      >>> @js.accelerate
      ... def convolve(x, senders, receivers):
      ...     messages = jnp.maximum(x[senders] - x[receivers], 0)
      ...     return jax.ops.segment_sum(messages, receivers, len(x))
      >>> convolve(jnp.array([1.0, 5, 2]), jnp.array([1, 2, 1]), jnp.array([0, 0, 2]))
      Array([5., 0., 3.], dtype=float32)
    """
    if budget is not None:
        budget = as_length("accelerate", "budget", budget)
    if function is None:
        return functools.partial(accelerate, budget=budget, **keywords)
    if not callable(function):
        raise TypeError(f"accelerate: function must be callable, but is {function!r}.")
    is_jitted = isinstance(function, jax.stages.Wrapped)

    # Only the name and the signature carry over. The attributes of a jitted function would not fit.
    @functools.wraps(function, updated=())
    def traced(*args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return function(*args, **kwargs)
        if is_jitted:
            _refuse_lost_donation(function, keywords, args, kwargs)
        trees = []

        def flat() -> list[Any]:
            own = {name: _rebuilt(x) for name, x in kwargs.items()}
            leaves, tree = jax.tree.flatten(function(*map(_rebuilt, args), **own))
            trees.append(tree)
            return leaves

        closed = jax.make_jaxpr(flat)()
        results = jax.core.eval_jaxpr(regions.enclosed(closed.jaxpr, budget), closed.consts)
        return jax.tree.unflatten(trees[0], results)

    jitted = jax.jit(traced, **keywords)
    return _with_advice_on_statics(jitted) if is_jitted else jitted


def _rebuilt(argument: Any) -> Any:
    """Flax's modules belong to the trace that builds them. A static argument stays as it is."""
    leaves, tree = jax.tree.flatten(argument)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in leaves)
    return jax.tree.unflatten(tree, leaves) if is_traced else argument


def _refuse_lost_donation(jitted: Any, keywords: dict[str, Any], args: Any, kwargs: Any) -> None:
    """JAX ignores the donations of a jitted function that is called inside another."""
    ours = {name: x for name, x in keywords.items() if name.startswith(("static_", "donate_"))}
    wanted, given = (
        jax.tree.leaves(each.trace(*args, **kwargs).args_info)
        for each in (jitted, jax.jit(jitted, **ours))
    )
    if any(a.donated and not b.donated for a, b in zip(wanted, given, strict=False)):
        raise TypeError(
            "accelerate: the function donates arguments, and that would be lost. "
            + _JIT_AGAIN.format("donate_argnums=0")
        )


def _with_advice_on_statics(jitted: Any) -> Any:
    """A static argument that is traced fails in JAX, whose message says to mark it as static."""

    def advised(method: Callable[..., Any]) -> Any:
        @functools.wraps(method, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            except (TypeError, ValueError) as error:
                if "static" in str(error):
                    error.add_note(_JIT_AGAIN.format('static_argnames="training"'))
                raise

        return call

    function = advised(jitted)
    for name in ("lower", "trace", "eval_shape", "clear_cache"):
        setattr(function, name, advised(getattr(jitted, name)))
    return function
