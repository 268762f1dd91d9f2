"""Cuts chains into stages: the passes over their edges.

A stage ends in reductions, or in rows that must be stored. What needs one of those waits for a
later *level*, and computes again whatever other rows it needs. So a softmax takes three stages.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jaxscatter._accelerate.chains import Chains
from jaxscatter._accelerate.exact import compared_rows
from jaxscatter._jaxprs import aval_of
from jaxscatter._meshes import splits

# Where rows pass from layer to layer, each stage would run all the earlier layers again. So a row
# is stored if it takes matrix products of more levels than this. A gradient of a gradient has four.
_MOST_PRODUCT_LEVELS = 4
_SMALLEST_MATRIX_SIDE = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """`equations` give `results`, in rows of which there are `edges`."""

    equations: list[JaxprEqn]
    results: list[Var]
    edges: int


class Schedule:
    """The order in which to run a jaxpr's equations and stages.

    Attributes:
      exact: the rows that are stored because they are compared with a copy of themselves.
      checkpoints: the rows that are stored only because computing them again would cost too much.
    """

    def __init__(self, chains: Chains):
        self.chains = chains
        self.exact = compared_rows(chains, chains.is_stored, chains.outputs)
        self.level: dict[JaxprEqn, int] = {}
        for equation in chains.equations:
            each = (self._ready(equation, slot) for slot in range(len(equation.invars)))
            self.level[equation] = max(each, default=0)
        self.checkpoints: set[Var] = set()
        while crossing := self._costliest_crossing():
            self.checkpoints.add(crossing)
        if self.checkpoints:
            self.exact |= compared_rows(chains, self.is_stored, chains.outputs)

    def is_stored(self, x: Var) -> bool:
        return x in self.exact or x in self.checkpoints or self.chains.is_stored(x)

    def __iter__(self) -> Iterator[JaxprEqn | Stage]:
        chains, component = self.chains, self._components()
        for level in sorted(set(self.level.values())):
            here = [x for x in chains.equations if self.level[x] == level]
            yield from (x for x in here if x not in chains.links)
            groups: dict[Hashable, list[Var]] = {}
            for equation in (x for x in here if x in chains.links):
                for x in filter(self.is_stored, equation.outvars):
                    groups.setdefault((component[equation], self._placing(equation)), []).append(x)
            yield from (self._stage(results, level) for results in groups.values())

    def _ready(self, equation: JaxprEqn, slot: int) -> int:
        """The first level at which an operand can be used."""
        x = equation.invars[slot]
        maker = self.chains.maker.get(x) if isinstance(x, Var) else None
        if maker is None:
            return 0
        is_row_by_row = self.chains.follows(equation, slot) and x not in self.exact
        return self.level[maker] + (maker in self.chains.links and not is_row_by_row)

    def _sources(self, equation: JaxprEqn, level: int) -> list[Var]:
        """The operands whose rows a stage at `level` computes for itself."""
        rows = [
            x
            for n, x in enumerate(equation.invars)
            if isinstance(x, Var) and self.chains.follows(equation, n)
        ]
        return [
            x for x in rows if self.level[self.chains.maker[x]] == level or not self.is_stored(x)
        ]

    def _upstream(self, last: list[JaxprEqn], level: int) -> list[JaxprEqn]:
        found, waiting = set(last), list(last)
        while waiting:
            makers = {self.chains.maker[x] for x in self._sources(waiting.pop(), level)} - found
            found |= makers
            waiting += makers
        return sorted(found, key=self._places.__getitem__)

    @functools.cached_property
    def _places(self) -> dict[JaxprEqn, int]:
        return {equation: place for place, equation in enumerate(self.chains.equations)}

    def _stage(self, results: list[Var], level: int) -> Stage:
        equations = self._upstream([self.chains.maker[x] for x in results], level)
        lengths = [
            aval.shape[axis] for equation in equations for aval, axis in self._rows(equation)
        ]
        return Stage(equations, results, math.gcd(*lengths))

    def _rows(self, equation: JaxprEqn) -> list[tuple[Any, int]]:
        link = self.chains.links[equation]
        atoms = zip((*equation.invars, *equation.outvars), link.inputs + link.outputs, strict=True)
        return [(aval_of(x), axis) for x, axis in atoms if axis is not None]

    def _placing(self, equation: JaxprEqn) -> Hashable:
        """The results of one stage are split alike, and vary over the same axes of `shard_map`."""
        names = frozenset(
            name for aval, axis in self._rows(equation) for name in splits(aval)[axis]
        )
        return names, aval_of(equation.outvars[0]).manual_axis_type.varying

    def _components(self) -> dict[JaxprEqn, JaxprEqn]:
        """For each operation in a chain, the first one that it is joined to."""
        chains, first = self.chains, {}
        for start in chains.links:
            waiting = [start]
            while waiting:
                if (equation := waiting.pop()) not in first:
                    first[equation] = start
                    uses = [(equation, slot) for slot in range(len(equation.invars))]
                    uses += [use for x in equation.outvars for use in chains.users[x]]
                    for user, slot in (use for use in uses if chains.follows(*use)):
                        waiting += [user, chains.maker[user.invars[slot]]]  # type: ignore[index]
        return first

    def _costliest_crossing(self) -> Var | None:
        """The row to store for the first product that has too many levels of others behind it."""
        chains = self.chains
        behind: dict[JaxprEqn, set[int]] = {}
        for equation in (x for x in chains.equations if x in chains.links):
            level = self.level[equation]
            levels = {n for x in self._sources(equation, level) for n in behind[chains.maker[x]]}
            if self._multiplies_matrix(equation):
                if len(levels | {level}) > _MOST_PRODUCT_LEVELS:
                    here = (x for x in self._upstream([equation], level) if self.level[x] == level)
                    rows = (x for step in here for x in self._sources(step, level))
                    earlier = [x for x in rows if self.level[chains.maker[x]] < level]
                    return max(earlier, key=lambda x: len(behind[chains.maker[x]]))
                levels.add(level)
            behind[equation] = levels
        return None

    def _multiplies_matrix(self, equation: JaxprEqn) -> bool:
        link = self.chains.links[equation]
        if equation.primitive.name != "dot_general" or None not in link.inputs:
            return False
        shape = aval_of(equation.invars[link.inputs.index(None)]).shape
        return sum(size >= _SMALLEST_MATRIX_SIDE for size in shape) >= 2
