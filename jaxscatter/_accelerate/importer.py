"""Prepares a jaxpr for the search for chains: no calls, and our own gathers and scatters."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxscatter import _jaxprs
from jaxscatter._accelerate import axes, builtins, casts, sparse
from jaxscatter._dtypes import arithmetic_dtype, exact_quotient, is_inexact, widen
from jaxscatter._jaxprs import Atom, aval_of
from jaxscatter._layout import Layout
from jaxscatter._lowering.passes.simple_edges import simplified
from jaxscatter._meshes import is_on_several_devices
from jaxscatter._primitives import scatter
from jaxscatter._primitives.composition import compose
from jaxscatter._primitives.definitions import gather_p, scatter_p
from jaxscatter._primitives.duplicates import count, count_edges
from jaxscatter._primitives.edges import Edges, edge_p, run
from jaxscatter._primitives.guards import guard_p
from jaxscatter._program import Program
from jaxscatter._program.body import bytes_of
from jaxscatter._reductions import ADD, MEAN, SUB

INDEXING = {*builtins.NAMES, *sparse.NAMES, gather_p.name, scatter_p.name, edge_p.name}


def imported(jaxpr: Jaxpr, opens: Callable[[JaxprEqn], bool]) -> tuple[Jaxpr, dict[Var, Atom]]:
    """The new jaxpr, and what stands in it for each value of the old. Derivatives are not kept.

    Args:
      opens: which calls to inline.
    """
    jaxpr, called = _jaxprs.expanded(jaxpr, lambda x: _jaxprs.called(x) if opens(x) else None)
    jaxpr = _jaxprs.without_dead_code(casts.with_wide_sums(jaxpr))
    alone = _best_left_alone(jaxpr)

    traces: dict[Hashable, Any] = {}  # which equal layers share

    def expansion(equation: JaxprEqn) -> Any:
        if opens(equation):
            return _jaxprs.called(equation)
        if equation in alone or (function := _simpler(equation)) is None:
            return None
        fill = repr(equation.params.get("fill_value"))  # -0.0 equals 0.0
        key = _jaxprs.signature(equation, aval_of), equation.ctx, fill
        if key not in traces:
            with equation.ctx.manager, jax.numpy_dtype_promotion("standard"):
                traces[key] = jax.make_jaxpr(function)(*map(aval_of, equation.invars))
        return traces[key]

    jaxpr, simplified = _jaxprs.expanded(jaxpr, expansion)
    jaxpr, merged = tidied(jaxpr)
    for later in (simplified, merged):
        called = {old: later.get(x, x) if isinstance(x, Var) else x for old, x in called.items()}
    return jaxpr, called


def tidied(jaxpr: Jaxpr) -> tuple[Jaxpr, dict[Var, Atom]]:
    """Without dead or equal equations, and what stands for the results of the equal ones."""
    jaxpr, names = _jaxprs.merged(_jaxprs.without_dead_code(jaxpr), axes.has_rule)
    return _with_own_broadcasts(jaxpr), names


def is_repeat(equation: JaxprEqn) -> bool:
    """Whether it is a broadcast that makes its operand larger."""
    if equation.primitive.name != "broadcast_in_dim" or not axes.labels(equation):
        return False
    return bytes_of(equation.outvars[0].aval) > bytes_of(equation.invars[0].aval)


def _with_own_broadcasts(jaxpr: Jaxpr) -> Jaxpr:
    """Gives each user of a repeated value its own copy, so that no one user has it stored."""
    repeats: dict[Var, JaxprEqn] = {}
    equations: list[JaxprEqn] = []

    def own(atom: Atom) -> Atom:
        if not isinstance(atom, Var) or atom not in repeats:
            return atom
        first = repeats[atom]
        equations.append(
            first.replace(invars=list(map(own, first.invars)), outvars=[Var(atom.aval)])
        )
        return equations[-1].outvars[0]

    for equation in jaxpr.eqns:
        if is_repeat(equation):
            repeats[equation.outvars[0]] = equation
        else:
            equations.append(equation.replace(invars=list(map(own, equation.invars))))
    outvars = list(map(own, jaxpr.outvars))
    return jaxpr.replace(eqns=equations, outvars=outvars)


def _best_left_alone(jaxpr: Jaxpr) -> set[JaxprEqn]:
    """Our own calls with no arithmetic on their edges around them. Their kernels are faster."""
    passing = {*axes.VIEWS, "convert_element_type", guard_p.name}
    computed: set[Atom] = set()
    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, _jaxprs.variables(equation.invars)
        if not computed.isdisjoint(inputs) if name in passing else name != "iota":
            computed.update(equation.outvars)
    used: set[Atom] = set()
    for equation in reversed(jaxpr.eqns):
        if equation.primitive.name not in passing or not used.isdisjoint(equation.outvars):
            used.update(_jaxprs.variables(equation.invars))

    def has_neighbours(equation: JaxprEqn) -> bool:
        if equation.primitive is scatter_p:
            return not computed.isdisjoint(_jaxprs.variables(equation.invars[1:2]))
        program: Program = equation.params["program"]
        reads, writes = (
            zip(program.reads, equation.invars, strict=False),
            zip(program.writes, equation.outvars, strict=True),
        )
        inputs = _jaxprs.variables(x for read, x in reads if read.index is None)
        inputs = [x for x in inputs if is_inexact(aval_of(x).dtype)]
        return not (
            computed.isdisjoint(inputs)
            and used.isdisjoint(x for write, x in writes if write.index is None)
        )

    return {x for x in jaxpr.eqns if x.primitive in (scatter_p, edge_p) and not has_neighbours(x)}


def _simpler(equation: JaxprEqn) -> Callable[..., Any] | None:
    """A function that computes what the equation does, if a chain cannot hold it as it is."""
    primitive, params = equation.primitive, equation.params
    if primitive.name in builtins.NAMES:
        return builtins.in_canonical_form(equation)
    if primitive.name in sparse.NAMES:
        return sparse.as_gathers(equation)
    if primitive is guard_p and not params["active"]:
        return lambda x, *_: x
    if primitive not in (edge_p, scatter_p) or any(
        is_on_several_devices(x.aval) for x in equation.invars
    ):
        return None
    if primitive is edge_p:
        return (
            partial(_edge_program_apart, params["program"]) if params["program"].is_static else None
        )
    dtype = aval_of(equation.invars[0]).dtype
    if params["reduction"] is SUB and is_inexact(dtype):
        return lambda table, updates, indices: scatter(
            table, -updates, indices, params["indexing"], ADD
        )
    return (
        partial(_mean_apart, **params)
        if params["reduction"] is MEAN and is_inexact(dtype)
        else None
    )


def _mean_apart(
    table: jax.Array, updates: jax.Array, indices: jax.Array, *, include_self: bool, **params: Any
) -> jax.Array:
    indexing = params["indexing"]
    layout = Layout.of(indexing, table.shape, updates.shape, indices.shape)
    total = scatter(widen(table), widen(updates), indices, indexing, ADD)
    return _divided(total, count(indices, layout, indexing) + int(include_self)).astype(table.dtype)


def _divided(total: jax.Array, counts: jax.Array) -> jax.Array:
    return exact_quotient(total, jax.numpy.maximum(counts, 1))


def _edge_program_apart(program: Program, *operands: jax.Array) -> list[jax.Array]:
    write = program.writes[0]
    if step := simplified(program):
        return step(program, *operands)
    if write.reduction is not MEAN:
        return compose(program, *operands)
    total = write.replace(reduction=ADD, dtype=arithmetic_dtype(write.dtype))
    (result,) = run(program.replace(writes=(total,)), operands)
    counts = count_edges(Edges.of_program(program, operands), write.index or 0, result)
    return [_divided(result, counts).astype(write.dtype)]
