"""What to tell a caller whose input is refused. Following a remedy must lose nothing."""

from typing import Any

import jax
import numpy as np

from jaxscatter._dtypes import kind

_REMOVE = "Remove those entries, together with the data or indices that go with them."
_FACTORIZE = "`ids, labels = pandas.factorize({})` does that, and makes missing values padding."


def for_tuple(argument: str, arrays: tuple[Any, ...]) -> str:
    if len(arrays) == 1:
        return "Pass the array that it holds."
    if argument != "indices":
        return "To treat each on its own, use jax.tree.map. For one array, use jnp.stack."
    return (
        "If each holds one coordinate, as in x[rows, columns], give scatter_nd or gather_nd the "
        "array jnp.stack(jnp.broadcast_arrays(*map(jnp.asarray, indices)), axis=-1) and no "
        "index_axis. If they are the rows of one array, use jnp.array."
    )


def for_mask(name: str, argument: str, x: Any) -> str:
    are_integers = kind(np.asarray(x).dtype) == "integer"
    if argument == "segment_ids" and not are_integers:
        numbered = _FACTORIZE.format("x.astype(object).filled(np.nan)")
        return f"Number the distinct values first: {numbered}"
    if argument in ("segment_ids", "sources") and are_integers:
        return "To make them padding, pass x.astype(int).filled(-1)."
    if argument == "indices" and are_integers:
        return 'To skip them, pass x.astype(int).filled(2**31 - 1) and mode="drop".'
    if argument == "data" and name.startswith("segment_"):
        each = "reduce one column at a time, and " if np.ndim(x) > 1 else ""
        return (
            f"To leave them out, {each}pass x.filled(0) with the ids "
            "np.where(np.ma.getmaskarray(x), -1, ids.astype(int))."
        )
    return f"{_REMOVE} Use x.filled(value) only if that value is right in their place."


def for_non_integers(argument: str, array: Any) -> str:
    """A cast would turn NaN into 0, and make 1.5 the same as 1."""
    are_ids, is_concrete = argument == "segment_ids", not isinstance(array, jax.core.Tracer)
    if array.dtype == bool:
        if are_ids:
            return "For one segment of False and one of True, use .astype(int)."
        return "jnp.nonzero() turns a mask into indices."
    if kind(array.dtype) == "float" and is_concrete:
        host = np.asarray(array, np.float64)
        present = host[~np.isnan(host)]
        if np.all((abs(present) < 2.0**63) & (present == np.round(present))):
            if present.size == host.size:
                return "They are all whole numbers, so use .astype(int)."
            return _for_nan(argument)
    if are_ids and is_concrete:
        return (
            f"Number the distinct values first: {_FACTORIZE.format('pandas.Series(x)')} A pandas "
            "categorical has such ids in `.cat.codes`."
        )
    return (
        "Compute them as integers. A cast turns NaN into 0 and cuts fractions off, so first round "
        "them as you intend and replace any NaN."
    )


def _for_nan(argument: str) -> str:
    if argument in ("segment_ids", "sources"):
        return "To make each NaN padding, use np.nan_to_num(x, nan=-1).astype(int)."
    if argument in ("indices", "index"):  # where -1 can be the last position
        return (
            "To skip each NaN, use np.nan_to_num(np.float64(x), nan=2**31 - 1).astype(int) and "
            'mode="drop".'
        )
    return "Replace each NaN with the number that it stands for, and then use .astype(int)."
