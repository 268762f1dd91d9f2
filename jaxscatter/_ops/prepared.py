"""Segment ids that are put in order once and used many times."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscatter import _primitives
from jaxscatter._dtypes import position_dtype
from jaxscatter._layout import Indexing
from jaxscatter._ops import forms
from jaxscatter._ops import indices as index_checks
from jaxscatter._ops.options import Options
from jaxscatter._ops.staging import staged
from jaxscatter._ops.values import Array, Input, flatten, is_traced, unsharded
from jaxscatter._positions import apply_mode
from jaxscatter._primitives.definitions import full
from jaxscatter._primitives.duplicates import StableOrder
from jaxscatter._reductions import ADD

_FLAT = Indexing(0, 0)


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["ids", "order", "sorted_ids"],
    meta_fields=["num_segments"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class Segments:
    """Segment ids, prepared once for reuse across layers and steps.

    Build one with `from_ids`, `from_offsets` or `from_lengths`, and pass it in place of
    `segment_ids` and `num_segments`. It is a pytree, so it can be built in, passed to and returned
    from `jit`, `vmap` and `scan`.

    Attributes:
      ids: each entry's segment, in the caller's order.
      num_segments: how many segments there are.
      order: the flat entries in a stable order by segment, or `None` if `ids` ascends already.
      sorted_ids: the segments in that order, with padding last, or `None` likewise.

    Examples:
      >>> bags = js.Segments.from_lengths([2, 0, 1])
      >>> js.segment_sum([1.0, 2.0, 4.0], bags)
      Array([3., 0., 4.], dtype=float32)
      >>> jax.jit(js.segment_max)(jnp.array([5, 7, 6]), js.Segments.from_ids([1, 0, 1], 2))
      Array([7, 6], dtype=int32)
    """

    ids: jax.Array
    num_segments: int
    order: jax.Array | None
    sorted_ids: jax.Array | None

    @classmethod
    def from_ids(cls, segment_ids: Input, num_segments: int | None = None) -> "Segments":
        """Sorts ids, unless they are concrete and ascend. Data stays in the order of the ids.

        Args:
          segment_ids: integers of any shape. An id outside `[0, num_segments)` is padding. With
            x64 off, one that int32 cannot hold is clipped to it.
          num_segments: by default one more than the largest id. Traced ids need it.
        """
        name = "Segments.from_ids"
        ids = index_checks.as_indices(name, "segment_ids", segment_ids)
        length = index_checks.segment_count(name, num_segments, ids)
        index_checks.check_limits(name, (length,), ids.size)
        form = forms.Form(0, 0, (length,), ids.shape)
        ids, _ = index_checks.prepare(name, "segment_ids", ids, form, Options("drop"))
        if ids.ndim == 1 and not is_traced(ids):
            with jax.ensure_compile_time_eval():
                whole = unsharded(ids, [0]) if isinstance(ids, jax.Array) else ids
                if (whole[:-1] <= whole[1:]).all():
                    return cls(jnp.asarray(ids), length, None, None)
        return cls(jnp.asarray(ids), length, *_sort(ids, length))

    @classmethod
    def from_offsets(cls, offsets: Input, total: int | None = None) -> "Segments":
        """Segment `s` holds the entries from `offsets[s]` up to `offsets[s + 1]`, as in CSR.

        Args:
          offsets: one integer for each segment, and one more. Concrete offsets that are negative,
            decrease or pass `total` raise `ValueError`. Traced ones that do so give unspecified
            segments, which are still safe to use.
          total: the number of entries, by default the last offset. Traced offsets need it. Entries
            before the first offset, or from the last one on, are padding.
        """
        name = "Segments.from_offsets"
        offsets = _as_list(name, "offsets", offsets)
        if offsets.shape[0] == 0:
            raise ValueError(f"{name}: offsets is empty, but must hold at least the first offset.")
        if not is_traced(offsets):
            host = np.asarray(offsets)
            _refuse(name, "offsets", host, host < 0, "negative")
            _refuse(name, "offsets", host, np.append(False, host[1:] < host[:-1]), "a decrease")
        return cls._spanning(name, "offsets", offsets, total)

    @classmethod
    def from_lengths(cls, lengths: Input, total: int | None = None) -> "Segments":
        """Segment `s` holds the next `lengths[s]` entries. See `from_offsets` for `total`."""
        name = "Segments.from_lengths"
        lengths = _as_list(name, "lengths", lengths)
        if is_traced(lengths):
            ends = jnp.cumsum(jnp.maximum(unsharded(jnp.asarray(lengths), [0]), 0), dtype=int)
            return cls._spanning(name, "lengths", jnp.append(np.zeros(1, ends.dtype), ends), total)
        host = np.asarray(lengths)
        _refuse(name, "lengths", host, host < 0, "negative")
        exact = np.int64 if host.sum(dtype=float) < 2.0**62 else object
        return cls._spanning(name, "lengths", np.append(0, np.cumsum(host, dtype=exact)), total)

    @classmethod
    def _spanning(cls, name: str, argument: str, offsets: Array, total: Any) -> "Segments":
        end = None if is_traced(offsets) else int(np.asarray(offsets)[-1])
        if total is None and end is None:
            raise ValueError(
                f"{name}: total cannot be inferred from traced {argument}, because it sets a "
                "shape. Pass the number of entries as a Python integer."
            )
        total = forms.as_length(name, "total", end if total is None else total)
        index_checks.check_limits(name, (), total)
        if end is not None and isinstance(total, int) and end > total:
            raise ValueError(
                f"{name}: the {argument} reach entry {end}, past total={total}. Pass the length "
                "of the data as total."
            )
        if end is not None:
            offsets = np.asarray(offsets).astype(position_dtype(total))
        return cls(_expand(offsets, total), offsets.shape[0] - 1, None, None)


jax.export.register_pytree_node_serialization(
    Segments,
    serialized_name="jaxscatter.Segments",
    serialize_auxdata=lambda fields: b"%d" % fields,
    deserialize_auxdata=lambda text: (int(text),),
)


def _as_list(name: str, argument: str, integers: Input) -> Array:
    array = index_checks.as_indices(name, argument, integers)
    if array.ndim != 1:
        raise ValueError(
            f"{name}: {argument} must have one axis, but has shape {array.shape}. For a batch, "
            "use jax.vmap."
        )
    return array


def _refuse(name: str, argument: str, host: np.ndarray, bad: np.ndarray, fault: str) -> None:
    if bad.any():
        place = int(bad.argmax())
        raise ValueError(
            f"{name}: {argument} holds {host[place]} at position {place}, which is {fault}."
        )


@staged(1)
def _sort(ids: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    coordinates, in_range = apply_mode(flatten(ids, 0, ids.ndim)[:, None], (length,), _FLAT)
    keys = jnp.where(in_range, coordinates[:, 0].astype(position_dtype(length + 1)), length)
    unused = np.int32(0)
    (order,) = StableOrder()(
        full((length + 1,), unused), full(keys.shape, unused), keys[:, None], _FLAT
    )
    return order, _primitives.gather(keys, order[:, None], _FLAT, keys.shape)


@staged(1)
def _expand(offsets: jax.Array, total: int) -> jax.Array:
    """Each entry's segment is one less than the number of offsets up to it, so these ascend."""
    one = np.ones((), position_dtype(offsets.shape[0]))
    zeros, ones = full((total,), 0 * one), full(offsets.shape, one)
    starts = _primitives.scatter(zeros, ones, jnp.maximum(offsets, 0)[:, None], _FLAT, ADD)
    return jnp.cumsum(starts, dtype=one.dtype) - one
