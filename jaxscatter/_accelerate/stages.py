"""Cuts chains into stages: the passes over their edges.

A stage ends in reductions, or in rows that must be stored. What needs one of those waits for a
later *level*, and computes again whatever other rows it needs. So a softmax takes three stages.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxscatter._accelerate import axes
from jaxscatter._accelerate.chains import Chains
from jaxscatter._accelerate.exact import compared_rows
from jaxscatter._accelerate.importer import imported
from jaxscatter._jaxprs import Atom, aval_of, variables
from jaxscatter._meshes import splits
from jaxscatter._primitives.definitions import gather_p

# Where rows pass from layer to layer, each stage would run all the earlier layers again. So a row
# is stored if it takes work of more levels than a gradient of a gradient of one layer does.
_MOST_PRODUCT_LEVELS, _MOST_LEVELS = 4, 10
_LEVELS_IN_A_RECURRENCE = 3  # the limit for a chain that has more than one layer could
_SMALLEST_MATRIX_SIDE = 8
_LONGEST_SUMMARY, _SHORTEST_SUMMED_ROW = 16, 32  # numbers
_SHRINKAGE = 8  # the fewest numbers that go into each one of a summary
_MOST_LOOKUPS = 50  # each by the last one's result. XLA's compiler overflows its stack on hundreds.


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
      summaries: the short rows that are stored because several stages would sum long ones for them.
    """

    def __init__(self, chains: Chains):
        self.chains = chains
        self.exact = compared_rows(chains, chains.is_stored, chains.outputs)
        self.checkpoints = _breaks_between_lookups(chains)
        self.summaries: set[Var] = set()
        self._awaited = self.exact | self.checkpoints
        self.level: dict[JaxprEqn, int] = {}
        for equation in chains.equations:
            each = (self._ready(equation, slot) for slot in range(len(equation.invars)))
            self.level[equation] = max(each, default=0)
        self._component = self._components()
        self._limit(self._multiplies_matrix, _MOST_PRODUCT_LEVELS)
        deep = {self._component[x] for x, depth in self._depths(_is_work) if depth > _MOST_LEVELS}
        self._limit(lambda x: self._component[x] in deep and _is_work(x), _LEVELS_IN_A_RECURRENCE)
        if self.checkpoints:
            self.exact |= compared_rows(chains, self.is_stored, chains.outputs)

    def is_stored(self, x: Var) -> bool:
        is_kept = x in self.exact or x in self.checkpoints or x in self.summaries
        return is_kept or self.chains.is_stored(x)

    def keep_summaries(self) -> None:
        """Such as attention's logits, which each pass of a softmax and of its gradient needs."""
        chains = self.chains
        levels: dict[Var, set[int]] = collections.defaultdict(set)  # of the stages that need it
        for equation in (x for x in reversed(chains.equations) if x in chains.links):
            first = equation.outvars[0]
            if len(levels[first]) > 1 and not self.is_stored(first) and self._summarises(equation):
                self.summaries.add(first)
            each = (
                {self.level[equation]} if self.is_stored(x) else levels[x] for x in equation.outvars
            )
            own = set[int]().union(*each)
            for x in variables(equation.invars):
                levels[x] |= own
        if self.summaries:
            self.exact |= compared_rows(chains, self.is_stored, chains.outputs)

    def _summarises(self, equation: JaxprEqn) -> bool:
        if equation.primitive.name not in axes.REDUCTIONS:
            return False
        *inputs, (result, axis) = self._rows(equation)
        longest = max(aval.size for aval, _ in inputs)
        entries = result.shape[axis]
        is_short = result.size <= _LONGEST_SUMMARY * entries
        return is_short and longest >= max(_SHORTEST_SUMMED_ROW * entries, _SHRINKAGE * result.size)

    def __iter__(self) -> Iterator[JaxprEqn | Stage]:
        chains, component = self.chains, self._component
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
        is_row_by_row = self.chains.follows(equation, slot) and x not in self._awaited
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

    def _depths(self, counts: Callable[[JaxprEqn], bool]) -> Iterator[tuple[JaxprEqn, int]]:
        """For each operation, the most levels with one that `counts` on any way to it."""
        chains = self.chains
        ways: dict[JaxprEqn, tuple[int, int]] = {}  # the depth, and minus the last level counted
        for equation in (x for x in chains.equations if x in chains.links):
            level = self.level[equation]
            before = [(0, 1), *(ways[chains.maker[x]] for x in self._sources(equation, level))]
            if counts(equation):
                before = [(depth + (last != -level), -level) for depth, last in before]
            ways[equation] = max(before)
            yield equation, ways[equation][0]

    def _limit(self, counts: Callable[[JaxprEqn], bool], most: int) -> None:
        """Stores deep rows from earlier levels, until no operation is deeper than `most`."""
        while True:
            depths: dict[JaxprEqn, int] = {}
            for equation, depth in self._depths(counts):
                depths[equation] = depth
                if depth > most:
                    break
            else:
                return
            level, maker = self.level[equation], self.chains.maker
            here = (x for x in self._upstream([equation], level) if self.level[x] == level)
            rows = (x for step in here for x in self._sources(step, level))
            earlier = [x for x in rows if self.level[maker[x]] < level]
            self.checkpoints.add(max(earlier, key=lambda x: depths[maker[x]]))

    def _multiplies_matrix(self, equation: JaxprEqn) -> bool:
        link = self.chains.links[equation]
        if equation.primitive.name != "dot_general" or None not in link.inputs:
            return False
        shape = aval_of(equation.invars[link.inputs.index(None)]).shape
        return sum(size >= _SMALLEST_MATRIX_SIDE for size in shape) >= 2


def _breaks_between_lookups(chains: Chains) -> set[Var]:
    depths: dict[Var, int] = {}
    breaks: set[Var] = set()
    for equation in (x for x in chains.equations if x in chains.links):
        depth = max((depths.get(x, 0) for x in variables(equation.invars)), default=0)
        depth += equation.primitive is gather_p
        breaks.update(equation.outvars if depth == _MOST_LOOKUPS else ())
        depths.update(
            dict.fromkeys(equation.outvars, depth % _MOST_LOOKUPS)
            if not chains.links[equation].reduces
            else {}
        )
    return breaks


def _is_work(equation: JaxprEqn) -> bool:
    """The cotangents of many layers are added up in turn, but that repeats none of them."""
    return equation.primitive.name != "add_any"


def unstored_rows(
    jaxpr: Jaxpr, results: Sequence[Atom], opens: Callable[[JaxprEqn], bool]
) -> set[Var]:
    """The values that chains can make row by row, if the calls that `opens` picks are inlined."""
    simple, names = imported(jaxpr, opens)
    schedule = Schedule(Chains(simple, (names.get(x, x) for x in variables(results))))
    made = (x for equation in jaxpr.eqns for x in equation.outvars)
    return {x for x in made if isinstance(own := names[x], Var) and not schedule.is_stored(own)}
