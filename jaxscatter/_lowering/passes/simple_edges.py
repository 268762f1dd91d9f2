"""The passes that an elementwise program needs before it is composed of gathers and scatters."""

from collections.abc import Callable

import jax

from jaxscatter._lowering.passes import strict
from jaxscatter._primitives import ties
from jaxscatter._primitives.edges import one_write_at_a_time
from jaxscatter._program import Program


def simplified(program: Program) -> Callable[..., list[jax.Array]] | None:
    """The next step toward one unchecked write, which takes the program and its operands."""
    if len(program.leaders) > 1:
        return one_write_at_a_time
    if program.indices[0].indexing.check:
        return strict.edges_apart
    return ties.winners_apart if len(program.writes) > 1 else None
