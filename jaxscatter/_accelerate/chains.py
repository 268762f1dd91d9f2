"""Finds the chains of an imported jaxpr: the operations that work on each edge's row alone.

A chain starts at a gather or a scatter, and spreads both ways. The edge axis is followed through
each operation by `axes`, and never guessed from a length.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxscatter._accelerate import axes
from jaxscatter._accelerate.importer import is_repeat
from jaxscatter._dtypes import has_nan, is_inexact, kind
from jaxscatter._jaxprs import Atom, aval_of, variables
from jaxscatter._meshes import is_automatic, splits
from jaxscatter._primitives.definitions import gather_p, scatter_p
from jaxscatter._reductions import ADD, MAX, MIN, MUL, UPDATE

_WIDE_ROW = 16  # numbers
_LARGEST_ROW = 1 << 16  # a larger one, such as a whole sequence, would leave a block too few edges
_WIDEST_GROWTH = 16
_EXACT_ON_FLOATS = ("add", "convert_element_type", "eq", "mul", "neg", "select_n", "sub")
_RANDOM = ("random_bits", "threefry2x32", "rng_bit_generator")


@dataclasses.dataclass(frozen=True)
class Link:
    """An operation's place in a chain: the edge axis of each operand, and of each result.

    An operand with none is shared by all the edges, and a result with none is reduced over them.
    """

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]

    @property
    def reduces(self) -> bool:
        return self.outputs[0] is None


class Chains:
    """The chains of a jaxpr, of which `results` are needed whole.

    Attributes:
      links: the operations that are in a chain.
      axis: the edge axis of each of their results that has one.
      constants: the single numbers that follow exactly from literals, and their equations.
    """

    def __init__(self, jaxpr: Jaxpr, results: Iterable[Atom]):
        self.equations, self.results = jaxpr.eqns, set(variables(results))
        self.outputs = jaxpr.outvars
        self.links: dict[JaxprEqn, Link] = {}
        self.axis: dict[Var, int] = {}
        self.maker = {x: equation for equation in jaxpr.eqns for x in equation.outvars}
        self.users: dict[Var, list[tuple[JaxprEqn, int]]] = collections.defaultdict(list)
        for equation in jaxpr.eqns:
            for slot, x in enumerate(equation.invars):
                if isinstance(x, Var):
                    self.users[x].append((equation, slot))
        self._labels = {equation: axes.labels(equation) for equation in jaxpr.eqns}
        self._dense: set[tuple[Var, int]] = set()
        self._random: set[Var] = set()
        self.constants: dict[Var, JaxprEqn] = {}
        for equation in filter(_is_exact_on_scalars, jaxpr.eqns):
            if all(x in self.constants for x in variables(equation.invars)):
                self.constants[equation.outvars[0]] = equation
        self._classify(jaxpr)
        for seed in (gather_p, scatter_p):
            while self._spread_forward(seed) | self._spread_backward():
                pass
        for equation in reversed(self.equations):  # XLA fuses a broadcast into any user
            if (
                equation in self.links
                and is_repeat(equation)
                and self.is_stored(equation.outvars[0])
            ):
                del self.links[equation], self.axis[equation.outvars[0]]

    def follows(self, equation: JaxprEqn, slot: int) -> bool:
        """Whether an operand can come row by row from the chain that makes it."""
        x, link = equation.invars[slot], self.links.get(equation)
        return (
            isinstance(x, Var)
            and x in self.axis
            and link is not None
            and link.inputs[slot] == self.axis[x]
        )

    def is_stored(self, x: Var) -> bool:
        """Whether anything needs all of it at once."""
        is_followed = all(self.follows(*use) for use in self.users[x])
        return x not in self.axis or x in self.results or not is_followed

    def _classify(self, jaxpr: Jaxpr) -> None:
        """Finds the values that a chain stays away from.

        A *dense* axis has wide rows that descend from a mixing of rows, as after attention or a
        scatter. Those are stored anyway, so running the layers on them again would gain nothing.
        Random bits are larger than the mask that is made from them.
        """
        from_data = {x for x in (*jaxpr.constvars, *jaxpr.invars) if _is_float(x)}
        for equation in self.equations:
            inputs, labels = variables(equation.invars), self._labels[equation]
            if not from_data.isdisjoint(inputs):
                from_data.update(equation.outvars)
            elif equation.primitive.name in _RANDOM or not self._random.isdisjoint(inputs):
                self._random.update(() if is_repeat(equation) else equation.outvars)
            for slot, x in enumerate(equation.outvars, len(equation.invars)):
                for axis in range(len(getattr(x.aval, "shape", ())) if x in from_data else 0):
                    if labels is None or labels[slot][axis] is None:
                        is_dense = _is_wide(x, axis)
                    else:
                        is_dense = self._reads_dense(equation, self._along(equation, slot, axis))
                    if is_dense:
                        self._dense.add((x, axis))

    def _reads_dense(self, equation: JaxprEqn, link: Link) -> bool:
        """Dense rows do no harm where they are only a small part of the work."""
        atoms = zip((*equation.invars, *equation.outvars), link.inputs + link.outputs, strict=True)
        largest = max(aval_of(x).size for x, axis in atoms if axis is not None)
        if equation.primitive.name == "dot_general" and self._pairs_edges(equation, link):
            return True
        # A product may widen dense rows, as in a transformer, and is still dense work.
        most = _WIDEST_GROWTH if equation.primitive.name == "dot_general" else 2
        return any(
            isinstance(x, Var) and (x, axis) in self._dense and most * aval_of(x).size > largest
            for x, axis in zip(equation.invars, link.inputs, strict=True)
        )

    def _pairs_edges(self, equation: JaxprEqn, link: Link) -> bool:
        """Whether a product meets each edge with as many computed rows, as attention does."""
        pairs = list(zip(equation.invars, link.inputs, strict=True))
        lengths = {aval_of(x).shape[axis] for x, axis in pairs if axis is not None}
        shared = variables(x for x, axis in pairs if axis is None)
        return any(x in self.maker and not lengths.isdisjoint(aval_of(x).shape) for x in shared)

    def _along(self, equation: JaxprEqn, slot: int, axis: int) -> Link:
        labels: Any = self._labels[equation]
        label = labels[slot][axis]
        found = tuple(list(own).index(label) if label in own else None for own in labels)
        return Link(found[: len(equation.invars)], found[len(equation.invars) :])

    def _link(self, equation: JaxprEqn, slot: int, axis: int) -> Link | None:
        """The link in which an axis of an operand or result is the edge axis, if it can be."""
        labels = self._labels[equation]
        if labels is None or labels[slot][axis] is None:
            return None
        link = self._along(equation, slot, axis)
        return (
            link
            if _can_run_on_rows(equation, link) and not self._reads_dense(equation, link)
            else None
        )

    def _join(self, equation: JaxprEqn, link: Link | None) -> bool:
        if link is not None:
            self.links[equation] = link
            self.axis |= {
                x: n for x, n in zip(equation.outvars, link.outputs, strict=True) if n is not None
            }
        return link is not None

    def _spread_forward(self, seed: Any) -> bool:
        grew = False
        for equation in self.equations:
            if equation in self.links:
                continue
            inputs = [
                (n, x)
                for n, x in enumerate(equation.invars)
                if isinstance(x, Var) and x in self.axis
            ]
            inputs.sort(key=lambda pair: -aval_of(pair[1]).size)
            link = next(
                filter(None, (self._link(equation, n, self.axis[x]) for n, x in inputs)), None
            )
            if link is None and equation.primitive in (gather_p, seed):
                link = self._start(equation)
            grew |= self._join(equation, link)
        return grew

    def _start(self, equation: JaxprEqn) -> Link | None:
        """Along the longest update axis, unless the call only picks a few entries of many rows."""
        slot, indexing = 2 if equation.primitive is gather_p else 1, equation.params["indexing"]
        shape = aval_of((*equation.invars, *equation.outvars)[slot]).shape
        if self._labels[equation] is None:
            return None
        axis = max(
            range(indexing.outer, len(shape) - indexing.inner), key=shape.__getitem__, default=None
        )
        return (
            None
            if axis is None or shape[axis] ** 2 < max(shape)
            else self._link(equation, slot, axis)
        )

    def _spread_backward(self) -> bool:
        grew = False
        for equation in reversed(self.equations):
            if equation in self.links or not self._random.isdisjoint(equation.outvars):
                continue
            wanted = (
                (slot, self.links[user].inputs[place])
                for slot, x in enumerate(equation.outvars, len(equation.invars))
                for user, place in self.users[x]
                if user in self.links
            )
            slot, axis = next(
                ((slot, axis) for slot, axis in wanted if axis is not None), (0, None)
            )
            link = None if axis is None else self._link(equation, slot, axis)
            grew |= (
                link is not None
                and self._spares_storing(equation, link)
                and self._join(equation, link)
            )
        return grew

    def _spares_storing(self, equation: JaxprEqn, link: Link) -> bool:
        for x, axis in zip(equation.outvars, link.outputs, strict=True):
            if axis is None or x in self.results:
                return False
            for user, slot in self.users[x]:
                own = self.links.get(user) or self._link(user, slot, axis)
                if own is None or own.inputs[slot] != axis:
                    return False
        return True


def _is_exact_on_scalars(equation: JaxprEqn) -> bool:
    """A float that a loop computed for itself could differ from XLA's, and be compared with it."""
    name, avals = equation.primitive.name, [*map(aval_of, (*equation.invars, *equation.outvars))]
    if name not in axes.ELEMENTWISE or name == "pvary" or any(x.shape for x in avals):
        return False
    floats = ("float32", "float64") if name in _EXACT_ON_FLOATS else ()
    return all(kind(x.dtype) in ("bool", "integer") or x.dtype.name in floats for x in avals)


def _is_float(x: Var) -> bool:
    return hasattr(x.aval, "dtype") and is_inexact(x.aval.dtype)


def _is_wide(x: Var, axis: int) -> bool:
    shape = aval_of(x).shape
    return (
        all(isinstance(size, int) for size in shape) and aval_of(x).size >= _WIDE_ROW * shape[axis]
    )


def _can_run_on_rows(equation: JaxprEqn, link: Link) -> bool:
    """Only the edge axis may be split, and only explicitly, or a block would need collectives."""
    is_split = False
    for x, axis in zip(
        (*equation.invars, *equation.outvars), link.inputs + link.outputs, strict=True
    ):
        aval = aval_of(x)
        spec, own = aval.sharding.spec, splits(aval)
        if kind(aval.dtype) in ("key", "other") or spec.reduced or spec.unreduced:
            return False
        if is_automatic(aval) or any(names for n, names in enumerate(own) if n != axis):
            return False
        if axis is not None and (aval.shape[axis] == 1 or not isinstance(x, Var)):
            return False
        if axis is not None and aval.size > _LARGEST_ROW * aval.shape[axis]:
            return False
        is_split |= any(own)
    if not link.reduces:
        return True
    if equation.primitive is not scatter_p:
        has_algorithm = not isinstance(equation.params.get("precision"), tuple | None)
        return kind(aval.dtype) in axes.REDUCTIONS[equation.primitive.name][1] and not has_algorithm
    reduction, indexing = equation.params["reduction"], equation.params["indexing"]
    earlier = aval_of(equation.invars[1]).shape[indexing.outer : link.inputs[1]]
    if reduction is UPDATE and not indexing.lenient and math.prod(earlier) > 1:
        return False  # the last update in row-major order must win, and blocks go by edges
    # Later blocks keep the mark of a bad index only if it is a NaN that they reduce with.
    loses_mark = indexing.check and (reduction is UPDATE or not has_nan(aval.dtype))
    return (
        reduction in ((ADD, MIN, MAX) if is_split else (ADD, MIN, MAX, MUL, UPDATE))
        and not loses_mark
    )
