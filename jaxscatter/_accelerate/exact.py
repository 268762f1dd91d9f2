"""Finds the rows that must have the same bits wherever they are used.

Rows that are computed again can be rounded differently, since XLA fuses a multiply with an add, or
picks a matrix product's algorithm, by what surrounds it. That is harmless until they are compared
with a copy from before. The gradient of a maximum does so to find the winner, and would find none.
"""

import collections
import itertools
from collections.abc import Callable, Sequence

from jax.extend.core import JaxprEqn, Var

from jaxscatter._accelerate import axes
from jaxscatter._accelerate.chains import Chains
from jaxscatter._dtypes import SAME_BITS, is_inexact, is_narrow_float
from jaxscatter._jaxprs import Atom, aval_of, variables
from jaxscatter._primitives.definitions import scatter_p

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to")
# These may pass an operand's number on unchanged. So may any operation that has no rule.
_PASSING = {
    *("abs", "clamp", "complex", "conj", "convert_element_type", "copy", "imag", "max", "min"),
    *("name", "neg", "pvary", "real", "select_n", "stop_gradient"),
}
_ROUNDING = {
    *(set(axes.ELEMENTWISE) - _PASSING),
    *("cumlogsumexp", "cumprod", "cumsum", "dot_general", "reduce_prod", "reduce_sum"),
}
_CORRECTLY_ROUNDED = ("add", "add_any", "sub", "mul")

# The rounded rows that a value may be a copy of, and whether it comes by way of a stored value.
_Origins = set[tuple[Var, bool]]


def compared_rows(
    chains: Chains, is_stored: Callable[[Var], bool], outputs: Sequence[Atom]
) -> set[Var]:
    """The rows to store. `outputs` may be compared with each other by whatever gets them."""
    origins: dict[Var, _Origins] = {}
    rounded: set[Var] = set()  # the rows that any arithmetic has gone into
    found: set[Var] = set()
    copies: dict[Var, list[Var]] = collections.defaultdict(list)  # the stored ones of each row

    def of(atoms: Sequence[Atom]) -> list[_Origins]:
        return [origins.get(x, set()) for x in variables(atoms)]

    def compare(atoms: Sequence[Atom]) -> None:
        every = set().union(*of(atoms))
        found.update(x for x, is_copy in every if is_copy and (x, False) in every)

    for equation in chains.equations:
        name, inputs = equation.primitive.name, equation.invars
        if name in _COMPARISONS:
            compare(inputs)
        if name == "name" and equation.params["name"] == SAME_BITS:
            found.update(x for x, _ in itertools.chain(*of(inputs)))
        has_rounded = any(x in rounded and not is_stored(x) for x in variables(inputs))
        for x in equation.outvars:
            if not (hasattr(x.aval, "dtype") and is_inexact(aval_of(x).dtype)):
                continue
            is_single = name in _CORRECTLY_ROUNDED and not has_rounded
            if not _rounds(equation):
                own = set(itertools.chain(*of(inputs)))
            elif x in chains.axis and (not is_single or is_narrow_float(aval_of(x).dtype)):
                own = {(x, False)}
            else:
                own = set()
            for row in {row for row, _ in own if is_stored(x)}:
                copies[row].append(x)
            origins[x] = {(row, is_copy or is_stored(x)) for row, is_copy in own}
            if has_rounded or _rounds(equation):
                rounded.add(x)
    compare(outputs)
    # Even within one stage, XLA may compute a row once to store it and once more to reduce it.
    for row, stored in copies.items():
        are_rows = {x in chains.axis for x in stored if chains.maker[x] in chains.links}
        found.update([row] if are_rows == {True, False} else [])
    return found


def _rounds(equation: JaxprEqn) -> bool:
    if equation.primitive is scatter_p:
        return bool(equation.params["reduction"].rounds)
    return equation.primitive.name in _ROUNDING
