"""The semantics as plain loops over Python numbers. Nothing here uses the package."""

import collections
import math

import jax
import jax.numpy as jnp
import numpy as np


def is_inexact(dtype):
    return jnp.issubdtype(dtype, np.inexact)


def fill_of(dtype):
    if is_inexact(dtype):
        return np.nan
    if dtype == np.bool_:
        return True
    return np.iinfo(dtype).min if np.issubdtype(dtype, np.signedinteger) else np.iinfo(dtype).max


def addresses(form, shape, indices, axis=0, batch_dims=0, index_axis=-1):
    """The values' shape, and for each value in row-major order: lanes, coordinates, more lanes."""
    if form == "nd":
        tuples = np.moveaxis(indices, index_axis, -1)
        cut = tuples.ndim - 1
        values = tuples.shape[:-1] + shape[batch_dims + tuples.shape[-1] :]
        return values, [
            (at[:batch_dims], tuples[at[:cut]].tolist(), at[cut:]) for at in np.ndindex(values)
        ]
    axis %= len(shape)
    if form == "elements":
        return indices.shape, [
            (at[:axis], [int(indices[at])], at[axis + 1 :]) for at in np.ndindex(indices.shape)
        ]
    values, cut = shape[:axis] + indices.shape + shape[axis + 1 :], axis + indices.ndim
    return values, [
        (at[:axis], [int(indices[at[axis:cut]])], at[cut:]) for at in np.ndindex(values)
    ]


def position(address, shape, mode, wrap_negative_indices):
    """Where an address lands, or `None` if it is out of range."""
    before, coordinates, after = address
    resolved = []
    for index, size in zip(coordinates, shape[len(before) :], strict=False):
        if size == 0:
            return None
        if mode == "wrap":
            index %= size
        if wrap_negative_indices and index < 0:
            index += size
        if mode == "clip":
            index = min(max(index, 0), size - 1)
        if not 0 <= index < size:
            return None
        resolved.append(index)
    return (*before, *resolved, *after)


def gather(form, data, indices, mode="strict", wrap_negative_indices=True, fill_value=None, **axes):
    shape, places = addresses(form, data.shape, indices, **axes)
    if mode in ("strict", "checkify") and is_inexact(data.dtype):
        fill_value = np.nan
    elif fill_value is None:
        fill_value = 0 if mode == "drop" else fill_of(data.dtype)
    result = np.full(shape, fill_value, data.dtype)
    for at, address in zip(np.ndindex(shape), places, strict=True):
        source = position(address, data.shape, mode, wrap_negative_indices)
        if source is not None:
            result[at] = data[source]
    return result


def _fold(reduction, items, dtype):
    if reduction == "update":
        return items[-1]
    if dtype == np.bool_:
        return any(items) if reduction in ("add", "max") else all(items)
    if reduction in ("min", "max"):
        return np.nan if any(x != x for x in items) else {"min": min, "max": max}[reduction](items)
    if reduction == "mean":
        return sum(items) / len(items) if is_inexact(dtype) else sum(items) // len(items)
    total = {"add": sum, "mul": math.prod, "sub": lambda xs: xs[0] - sum(xs[1:])}[reduction](items)
    if is_inexact(dtype):
        return total
    lowest = np.iinfo(dtype).min
    return (total - lowest) % 2 ** np.iinfo(dtype).bits + lowest


def scatter(
    form,
    data,
    indices,
    updates,
    reduction="update",
    include_self=True,
    mode="strict",
    wrap_negative_indices=True,
    **axes,
):
    """As the package's scatters do where they cannot raise."""
    shape, places = addresses(form, data.shape, indices, **axes)
    landed, marked = collections.defaultdict(list), []
    for update, address in zip(np.broadcast_to(updates, shape).flat, places, strict=True):
        target = position(address, data.shape, mode, wrap_negative_indices)
        if target is not None:
            landed[target].append(update.item())
        elif mode in ("strict", "checkify") and data.size:
            marked.append((*address[0], *[0] * len(address[1]), *address[2]))
    result = data.copy()
    with np.errstate(over="ignore"):
        for target, items in landed.items():
            own = [data[target].item()] if include_self else []
            result[target] = _fold(reduction, own + items, data.dtype)
    for target in marked:
        result[target] = fill_of(data.dtype)
    return result


def _logsumexp(x):
    peak = x.max()
    return peak + np.log(np.exp(x - peak).sum()) if np.isfinite(peak) else peak


def _log_softmax(x):
    if x.max() == np.inf:
        return np.where(x == np.inf, -np.log((x == np.inf).sum()), -np.inf)
    return x if x.max() == -np.inf else x - _logsumexp(x)


def segments(name, data, ids, length, axis=0, ddof=0):
    """A segment statistic in float64, with ids out of range as padding."""
    axis %= data.ndim
    before, after = data.shape[:axis], data.shape[axis + ids.ndim :]
    flat = data.astype(
        np.promote_types(np.float64, np.complex64 if data.dtype.kind == "c" else "f")
    )
    flat, ids = flat.reshape(*before, ids.size, *after), ids.ravel()
    lowest = np.iinfo(jax.dtypes.canonicalize_dtype(int)).min
    statistic, empty = {
        "sum": (np.sum, 0),
        "prod": (np.prod, 1),
        "min": (np.min, np.inf),
        "max": (np.max, -np.inf),
        "mean": (np.mean, 0),
        "var": (lambda x: np.var(x, ddof=ddof) if len(x) > ddof else 0, 0),
        "std": (lambda x: np.std(x, ddof=ddof) if len(x) > ddof else 0, 0),
        "argmin": (np.argmin, lowest),
        "argmax": (np.argmax, lowest),
        "logsumexp": (_logsumexp, -np.inf),
        "softmax": (lambda x: np.exp(_log_softmax(x)), 0),
        "log_softmax": (_log_softmax, -np.inf),
    }[name]
    per_entry = name.endswith("softmax")
    result = np.full(flat.shape if per_entry else (*before, length, *after), empty, flat.dtype)
    for outer in np.ndindex(before):
        for inner in np.ndindex(after):
            for segment in set(ids.tolist()) & set(range(length)):
                members = np.flatnonzero(ids == segment)
                with np.errstate(all="ignore"):
                    value = statistic(flat[(*outer, members, *inner)])
                value = members[value] if name.startswith("arg") else value
                result[(*outer, members if per_entry else segment, *inner)] = value
    return result.reshape(data.shape) if per_entry else result


def gather_reduce(data, sources, ids, weights, length, reduction="add", mode="drop"):
    dtype = data.dtype if reduction != "mean" or is_inexact(data.dtype) else np.dtype(np.float32)
    weights = np.ones(ids.shape, dtype) if weights is None else weights
    landed = collections.defaultdict(list)
    for edge in np.ndindex(ids.shape):
        source = position(((), [int(sources[edge])], ()), data.shape, mode, False)
        target = position(((), [int(ids[edge])], ()), (length,), mode, False)
        for lane in np.ndindex(data.shape[1:]) if source and target else ():
            weight = weights[(edge + lane)[: weights.ndim]].astype(dtype).item()
            message = data[source + lane].astype(dtype).item() * weight
            landed[target + lane].append(_fold("add", [message], dtype))
    limits = (-np.inf, np.inf) if is_inexact(dtype) else (False, True)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype).min, np.iinfo(dtype).max
    empty = {"max": limits[0], "min": limits[1]}.get(reduction, 0)
    result = np.full((length, *data.shape[1:]), empty, dtype)
    for target, items in landed.items():
        result[target] = _fold(reduction, items, dtype)
    return result
