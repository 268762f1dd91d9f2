"""Traces a call, and finds the passes that the primitives make over its indices."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params

from jaxscatter._jaxprs import CUSTOM_CALLS, called
from jaxscatter._layout import Indexing, Layout, Shape
from jaxscatter._lowering import target
from jaxscatter._primitives.definitions import gather_p, scatter_p
from jaxscatter._primitives.edges import edge_p
from jaxscatter._primitives.product import slopes_p
from jaxscatter._program import Program as EdgeProgram
from jaxscatter._reductions import Reduction

_INDEXED = (gather_p, scatter_p, slopes_p, edge_p)
# These run their one jaxpr once, on their own arguments.
_CALLS = ("jit", "closed_call", "remat2", *CUSTOM_CALLS)


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    """One use of a primitive, with its traced arguments and first result.

    Attributes:
      indices: those that `layout` and `indexing` describe, and then those of a `source`.
      source: the shape of a second table, which the pass reads its values from.
    """

    primitive: Primitive
    params: dict[str, Any]
    arguments: Sequence[jax.Array]
    indices: list[jax.Array]
    result: jax.Array
    layout: Layout
    indexing: Indexing
    reduction: Reduction | None
    source: Shape = ()

    @classmethod
    def of(cls, equation: JaxprEqn, inputs: Sequence[jax.Array], result: jax.Array) -> Pass:
        primitive, params = equation.primitive, equation.params
        if primitive is not edge_p:
            values, indexing = result if primitive is gather_p else inputs[1], params["indexing"]
            layout = Layout.of(indexing, inputs[0].shape, values.shape, inputs[-1].shape)
            return cls(
                primitive,
                params,
                inputs,
                [inputs[-1]],
                result,
                layout,
                indexing,
                params.get("reduction"),
            )
        program: EdgeProgram = params["program"]
        write, stored = program.writes[0], program.stored_indices(inputs)
        first, *others = sorted(range(len(stored)), key=lambda index: index != write.index)
        layout, indexing = program.layout(first, inputs), program.indexing(first)
        source = program.layout(others[0], inputs).table if others else ()
        reduction = None if write.index is None else write.reduction
        indices = [stored[index] for index in (first, *others)]
        return cls(primitive, params, inputs, indices, result, layout, indexing, reduction, source)


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A call as a jaxpr. `inputs` are the values of its constants, and then of its arguments."""

    jaxpr: Jaxpr
    inputs: tuple[Sequence[Any], Sequence[Any]]

    @classmethod
    def trace(cls, function: Callable[..., Any], *arrays: Any) -> Program:
        closed = jax.make_jaxpr(function)(*arrays)
        return cls(closed.jaxpr, (closed.consts, arrays))

    @classmethod
    def with_traced_indices(cls, function: Callable[..., Any], args: Any, kwargs: Any) -> Program:
        """Traces the arguments that could be indices, which strict mode then cannot refuse."""
        leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=_holds_integers)
        places = [place for place, leaf in enumerate(leaves) if _holds_integers(leaf)]

        def call(*arrays: jax.Array) -> Any:
            traced = dict(enumerate(leaves)) | dict(zip(places, arrays, strict=True))
            args, kwargs = jax.tree.unflatten(tree, traced.values())
            return function(*args, **kwargs)

        return cls.trace(call, *(_saturated(np.asarray(leaves[place])) for place in places))

    def choices(self) -> list[target.Choice]:
        """Lowers the call without compiling it."""
        with target.CHOICES.recorded() as choices:
            jax.jit(lambda inputs: _evaluate(self.jaxpr, *inputs)).lower(self.inputs)
        return choices

    def inspect(self, select: Callable[[list[Pass], list[jax.Array]], Any]) -> Any:
        """Computes what `select` picks from the passes and the results, and nothing else."""

        def run(inputs: Any) -> Any:
            return select(list(_passes(self.jaxpr, *inputs)), _evaluate(self.jaxpr, *inputs))

        with target.without_raising():  # a bad index is one of the things to show
            return jax.device_get(jax.jit(run)(self.inputs))

    def hidden_by(self) -> list[str]:
        """The loops, branches and the like that hold passes which `inspect` cannot reach."""
        return sorted(set(_obstacles(self.jaxpr)))


def _holds_integers(x: Any) -> bool:
    if isinstance(x, list):
        return bool(x) and all(type(item) is int or _holds_integers(item) for item in x)
    return isinstance(x, jax.Array | np.ndarray) and jax.dtypes.issubdtype(x.dtype, np.integer)


def _saturated(indices: np.ndarray) -> np.ndarray:
    """`jit` would wrap a wide index around to a small one."""
    dtype = jax.dtypes.canonicalize_dtype(indices.dtype)
    return indices.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def _evaluate(jaxpr: Jaxpr, constants: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr, constants, *arguments)


def _has_passes(equation: JaxprEqn) -> bool:
    inner = (each for jaxpr in jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return equation.primitive in _INDEXED or any(map(_has_passes, inner))


def _obstacles(jaxpr: Jaxpr) -> Iterator[str]:
    for equation in filter(_has_passes, jaxpr.eqns):
        if equation.primitive.name in _CALLS:
            yield from _obstacles(*jaxprs_in_params(equation.params))
        elif equation.primitive not in _INDEXED:
            yield equation.primitive.name


def _passes(jaxpr: Jaxpr, constants: Sequence[Any], arguments: Sequence[Any]) -> Iterator[Pass]:
    equations = list(filter(_has_passes, jaxpr.eqns))
    exposed = [atom for each in equations for atom in (*each.invars, *each.outvars[:1])]
    unnamed = jaxpr.debug_info._replace(result_paths=None)
    found = iter(
        _evaluate(jaxpr.replace(outvars=exposed, debug_info=unnamed), constants, arguments)
    )
    for equation in equations:
        inputs, results = (
            [jax.numpy.asarray(next(found)) for _ in atoms]
            for atoms in (equation.invars, equation.outvars[:1])
        )
        if equation.primitive in _INDEXED:
            yield Pass.of(equation, inputs, *results)
        elif equation.primitive.name in _CALLS:
            (body,) = jaxprs_in_params(equation.params)
            yield from _passes(body, getattr(called(equation), "consts", ()), inputs)
