"""Rows that a `scan` or `shard_map` saves for its backward pass, in a function with a gradient.

JAX has saved those before we see the function. Here the forward call saves what they are made from
instead, such as a table for each turn, and each call that reads them computes them again.
"""

import dataclasses
from collections.abc import Callable, Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxscatter import _jaxprs
from jaxscatter._accelerate import axes
from jaxscatter._accelerate.callers import Caller, Port, caller_of
from jaxscatter._accelerate.importer import is_repeat
from jaxscatter._jaxprs import Atom, variables
from jaxscatter._program.body import bytes_of

# From a body and the results that must be stored, to the values that need not be.
RowFinder = Callable[[Jaxpr, Sequence[Atom]], set[Var]]


def without_saved_rows(
    jaxpr: Jaxpr, opens: Callable[[JaxprEqn], bool], find_rows: RowFinder
) -> Jaxpr:
    callers = {n: own for n, x in enumerate(jaxpr.eqns) if (own := caller_of(x, opens))}
    plain = [
        x for n, equation in enumerate(jaxpr.eqns) if n not in callers for x in equation.invars
    ]
    changed: set[int] = set()
    for place in callers:
        maker, needed_whole = callers[place], set(variables([*plain, *jaxpr.outvars]))
        specs = {x.outer: x.spec for x in maker.parts_out}
        for user in callers.values():
            whole = [*user.shared, *user.carried_in]
            for x in (x for x in user.parts_in if isinstance(x.outer, Var)):
                whole += [x] * ((user.parting, x.spec) != (maker.parting, specs.get(x.outer)))
            needed_whole.update(variables(x.outer for x in whole))
        if remaking := _Remaking.of(maker, needed_whole, find_rows):
            for n, old in callers.items():
                callers[n] = remaking.in_maker(old) if n == place else remaking.in_user(old)
                changed.update([n] if callers[n] is not old else [])
    if not changed:
        return jaxpr
    each = (callers[n].equations(jaxpr) if n in changed else [x] for n, x in enumerate(jaxpr.eqns))
    return _jaxprs.inlined(jaxpr.replace(eqns=[x for own in each for x in own]), opens)


def _is_free(equation: JaxprEqn) -> bool:
    """Whether running it again costs less than saving its result."""
    is_scalar = all(
        getattr(x.aval, "shape", None) == () for x in (*equation.invars, *equation.outvars)
    )
    is_cast = equation.primitive.name == "pvary"
    return is_cast or is_repeat(equation) or (is_scalar and axes.has_rule(equation))


@dataclasses.dataclass(frozen=True)
class _Remaking:
    """How `steps` make the `rows` that one call saves, from values that it has or `saves` now."""

    rows: dict[Var, Var]
    steps: list[JaxprEqn]
    shared: list[Port]
    parts: list[Port]
    saves: list[Port]

    @classmethod
    def of(cls, maker: Caller, needed_whole: set[Var], find_rows: RowFinder) -> _Remaking | None:
        saved = [x for x in maker.parts_out if isinstance(x.inner, Var)]
        candidates = {x.outer: x.inner for x in saved if x.outer not in needed_whole}
        if not candidates:
            return None
        virtual = find_rows(
            maker.body, [x.inner for x in maker.outputs if x.outer not in candidates]
        )
        rows = {outer: x for outer, x in candidates.items() if x in virtual}
        stored = {x for step in maker.steps if not _is_free(step) for x in step.outvars} - virtual
        steps = _jaxprs.needed_for([x for x in maker.steps if not x.effects], rows.values(), stored)
        inputs = _jaxprs.free_variables(steps)
        shared = [x for x in maker.shared if x.inner in inputs]
        parts = list({x.inner: x for x in (*maker.parts_in, *saved) if x.inner in inputs}.values())
        missing = [x for x in inputs if all(x is not port.inner for port in (*shared, *parts))]
        sizes = [sum(bytes_of(x.aval) for x in each) for each in (missing, rows.values())]
        if not all(isinstance(size, int) for size in sizes) or sizes[0] >= sizes[1]:
            return None
        saves = [port for x in missing if (port := maker.new_output(x))]
        return cls(rows, steps, shared, parts, saves) if len(saves) == len(missing) else None

    def in_maker(self, maker: Caller) -> Caller:
        kept = [x for x in maker.parts_out if x.outer not in self.rows]
        return dataclasses.replace(maker, parts_out=[*kept, *self.saves])

    def in_user(self, user: Caller) -> Caller:
        read = [x for x in user.parts_in if isinstance(x.outer, Var) and x.outer in self.rows]
        if not read:
            return user
        given = [*self.shared, *self.parts, *self.saves]
        own = [x._replace(inner=Var(x.inner.aval)) for x in given]
        rows = [self.rows[x.outer] for x in read]
        making = user.body.replace(invars=[x.inner for x in given], eqns=self.steps, outvars=rows)
        call = self.steps[-1].replace(
            invars=[x.inner for x in own], outvars=[x.inner for x in read]
        )
        steps = [*_jaxprs.spliced(user.body, call, making), *user.steps]
        body = _jaxprs.inlined(user.body.replace(eqns=steps), lambda _: False)
        outputs = [x._replace(inner=new) for x, new in zip(user.outputs, body.outvars, strict=True)]
        return dataclasses.replace(
            user,
            steps=body.eqns,
            shared=[*user.shared, *own[: len(self.shared)]],
            parts_in=[*(x for x in user.parts_in if x not in read), *own[len(self.shared) :]],
            carried_out=outputs[: len(user.carried_out)],
            parts_out=outputs[len(user.carried_out) :],
        )
