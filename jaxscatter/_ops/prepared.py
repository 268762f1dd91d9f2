"""Segment ids that are put in order once and used many times.

A pytree's leaves can be edited, so only `ids` and `num_segments` say what a `Segments` means. Its
order is a hint, which each use verifies.
"""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscatter import _primitives
from jaxscatter._dtypes import extreme, position_dtype
from jaxscatter._layout import Check, Indexing
from jaxscatter._ops import canonical, forms
from jaxscatter._ops import indices as index_checks
from jaxscatter._ops.options import Options, SegmentMode, parse_segment_options
from jaxscatter._ops.staging import staged
from jaxscatter._ops.values import Array, Input, flatten, is_traced, unsharded
from jaxscatter._positions import apply_mode, resolve
from jaxscatter._primitives.definitions import full
from jaxscatter._primitives.guards import Guard
from jaxscatter._primitives.ordering import sort_keys, stable_sort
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
    from `jit`, `vmap` and `scan`. However its leaves are edited, it stands for its `ids`.

    Attributes:
      ids: each entry's segment, in the caller's order.
      num_segments: how many segments there are.
      order: the flat entries in a stable order by segment, or `None` in the light form, whose
        `ids` are meant to ascend.
      sorted_ids: the segments in that order, with padding last, or `None` likewise. No call relies
        on it, but programs that earlier releases exported take it.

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
    def from_ids(
        cls,
        segment_ids: Input,
        num_segments: int | None = None,
        indices_are_sorted: bool = False,
        *,
        mode: SegmentMode = None,
    ) -> Segments:
        """Sorts ids. Data stays in the order of the ids.

        Args:
          segment_ids: integers of any shape.
          num_segments: by default one more than the largest id. Traced ids need it.
          indices_are_sorted: skips the sort and gives the light form, which has no `order`. If the
            ids do not ascend after all, calls are slower and still right.
          mode: what an id out of range does, as in `segment_sum`. "drop" turns it into padding.
        """
        name = "Segments.from_ids"
        options = parse_segment_options(
            name, {"mode": mode, "indices_are_sorted": indices_are_sorted}
        )
        ids = index_checks.as_indices(name, "segment_ids", segment_ids)
        length = index_checks.segment_count(name, num_segments, ids)
        form = forms.Form(0, 0, (length,), ids.shape)
        ids, checked = index_checks.prepare(name, "segment_ids", ids, form, options)
        if checked.is_strict or not options.is_strict:  # or else they have passed the check
            ids = _after_mode(ids, name, form, checked)
        index_checks.check_limits(name, (length,), ids.size)
        order, sorted_ids = (None, None) if options.indices_are_sorted else _sort(ids, length)
        return cls(jnp.asarray(ids), length, order, sorted_ids)

    @classmethod
    def from_offsets(cls, offsets: Input, total: int | None = None) -> Segments:
        """Segment `s` holds the entries from `offsets[s]` up to `offsets[s + 1]`, as in CSR.

        Args:
          offsets: one integer for each segment, and one more. Concrete offsets that are negative,
            decrease or pass `total` raise `ValueError`. Traced ones count as bad indices.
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
    def from_lengths(cls, lengths: Input, total: int | None = None) -> Segments:
        """Segment `s` holds the next `lengths[s]` entries. See `from_offsets` for `total`."""
        name = "Segments.from_lengths"
        lengths = _as_list(name, "lengths", lengths)
        if is_traced(lengths):
            steps = jnp.append(np.zeros(1, lengths.dtype), unsharded(jnp.asarray(lengths), [0]))
            return cls._spanning(name, "lengths", jnp.cumsum(steps, dtype=int), total, steps)
        host = np.asarray(lengths)
        _refuse(name, "lengths", host, host < 0, "negative")
        exact = np.int64 if host.sum(dtype=float) < 2.0**62 else object
        return cls._spanning(name, "lengths", np.append(0, np.cumsum(host, dtype=exact)), total)

    @classmethod
    def _spanning(
        cls, name: str, argument: str, offsets: Array, total: Any, steps: jax.Array | None = None
    ) -> Segments:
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
        ids = _expand(offsets, total)
        if end is None or not isinstance(total, int):
            ids = _with_offsets_checked(ids, offsets, steps, name, argument)
        return cls(ids, offsets.shape[0] - 1, None, None)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "version": 2}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In version 1 of the pickled form, which has no number, any large id is padding."""
        vars(self).update(state)
        if vars(self).pop("version", 1) == 1:
            vars(self)["ids"] = _as_padding(jnp.asarray(self.ids), self.num_segments)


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


def _as_padding(ids: jax.Array, length: Any) -> jax.Array:
    """Lowers each id that is too large to `length`, which keeps their order."""
    if isinstance(length, int) and length >= jnp.iinfo(ids.dtype).max:
        return ids
    ids = ids if isinstance(length, int) else _widened(ids)
    return jnp.minimum(ids, jnp.asarray(length, ids.dtype))


def _widened(integers: jax.Array) -> jax.Array:
    return integers.astype(np.int32) if integers.dtype.itemsize < 4 else integers


@staged(1, 2, 3)
def _after_mode(ids: jax.Array, name: str, form: forms.Form, options: Options) -> jax.Array:
    """Ids that mean under the default mode what these mean under `options`."""
    indices, indexing = canonical.address(name, "segment_ids", ids, form, options)
    if indexing.check:  # where it cannot raise, a bad id stays bad for each use to find
        ids = ids if options.pads else _widened(ids)
        guard = Guard([indices], (form.sizes,), ids.shape, indexing)
        return guard.result("values", ids, extreme(ids.dtype, highest=True))
    if indexing.mode == "drop":
        return _as_padding(ids, *form.sizes)
    return resolve(indices, form.sizes, indexing)[0][..., 0]


@staged(3, 4)
def _with_offsets_checked(
    ids: jax.Array, offsets: jax.Array, steps: jax.Array | None, name: str, argument: str
) -> jax.Array:
    """Where the check cannot raise, it makes the first id a bad one."""
    offsets = unsharded(_widened(offsets), [0])
    if argument == "lengths":
        arguments = "the running sum of lengths", "lengths"
        remedy = "No length may be negative, and their sum must not pass total."
    else:
        arguments = "offsets", "the difference of neighbouring offsets"
        remedy = "Offsets must not be negative, decrease or pass total."
    if steps is None:
        steps = jnp.diff(offsets, prepend=np.zeros(1, offsets.dtype))
    indexing = _FLAT.replace(check=Check(name, arguments, remedy=remedy))
    sizes = ((ids.shape[0] + 1,),) * 2
    guard = Guard([offsets[:, None], steps[:, None]], sizes, offsets.shape, indexing)
    return guard.result("table", ids, extreme(ids.dtype, highest=True))


def order_of(segments: Any) -> Array | None:
    """The `order` of `Segments`, if it has one of the right type. A batch has no one order."""
    order = segments.order if isinstance(segments, Segments) else None
    if not isinstance(order, jax.Array | np.ndarray) or order.dtype not in (np.int32, np.int64):
        return None
    return order if order.shape == (math.prod(np.shape(segments.ids)),) else None


def verified(order: jax.Array, ids: jax.Array, length: Any) -> tuple[jax.Array, jax.Array]:
    """A permutation and the flat `ids` in it: `order` if that sorts them, and else the identity.

    It does if the pairs of segment and place rise strictly, since no place can then come twice.
    """
    order, ids = unsharded(order, [0]), unsharded(ids, [0])  # a mesh can have a single device
    moved = _primitives.gather(ids, order[:, None], _FLAT, order.shape)
    keys = sort_keys(moved, length, _FLAT)
    rises = (keys[:-1] < keys[1:]) | ((keys[:-1] == keys[1:]) & (order[:-1] < order[1:]))
    sorts = rises.all() & apply_mode(order[:, None], order.shape, _FLAT)[1].all()
    places = jnp.arange(order.shape[0], dtype=order.dtype)
    return jnp.where(sorts, order, places), jnp.where(sorts, moved, ids)


@staged(1)
def _sort(ids: jax.Array, length: int) -> list[jax.Array]:
    return stable_sort(sort_keys(flatten(ids, 0, ids.ndim), length, _FLAT), length + 1)


@staged(1)
def _expand(offsets: jax.Array, total: int) -> jax.Array:
    """Each entry's segment is one less than the number of offsets up to it, so these ascend."""
    one = np.ones((), position_dtype(offsets.shape[0]))
    zeros, ones = full((total,), 0 * one), full(offsets.shape, one)
    starts = _primitives.scatter(zeros, ones, jnp.maximum(offsets, 0)[:, None], _FLAT, ADD)
    return jnp.cumsum(starts, dtype=one.dtype) - one
