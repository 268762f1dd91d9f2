"""What `accelerate` did with a function: the stages that it fused, and the arrays it stores."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Var

from jaxscatter._accelerate import axes
from jaxscatter._accelerate.fusion import Plan, shards
from jaxscatter._accelerate.stages import Schedule, Stage
from jaxscatter._explain.wording import counted, printable
from jaxscatter._jaxprs import aval_of, constant_p
from jaxscatter._lowering.backends import blocks
from jaxscatter._primitives.definitions import gather_p, scatter_p
from jaxscatter._program.body import Body, bytes_of

type Outcomes = Mapping[tuple[Body, int], int | str]  # as in `tiled.OUTCOMES`

_MOST_LINES = 6  # of source, for one stage


def report(plans: Sequence[Plan], outcomes: Outcomes) -> list[str]:
    """A heading, a sentence for each fused stage, and one for each large array that is stored."""
    fused = [_fused(plan, stage, outcomes) for plan in plans for stage in plan.fused]
    stored = [sentence for plan in plans for sentence in _stored(plan)]
    budget = _bytes(plans[0].budget)
    heading = (
        f"accelerate runs {counted(len(fused), 'stage')} in blocks, with a budget of {budget}."
    )
    closing = (
        [] if stored else ["No array with a row for each edge is stored that is larger than that."]
    )
    return [heading, *fused, *stored, *closing]


def _fused(plan: Plan, stage: Stage, outcomes: Outcomes) -> str:
    own = plan.fused[stage]
    program, whole = own.program, blocks.temporary_bytes(own.program, own.avals)
    reads = sum(read.index is not None for read in program.reads)
    scatters = sum(write.index is not None for write in program.writes)
    totals = sum(write.index is None and write.reduction is not None for write in program.writes)
    work = {
        "gather": reads,
        "operation": len(program.body.jaxpr.eqns),
        "scatter": scatters,
        "total": totals,
    }
    parts = ", ".join(counted(count, name) for name, count in work.items() if count)
    lines = list(
        dict.fromkeys(_line(x) for x in stage.equations if x.primitive in (gather_p, scatter_p))
    )
    lines = lines or [_line(stage.equations[-1])]
    listed = ", ".join(lines[:_MOST_LINES]) + " and more" * (len(lines) > _MOST_LINES)
    block = min(blocks.block_length(program, own.avals), stage.edges // shards(stage))
    outcome = outcomes.get((program.body, stage.edges // shards(stage)), "it is split into shards")
    if outcome == stage.edges:
        how = f"A generated loop takes all its {stage.edges:,} edges"
    elif isinstance(outcome, int):
        how = f"A generated loop takes its {stage.edges:,} edges {outcome:,} at a time"
    else:
        how = f"XLA takes its {stage.edges:,} edges {block:,} at a time, because {outcome}"
    return f"Fused: {parts}, at {listed}. {how}. All their rows would take {_bytes(whole)}."


def _stored(plan: Plan) -> Iterator[str]:
    chains, reasons = plan.schedule.chains, {}
    for stage in (step for step in plan.steps if isinstance(step, Stage)):
        for equation in stage.equations:
            for x, axis in zip(equation.invars, chains.links[equation].inputs, strict=True):
                maker = chains.maker.get(x) if isinstance(x, Var) else None
                if (
                    axis is not None
                    and maker
                    and maker not in chains.links
                    and maker.primitive is not constant_p
                ):
                    reasons[x] = f"`{_name(maker)}` makes it outside the chain"
        made = (
            x
            for step in stage.equations
            if step.primitive.name not in axes.VIEWS
            for x in step.outvars
        )
        inner = [x for x in made if x in chains.axis and x not in stage.results]
        if stage in plan.declined and inner:
            largest = max(inner, key=_size)
            reasons[largest] = f"{plan.declined[stage]}, unless XLA fuses it"
        reasons |= {x: _why_needed(plan.schedule, x) for x in stage.results if x in chains.axis}
    for equation in (step for step in plan.steps if isinstance(step, JaxprEqn)):
        if equation.primitive.name in ("gather", gather_p.name):
            reasons[equation.outvars[0]] = (
                "its gather has windows or a sharded table, or is part of dense work"
            )
    for x, reason in reasons.items():
        if isinstance(x, Var) and _size(x) > plan.budget:
            aval = aval_of(x)
            yield (
                f"Stored: {aval.dtype}{list(aval.shape)}, {_bytes(_size(x))}, from "
                f"{_line(chains.maker[x])}, because {reason}."
            )


def _why_needed(schedule: Schedule, x: Var) -> str:
    chains = schedule.chains
    if x in schedule.exact:
        return "an extreme or a variance needs its exact bits again"
    if x in schedule.summaries:
        return "several stages need it, and it is far shorter than the rows that it sums"
    for user, slot in chains.users[x]:
        if chains.follows(user, slot):
            continue
        if slot == 0 and user.primitive in (gather_p, scatter_p):
            return f"it is indexed at {_line(user)}"
        does = (
            "mixes its rows, or joins them to dense ones"
            if axes.has_rule(user)
            else "cannot work on single rows"
        )
        return f"`{_name(user)}` at {_line(user)} {does}"
    if x in chains.results:
        return "it is a result, or is needed by a loop, a branch, an effect or a derivative"
    return "computing it again would repeat too many layers"


def _size(x: Var) -> int:
    size = bytes_of(x.aval)
    return size if isinstance(size, int) else 0


def _name(equation: JaxprEqn) -> str:
    return equation.primitive.name.removeprefix("jaxscatter_")


def _line(equation: JaxprEqn) -> str:
    found = re.match(r"(.*):(\d+):\d+ \(", source_info_util.summarize(equation.source_info))
    return f"{printable(os.path.basename(found[1]))}:{found[2]}" if found else "an unknown line"


def _bytes(size: int) -> str:
    unit = min(3, max(0, size.bit_length() - 1) // 10)
    return f"{size / 1024**unit:.4g} {('bytes', 'KiB', 'MiB', 'GiB')[unit]}"
