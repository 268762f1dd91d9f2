"""The public `explain`. Its machinery is imported on first use, to keep the import quick."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxscatter._explain.explanation import Explanation


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Shows what `function(*args, **kwargs)` does with its indices.

    With few indices it draws which update goes where, and marks collisions, winners and dropped
    indices. With many it charts how they are distributed. Either way it says which implementation
    runs, and why. An index that strict mode would refuse is shown instead of raised.

    For a function under `accelerate`, it lists what was fused and what is still stored.

    Args:
      function: a scatter, a gather, a segment function or `gather_reduce`. Or any function that
        calls them and that `jax.jit` can trace, whose scatters and gathers are shown in order.
      *args: the positional arguments of `function`. They must not be traced.
      **kwargs: its keyword arguments.

    Returns:
      An object that shows as a picture in a notebook and as text in a terminal. Its `svg()` method
      returns the picture.

    Examples:
      >>> js.explain(js.scatter_elements, [0, 0, 0], [2, 0, 2, 7], [10, 20, 30, 40], mode="drop")
      scatter_elements, reduction="update", mode="drop"
      4 updates reach 2 of 3 positions. 2 collide, at 1 position. 1 is out of range: index 7.
        index  update  position  before  result
        2      10      2         0       30      loses
        0      20      0         0       20
        2      30      2         0       30      wins
        7      40                                dropped
      XLA runs this, because it has fewer than 32,768 values.
    """
    from jaxscatter._explain.explanation import Explanation

    return Explanation.of(function, args, kwargs)
