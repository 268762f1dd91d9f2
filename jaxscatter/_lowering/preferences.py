"""Whether a call that could run on a CPU kernel is better off there or with XLA.

A kernel is faster than XLA's own loop, but XLA cannot fuse its neighbours into it.
"""

import math
from typing import Any, NamedTuple

import jaxlib.version
import numpy as np
from jax.core import ShapedArray

from jaxscatter._dtypes import is_narrow_float
from jaxscatter._layout import Layout
from jaxscatter._lowering import origins
from jaxscatter._reductions import ADD, Reduction

# Below these element counts a kernel saves less than it costs to compile and to lose fusion.
SMALLEST_NATIVE_WORK = 1 << 15
SMALLEST_NATIVE_COPY = 1 << 20
OLD_XLA = jaxlib.version.__version_info__ < (0, 12, 2)
# XLA converts a whole table of floats with fewer bytes than this at each scatter.
_NARROWEST_IN_PLACE = 4 if OLD_XLA else 2
_LARGEST_BUILT_TABLE = 2  # times what is read from it
_LARGEST_CLEARED_TABLE = 16  # times what is added to it, outside a loop
_LARGEST_BAG = 16
_SHORT_ROW_BYTES = 64
_CACHED_BYTES = 512 << 10
_NEAREST_CACHE_BYTES = 32 << 10  # from which a kernel reads scalars faster than XLA fuses them
_MOST_SCANNED = 8  # updates. XLA takes seconds to compile a scan of many more.


class Preference(NamedTuple):
    """`reason` is a clause that can follow "because"."""

    native: bool
    reason: str


def by_size(layout: Layout) -> Preference:
    if math.prod(layout.values) >= SMALLEST_NATIVE_WORK:
        return Preference(True, f"it has at least {SMALLEST_NATIVE_WORK:,} values")
    return Preference(False, f"it has fewer than {SMALLEST_NATIVE_WORK:,} values")


def for_sum(layout: Layout, is_long: bool) -> Preference:
    if is_long and not by_size(layout).native:
        return Preference(True, "the kernel keeps a long sum accurate at less cost")
    return by_size(layout)


def for_new_sum(layout: Layout, dtype: np.dtype) -> Preference | None:
    """For a sum into zeros. If that is then added to an array, XLA scatters straight into it.

    The gradient of a lookup in a loop is such a sum, and a kernel would make it pass over the whole
    table at each step.
    """
    largest = (1 if origins.may_be_in_loop() else _LARGEST_CLEARED_TABLE) * math.prod(layout.values)
    if math.prod(layout.table) > max(largest, SMALLEST_NATIVE_WORK) and not is_narrow_float(dtype):
        return Preference(False, "XLA can add these few updates straight to a running total")
    return None


def for_scatter(
    layout: Layout, reduction: Reduction, is_long: bool, table: Any, aval: ShapedArray
) -> Preference:
    """`table` is the lowered value, and `aval` its type."""
    is_new_sum = reduction is ADD and origins.find(table, aval).aval.size == 1
    if is_new_sum and (preference := for_new_sum(layout, aval.dtype)):
        return preference
    preference = for_sum(layout, is_long)
    if is_narrow_float(aval.dtype) and aval.dtype.itemsize < _NARROWEST_IN_PLACE:
        slow_in_xla = aval.size >= SMALLEST_NATIVE_WORK
    else:
        slow_in_xla = aval.size >= SMALLEST_NATIVE_COPY and not origins.find(table, aval).writable
    if slow_in_xla and not preference.native:
        return Preference(True, "XLA would make a pass over large data for a few updates")
    return preference


def for_reading(layout: Layout, table: Any, aval: ShapedArray) -> Preference | None:
    """XLA computes only the entries that are read, where a kernel needs the whole table stored."""
    origin = origins.find(table, aval)
    is_large = origin.aval.size > _LARGEST_BUILT_TABLE * math.prod(layout.values)
    if is_large and by_size(layout).native and not origins.is_stored(origin.value):
        return Preference(False, "it reads little of data that XLA may not have to compute whole")
    return None


def for_gather(layout: Layout, table: Any, aval: ShapedArray) -> Preference:
    """What follows a call is unknown here, so XLA gets the shapes on which its fusion wins most."""
    if not by_size(layout).native:
        return by_size(layout)
    lengths = [size for size in layout.middle(layout.values) if size > 1]
    if len(lengths) > 1 and lengths[-1] <= _LARGEST_BAG:
        return Preference(False, "XLA can reduce such small bags without storing them")
    table_bytes, row = aval.size * aval.dtype.itemsize, layout.contiguous_row
    is_short = table_bytes <= _CACHED_BYTES and row * aval.dtype.itemsize < _SHORT_ROW_BYTES
    if is_short and not (layout.row == 1 and table_bytes <= _NEAREST_CACHE_BYTES):
        return Preference(False, "XLA can use such short rows without storing them")
    return for_reading(layout, table, aval) or by_size(layout)


def for_slopes(layout: Layout) -> Preference:
    if layout.updates > _MOST_SCANNED and not by_size(layout).native:
        return Preference(True, "XLA is slow to compile the derivative of a product")
    return by_size(layout)
