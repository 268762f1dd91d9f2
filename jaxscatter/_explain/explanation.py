"""What `explain` returns."""

import dataclasses
import inspect
import textwrap
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax

from jaxscatter._accelerate.fusion import PLANS
from jaxscatter._explain import chart, diagram, fusion, selection, svg, text, wording
from jaxscatter._explain.distribution import Distribution
from jaxscatter._explain.routes import Route
from jaxscatter._explain.tracing import Program
from jaxscatter._lowering.backends import tiled
from jaxscatter._lowering.target import Choice
from jaxscatter._ops.values import is_traced


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """One call: the routes of its indices, remarks on them, and the choices of implementation."""

    routes: list[Route]
    remarks: list[str]
    choices: list[Choice]
    title: str

    @classmethod
    def of(cls, function: Callable[..., Any], args: Any, kwargs: Any) -> Explanation:
        while isinstance(function, partial):
            args, kwargs = (*function.args, *args), function.keywords | kwargs
            function = function.func
        _check(function, args, kwargs)
        name = wording.printable(str(getattr(function, "__name__", type(function).__name__)))
        program, remarks = _trace(function, args, kwargs)

        with PLANS.recorded() as plans, tiled.OUTCOMES.recorded() as outcomes:
            choices = program.choices()
        if plans:
            return cls(
                [], remarks + fusion.report(plans, dict(outcomes)), [], f"{name} under accelerate"
            )

        if selection.is_public(function):
            routes = program.inspect(partial(selection.of_public_call, function, args, kwargs))
        else:
            routes = _as_steps(name, program.inspect(selection.of_any_call))
        if hidden := program.hidden_by():
            remarks.append(
                f"{name} has steps inside {' and '.join(hidden)}, which are not shown. To see "
                "them, explain the function that is passed to it."
            )
        elif not routes:
            raise ValueError(
                f"explain: {name} makes no scatter or gather of jaxscatter's with these arguments. "
                "Pass a function that does, as in explain(js.segment_sum, data, segment_ids). "
                "JAX's own are shown only under js.accelerate."
            )
        return cls(routes, remarks, choices, "; ".join(route.title for route in routes))

    @cached_property
    def distributions(self) -> list[list[Distribution]]:
        """For each end of each route."""
        return [list(map(Distribution.of, route.ends)) for route in self.routes]

    def svg(self) -> str:
        """The picture, as a document that needs nothing else."""
        sections = []
        for route, spreads in zip(self.routes, self.distributions, strict=True):
            parts = [svg.heading(route.title), svg.paragraph(wording.summary(route, spreads[0]))]
            if route.is_small:
                parts.append(diagram.draw(route))
            for end, spread in enumerate([] if route.is_small else spreads):
                parts.append(svg.paragraph(wording.load_summary(route, end, spread)))
                parts.append(chart.draw(route, end, spread))
            sections.append(svg.stack(parts, 8))
        sections.append(svg.stack(map(svg.paragraph, self._closing()), 4))
        return svg.document(svg.stack(sections, 16), self.title)

    def __repr__(self) -> str:
        lines = []
        for route, spreads in zip(self.routes, self.distributions, strict=True):
            lines += [route.title, _wrapped(wording.summary(route, spreads[0]))]
            if route.is_small:
                lines += text.table(route)
            for end, spread in enumerate([] if route.is_small else spreads):
                lines.append(_wrapped(wording.load_summary(route, end, spread)))
                lines += text.charts(route, end, spread)
        return "\n".join(filter(None, [*lines, *map(_wrapped, self._closing())]))

    def _repr_svg_(self) -> str:
        return self.svg()

    def _closing(self) -> list[str]:
        return self.remarks + wording.implementations(self.choices)


_wrapped = partial(textwrap.fill, width=100)


def _as_steps(name: str, routes: list[Route]) -> list[Route]:
    labels = [f"{name}, step {n + 1}" for n in range(len(routes))] if len(routes) > 1 else [name]
    return [
        dataclasses.replace(route, title=f"{label}: {route.title}")
        for label, route in zip(labels, routes, strict=False)
    ]


def _check(function: Any, args: Any, kwargs: Any) -> None:
    if not callable(function):
        raise TypeError(
            f"explain: function must be callable, but is a {type(function).__name__}. Pass the "
            "function and then its arguments, as in explain(js.segment_sum, data, segment_ids)."
        )
    # A list of a million numbers is not worth searching.
    leaves = jax.tree.leaves((args, kwargs), is_leaf=lambda x: isinstance(x, list) and len(x) > 99)
    if any(map(is_traced, leaves)):
        raise TypeError(
            "explain: the arguments are traced, but their values are needed. Call explain outside "
            "jit, grad and vmap, and pass it the transformed function."
        )


def _trace(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Program, list[str]]:
    """Concrete arguments get an eager call's checks. A refused index becomes a remark."""
    try:
        return Program.trace(lambda: function(*args, **kwargs)), []
    except IndexError as error:
        refused = error
    refusal = f"This call raises IndexError: {refused}"
    if not selection.is_public(function):
        try:
            program = Program.with_traced_indices(function, args, kwargs)
        except Exception:  # it needs concrete indices, and the caller never asked to trace them
            raise refused from None
        return program, [refusal, "It is shown as it runs where it cannot raise, as on a GPU."]
    # By name, since `mode` can be positional in the functions that mirror `jax.ops`.
    named = dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs
    program = Program.trace(lambda: function(**named | {"mode": "drop"}))
    return program, [refusal, 'It is shown as it runs with mode="drop".']
