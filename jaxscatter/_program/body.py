"""The function that an edge program applies to each edge."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, Var

from jaxscatter import _jaxprs
from jaxscatter._meshes import NO_MESH, bind


class Body:
    """A jaxpr from rows to rows. Bodies are equal if they have the same structure.

    A row's type is only a shape and a dtype, so one body serves on any mesh and in any shard.
    """

    def __init__(self, jaxpr: Jaxpr):
        self.jaxpr = _jaxprs.without_dead_code(jaxpr)

    @classmethod
    def trace(cls, function: Callable[..., Sequence[Any]], rows: Sequence[Any]) -> Body:
        """`rows` give the shape and dtype of each argument."""
        with jax.sharding.use_abstract_mesh(NO_MESH):
            closed = jax.make_jaxpr(function)(*(ShapedArray(x.shape, x.dtype) for x in rows))
        if closed.consts:
            raise TypeError("The body of an edge program closes over an array. Make that a read.")
        return cls(_jaxprs.inlined(closed.jaxpr, _jaxprs.is_plain_call))

    @property
    def inputs(self) -> list[Any]:
        return [x.aval for x in self.jaxpr.invars]

    @property
    def outputs(self) -> list[Any]:
        return [x.aval for x in self.jaxpr.outvars]

    def __call__(self, *rows: Any) -> list[Any]:
        """For tracing another body. Custom derivatives are kept."""
        return jax.core.eval_jaxpr(self.jaxpr, (), *rows)

    @cached_property
    def flat(self) -> Body:
        """Without calls, and so without custom derivatives."""
        return Body(_jaxprs.inlined(self.jaxpr, _jaxprs.is_any_call))

    def apply(self, *rows: Any) -> list[Any]:
        """The outputs, on the caller's mesh. Custom derivatives are lost."""
        jaxpr = self.flat.jaxpr
        known = dict(zip(jaxpr.invars, rows, strict=True))

        def read(atom: Any) -> Any:
            return known[atom] if isinstance(atom, Var) else _jaxprs.value_of(atom)

        for equation in jaxpr.eqns:
            results = bind(equation.primitive, *map(read, equation.invars), **equation.params)
            results = results if equation.primitive.multiple_results else [results]
            known.update(zip(equation.outvars, results, strict=True))
        return [jax.numpy.asarray(read(atom)) for atom in jaxpr.outvars]

    def returning(self, outputs: Sequence[int]) -> Body:
        return Body(self.jaxpr.replace(outvars=[self.jaxpr.outvars[n] for n in outputs]))

    def taking(self, inputs: Sequence[int]) -> Body:
        """Without the other inputs, which must be unused."""
        return Body(self.jaxpr.replace(invars=[self.jaxpr.invars[n] for n in inputs]))

    @cached_property
    def used_inputs(self) -> list[int]:
        used = set(_jaxprs.free_variables(self.jaxpr.eqns, self.jaxpr.outvars))
        return [n for n, x in enumerate(self.jaxpr.invars) if x in used]

    def passed_through(self, output: int) -> int | None:
        """The input that is returned unchanged as `output`, if one is."""
        atom = self.jaxpr.outvars[output]
        return next((n for n, x in enumerate(self.jaxpr.invars) if x is atom), None)

    @cached_property
    def _structure(self) -> Hashable:
        return _jaxprs.structure(self.jaxpr)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body) and self._structure == other._structure

    def __hash__(self) -> int:
        return hash(self._structure)

    def __repr__(self) -> str:
        return str(self.jaxpr)


def bytes_of(aval: Any) -> Any:
    return math.prod(aval.shape) * aval.dtype.itemsize
