"""Which indices a `Check` accepts, and what it says about one that it refuses.

The check of concrete indices, the one in compiled code and the marks all take the rule from here.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscatter._dtypes import position_dtype
from jaxscatter._layout import Check, Indexing, Shape


def accepted(pads: bool, wraps: bool, size: Any) -> tuple[Any, Any]:
    """The start, or `None` if there is no lower limit, and the stop of the valid indices."""
    if pads:
        return None, size + 1
    return -size if wraps else 0, size


def are_bad(indices: jax.Array, sizes: Shape, indexing: Indexing) -> jax.Array:
    """Whether the check refuses each tuple of canonical indices."""
    assert indexing.check
    ranges = (accepted(indexing.check.pads, indexing.wrap_negative, size) for size in sizes)
    starts, stops = zip(*ranges, strict=True)
    signed = jnp.issubdtype(indices.dtype, np.signedinteger)
    width = max(indices.dtype.itemsize, *(position_dtype(stop).itemsize for stop in stops))
    indices = indices.astype(f"{'i' if signed else 'u'}{width}")

    def limit(ends: Shape) -> jax.Array:
        return lax.expand_dims(jnp.array(ends, indices.dtype), range(indices.ndim - 1))

    bad = indices >= limit(stops)
    return (bad | (indices < limit(starts)) if signed and starts[0] is not None else bad).any(-1)


def complaint(check: Check, argument: str, wraps: bool, size: int) -> tuple[str, str]:
    """The error message for a bad index, as the text before that index and the text after it."""
    before = f"{check.function}: {argument} holds "
    ends = f"[{-size * wraps}, {size - 1}]"
    lanes = " Under vmap, cond and while_loop also run lanes whose results are discarded."
    if check.remedy:
        after = f", which is outside the valid range {ends}. {check.remedy}"
        return before, after + lanes * check.batched
    valid = f"The valid range is {ends}" if size else "No index is valid"
    if check.pads:
        valid += f", and padding is a negative number or {size}"
        remedy = 'To ignore larger ones too, pass mode="drop".'
        remedy = remedy if argument == "sources" else f"{remedy} To keep them, raise num_segments."
    else:
        remedy = 'If it is padding, pass mode="drop".'
    if check.batched:
        remedy += f'{lanes} If the index is in one of those, pass mode="clip".'
    return before, f", which is out of range for an axis of length {size}. {valid}. {remedy}"
