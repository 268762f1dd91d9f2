"""Work that is done only when the running program finds it necessary."""

from collections.abc import Callable

import jax
from jax import lax


def when(needed: jax.Array, repair: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`repair(x)` if it is `needed`, and otherwise `x`.

    XLA copies `x` through the idle branch of a conditional, and hoists most of `repair` out of a
    loop. So this is a conditional inside a loop that runs once or never.
    """

    def once(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return ~state[0], lax.cond(state[0], repair, lambda x: x, state[1])

    return lax.while_loop(lambda state: state[0], once, (needed, x))[1]
