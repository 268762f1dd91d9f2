"""The range check as a primitive of its own, which can stand around any composition.

A guard returns its array. If it is *active* and an index is bad, it raises where the platform can,
and marks the array elsewhere. A value is marked where its index is bad, and a table at position 0
of each lane that has a bad index.

A checked call has an active guard on its result and an inactive one on each argument. Guards are
linear, and transposing one switches it on or off. So the check follows the call into every tangent
and cotangent, even where differentiation drops the call itself.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxscatter._dtypes import is_inexact
from jaxscatter._layout import Indexing, Layout, Shape, Side
from jaxscatter._meshes import bind, sharded_like
from jaxscatter._primitives.definitions import define

# Names a `vmap` of our own over a call's lanes, none of whose results is thrown away.
OWN_LANES = "jaxscatter lanes"


def _same_type(x: ShapedArray, *_: ShapedArray, **__: Any) -> ShapedArray:
    return x


guard_p = define("jaxscatter_guard", _same_type)


@dataclasses.dataclass(frozen=True)
class Guard:
    """The check of one call.

    Attributes:
      indices: each array of them, in the order of the check's `arguments`.
      sizes: the lengths of the axes that each of those addresses.
      shape: that of the call's values.
    """

    indices: Sequence[jax.Array]
    sizes: tuple[Shape, ...]
    shape: Shape
    indexing: Indexing

    @classmethod
    def of(cls, indices: jax.Array, layout: Layout, indexing: Indexing) -> Guard:
        return cls([indices], (layout.sizes,), layout.values, indexing)

    def result(self, side: Side, x: jax.Array, mark: np.ndarray | None = None) -> jax.Array:
        """`mark` is by default the dtype's fill value."""
        return self._bind(side, x, True, None if mark is None else mark.tobytes())

    def argument(self, side: Side, x: Any) -> Any:
        """Only an array that can have a cotangent needs a guard. `None` passes through."""
        return self._bind(side, x, False, None) if x is not None and is_inexact(x.dtype) else x

    def _bind(self, side: Side, x: jax.Array, active: bool, mark: bytes | None) -> jax.Array:
        if self.indexing.check is None:
            return x
        where = {"sizes": self.sizes, "shape": self.shape, "indexing": self.indexing}
        return bind(guard_p, x, *self.indices, sides=(side,), active=active, mark=mark, **where)


def checked_apart(
    function: Callable[..., jax.Array], guard: Guard, side: Side, *arguments: tuple[Side, Any]
) -> jax.Array:
    """Calls `function`, which makes no check of its own, between guards."""
    return guard.result(side, function(*(guard.argument(*each) for each in arguments)))


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    result, tangent = guard_p.bind(*primals, **params), tangents[0]
    if isinstance(tangent, ad.Zero):
        return result, tangent
    return result, sharded_like(jax.typeof(result), bind(guard_p, tangent, *primals[1:], **params))


def _transpose(cotangent: Any, x: Any, *indices: jax.Array, active: bool, **params: Any) -> Any:
    if isinstance(cotangent, ad.Zero):
        return [None] * (1 + len(indices))
    guarded = bind(guard_p, cotangent, *indices, active=not active, **params)
    return [guarded, *[None] * len(indices)]


ad.primitive_jvps[guard_p] = _jvp
ad.primitive_transposes[guard_p] = _transpose
