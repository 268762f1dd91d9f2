"""Work that is done only when the running program finds it necessary."""

from collections.abc import Callable

import jax
from jax import lax


def when(needed: jax.Array, repair: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`repair(x)` if it is `needed`, and otherwise `x`.

    This is a loop that runs once or never, because XLA copies `x` through the idle branch of a
    conditional.
    """

    def once(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return ~state[0], repair(state[1])

    return lax.while_loop(lambda state: state[0], once, (needed, x))[1]
