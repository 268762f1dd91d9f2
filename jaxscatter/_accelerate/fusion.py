"""The lowering of a region: each stage that gains by it becomes an edge program."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.interpreters import mlir

from jaxscatter import _jaxprs
from jaxscatter._accelerate import (
    axes,
    importer,
    joint_sums,
    products,
    regions,
    table_work,
    tall_products,
)
from jaxscatter._accelerate.chains import Chains
from jaxscatter._accelerate.programs import StageProgram
from jaxscatter._accelerate.stages import Schedule, Stage
from jaxscatter._jaxprs import Atom, aval_of
from jaxscatter._lowering import target
from jaxscatter._lowering.backends import blocks, tiled
from jaxscatter._lowering.logs import Log
from jaxscatter._lowering.pipeline import register
from jaxscatter._meshes import shard_count, splits
from jaxscatter._primitives.definitions import gather_p, scatter_p
from jaxscatter._program.body import bytes_of

CPU_BUDGET = 4 << 20  # so that a block's rows are still in the cache when they are used
ACCELERATOR_BUDGET = 256 << 20  # so that a block's kernels take far longer than their launches
# XLA runs a few long rows faster whole, unless they take many times the budget.
_LONG_ROW, _FEWEST_BLOCKS = 64 << 10, 8


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """How a region runs.

    Attributes:
      steps: its equations outside the chains and its stages, in order.
      fused: the stages that become edge programs.
      declined: why each of the others does not, as a clause that can follow "because".
    """

    jaxpr: Jaxpr
    schedule: Schedule
    budget: int
    steps: list[JaxprEqn | Stage]
    fused: dict[Stage, StageProgram]
    declined: dict[Stage, str]

    @classmethod
    def of(cls, jaxpr: Jaxpr, budget: int, obstacle: str | None) -> Plan:
        jaxpr, _ = importer.imported(jaxpr, regions.is_opened_to_fuse)
        if not obstacle:
            for rewrite in products.moved_to_tables, table_work.moved_to_tables, joint_sums.joined:
                jaxpr = rewrite(jaxpr, budget)
        schedule = Schedule(Chains(jaxpr, jaxpr.outvars))
        schedule.keep_summaries()
        steps, fused, declined = list(schedule), {}, {}
        for stage in (x for x in steps if isinstance(x, Stage)):
            if reason := obstacle or _why_no_gain(stage, schedule):
                declined[stage] = reason
                continue
            own = StageProgram(stage, schedule.chains, budget)
            size = blocks.temporary_bytes(own.program, own.avals) / shards(stage)
            if size <= budget:
                declined[stage] = "its chain is within the budget"
            elif (
                stage.edges < tiled.FEWEST_EDGES
                and _LONG_ROW * stage.edges < size < _FEWEST_BLOCKS * budget
            ):
                declined[stage] = "it has only a few blocks of long rows"
            else:
                fused[stage] = own
        return cls(jaxpr, schedule, budget, steps, fused, declined)

    def run(self, has_kernels: bool, *arrays: jax.Array) -> list[Any]:
        known: dict[Var, Any] = dict(zip(self.jaxpr.invars, arrays, strict=True))

        def read(x: Atom) -> Any:
            return known[x] if isinstance(x, Var) else x.val

        for step in self.steps:
            if isinstance(step, Stage) and step in self.fused:
                own, last = self.fused[step], step.equations[-1]
                with source_info_util.user_context(last.source_info.traceback), last.ctx.manager:
                    known.update(
                        zip(step.results, own([read(x) for x, _ in own.operands]), strict=True)
                    )
                continue
            for equation in step.equations if isinstance(step, Stage) else [step]:
                if not all(x in known for x in equation.outvars):
                    results = self._run_alone(has_kernels, equation, read)
                    known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, self.jaxpr.outvars))

    def _run_alone(self, has_kernels: bool, equation: JaxprEqn, read: Callable[[Atom], Any]) -> Any:
        if has_kernels and self.fused and (loop := tall_products.as_loop(equation, self.budget)):
            with equation.ctx.manager:
                return loop(*map(read, equation.invars))
        equation = regions.with_enclosed_bodies(self._as_jax_would(equation), self.budget)
        inputs = _jaxprs.variables(equation.invars)
        alone = self.jaxpr.replace(invars=inputs, eqns=[equation], outvars=equation.outvars)
        return jax.core.eval_jaxpr(alone, (), *map(read, inputs))

    def _as_jax_would(self, equation: JaxprEqn) -> JaxprEqn:
        """XLA fuses a gather into the arithmetic after it, where a kernel would store the rows."""
        if equation.primitive is not gather_p or not equation.params["indexing"].lenient:
            return equation
        users = [user.primitive.name for user, _ in self.schedule.chains.users[equation.outvars[0]]]
        if all(name in ("dot_general", scatter_p.name) or name in regions.BODIES for name in users):
            return equation
        indexing = equation.params["indexing"].replace(implementation="xla")
        return equation.replace(params=equation.params | {"indexing": indexing})


def shards(stage: Stage) -> int:
    avals = [aval_of(x) for equation in stage.equations for x in equation.invars]
    return max((shard_count(x.sharding.mesh, own) for x in avals for own in splits(x)), default=1)


def _why_no_gain(stage: Stage, schedule: Schedule) -> str | None:
    """Blocks are copied into a stored result, which pays only if they spare well over its size."""
    chains = schedule.chains
    if stage.edges == 1:
        return "its reshapes leave no edge axis"
    rows: set[Atom] = set(stage.results)  # those that are numbers, and not only indices
    for equation in reversed(stage.equations):
        if not rows.isdisjoint(equation.outvars):
            is_indexed = equation.primitive in (gather_p, scatter_p)
            rows.update(_jaxprs.variables(equation.invars[:-1] if is_indexed else equation.invars))
    made = (
        x for step in stage.equations if step.primitive.name not in axes.VIEWS for x in step.outvars
    )
    spared = sum(bytes_of(x.aval) for x in made if x in rows and not schedule.is_stored(x))
    if spared < _largest_avoidable_table(stage, chains):
        return "it touches little of a table that XLA may not have to compute whole"
    stored = sum(bytes_of(x.aval) for x in stage.results if x in chains.axis)
    if not any(x.primitive in (gather_p, scatter_p) for x in stage.equations):
        stored += sum(bytes_of(x.aval) for x in _given_rows(stage, chains))
    return (
        None
        if spared > 0 and spared >= 2 * stored
        else "blocks would spare little beside what is stored"
    )


def _given_rows(stage: Stage, chains: Chains) -> set[Var]:
    each = (zip(x.invars, chains.links[x].inputs, strict=True) for x in stage.equations)
    rows = _jaxprs.variables(x for pairs in each for x, axis in pairs if axis is not None)
    return set(rows).intersection(_jaxprs.free_variables(stage.equations))


def _largest_avoidable_table(stage: Stage, chains: Chains) -> int:
    """XLA can fuse a cast into a lookup, and add to a running total what starts from zeros."""
    indexed = (x for x in stage.equations if x.primitive in (gather_p, scatter_p))
    tables = _jaxprs.variables(x.invars[0] for x in indexed if chains.links[x].inputs[0] is None)
    makers = (chains.maker[x] for x in tables if x in chains.maker)
    fusible = (x for x in makers if x.primitive.name in axes.ELEMENTWISE or importer.is_repeat(x))
    return max((bytes_of(x.outvars[0].aval) for x in fusible), default=0)


PLANS = Log[Plan]()


def _lower(ctx: Any, *values: Any, jaxpr: Jaxpr, budget: int | None) -> Sequence[Any]:
    on_cpu = tuple(ctx.module_context.platforms) == ("cpu",)
    if budget is None:
        budget = CPU_BUDGET if on_cpu else ACCELERATOR_BUDGET
    meshes = [aval.sharding.mesh for aval in (*ctx.avals_out, *ctx.avals_in)]
    mesh = next((x for x in meshes if not x.empty), meshes[0])
    is_automatic = target.devices(ctx.module_context) > shard_count(mesh, mesh.explicit_axes)
    obstacle = (
        "XLA shards the program automatically, and would gather each block"
        if is_automatic
        else None
    )
    plan = Plan.of(jaxpr, budget, obstacle)
    PLANS.add(plan)

    def as_written(*arrays: jax.Array) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, (), *arrays)

    # With nothing fused, our gathers and scatters gain only by their CPU kernels.
    own = target.without_kernel(ctx, "")
    run = partial(plan.run, own.has_kernels) if plan.fused or own.ordered else as_written
    with jax.sharding.use_abstract_mesh(mesh):
        return mlir.lower_fun(run, multiple_results=True)(ctx, *values)


register(regions.region_p, _lower)
