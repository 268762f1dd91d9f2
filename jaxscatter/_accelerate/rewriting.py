"""Replaces equations of an imported jaxpr by functions of other values."""

import collections
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var

from jaxscatter import _jaxprs
from jaxscatter._accelerate import importer
from jaxscatter._jaxprs import Atom, aval_of
from jaxscatter._meshes import is_on_several_devices


class Rewrite(NamedTuple):
    """`function` takes the `statics`, which are hashable, and then the `arguments`."""

    function: Callable[..., Any]
    statics: tuple[Hashable, ...]
    arguments: Sequence[Atom]


class Graph:
    """Who makes and who uses each value. `None` is the user of a result."""

    def __init__(self, jaxpr: Jaxpr):
        self.equations = jaxpr.eqns
        self.makers = {x: equation for equation in jaxpr.eqns for x in equation.outvars}
        self.users: dict[Var, list[JaxprEqn | None]] = collections.defaultdict(list)
        for user, atoms in (*((x, x.invars) for x in jaxpr.eqns), (None, jaxpr.outvars)):
            for x in (x for x in atoms if isinstance(x, Var)):
                self.users[x].append(user)

    def maker(self, x: Atom, primitive: Primitive, *, alone: bool = False) -> JaxprEqn | None:
        """The equation that makes `x`, if it has this primitive, and if `alone`, one user."""
        maker = self.makers.get(x) if isinstance(x, Var) else None
        if maker is None or maker.primitive is not primitive:
            return None
        return None if alone and len(self.users[maker.outvars[0]]) > 1 else maker


def rewritten(jaxpr: Jaxpr, rewrites: Mapping[JaxprEqn, Rewrite]) -> Jaxpr:
    if not rewrites:
        return jaxpr
    equations = []
    for equation in jaxpr.eqns:
        if equation not in rewrites:
            equations.append(equation)
            continue
        function, statics, arguments = rewrites[equation]
        # JAX caches this trace, so equal layers share it.
        trace = jax.make_jaxpr(function, static_argnums=range(len(statics)))
        with equation.ctx.manager, jax.numpy_dtype_promotion("standard"):
            body = trace(*statics, *map(aval_of, arguments))
        equations += _jaxprs.spliced(jaxpr, equation.replace(invars=list(arguments)), body)
    return importer.tidied(_jaxprs.inlined(jaxpr.replace(eqns=equations), _jaxprs.is_plain_call))[0]


def is_plain(aval: Any) -> bool:
    """Whether it has a fixed size, and is on one device."""
    is_static = all(isinstance(size, int) and size > 0 for size in aval.shape)
    return is_static and not (is_on_several_devices(aval) or aval.manual_axis_type.varying)
