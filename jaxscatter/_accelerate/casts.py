"""Sums of narrow floats that are widened at once, as the gradient of a lookup in a cast table is.

Adding in the wide dtype spares the narrow table, and its rounding.
"""

import collections
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxscatter import _jaxprs
from jaxscatter._dtypes import is_narrow_float
from jaxscatter._jaxprs import aval_of
from jaxscatter._meshes import is_on_several_devices


def with_wide_sums(jaxpr: Jaxpr) -> Jaxpr:
    """The result holds aliases, which `_jaxprs.expanded` removes."""
    makers = {x: equation for equation in jaxpr.eqns for x in equation.outvars}
    read = (x for equation in jaxpr.eqns for x in equation.invars)
    uses = collections.Counter(x for x in (*read, *jaxpr.outvars) if isinstance(x, Var))

    def rewritten(cast: JaxprEqn) -> list[JaxprEqn]:
        narrow: Any = cast.invars[0] if cast.primitive is lax.convert_element_type_p else None
        total = makers.get(narrow) if isinstance(narrow, Var) and uses[narrow] == 1 else None
        if total is None or total.primitive is not lax.scatter_add_p:
            return [cast]
        result, avals = aval_of(cast.outvars[0]), [aval_of(x) for x in total.invars]
        is_widened = is_narrow_float(narrow.aval.dtype) and result.dtype in ("f4", "f8")
        if not is_widened or is_on_several_devices(result) or result.manual_axis_type.varying:
            return [cast]
        with cast.ctx.manager:
            wide = jax.make_jaxpr(partial(_wide_sum, result.dtype, total.params))(*avals)
        return _jaxprs.spliced(jaxpr, cast.replace(invars=total.invars), wide)

    return jaxpr.replace(eqns=[x for equation in jaxpr.eqns for x in rewritten(equation)])


def _wide_sum(
    dtype: Any, params: Any, table: jax.Array, indices: jax.Array, updates: jax.Array
) -> jax.Array:
    table, updates = (lax.convert_element_type(x, dtype) for x in (table, updates))
    return lax.scatter_add(
        table, indices, updates, params["dimension_numbers"], mode=params["mode"]
    )
