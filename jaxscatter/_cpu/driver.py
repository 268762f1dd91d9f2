"""The FFI handler and its workers, in Numba. They run a plan and know nothing of scatters.

The calling thread works too, and never blocks: if helpers stay busy after it runs out of tasks,
it returns a future that the last of them completes. A helper that starts late finds no task and
touches nothing but the job, which is freed by whoever leaves it last.
"""

from typing import Any

from jaxscatter._cpu import abi
from jaxscatter._cpu.abi import API, EXTENSION, FRAME
from jaxscatter._cpu.formats import (
    AXIS,
    BUFFER,
    FIRST_NEST,
    LINKS,
    MOST_RESULTS,
    NEST,
    NOWHERE,
    PLAN,
    RESULT,
    SLAB,
    SLAB_RANK,
    TILE,
)
from jaxscatter._cpu.intrinsics import at, call, call_api, fetch_add, greater, lesser, stack_word

JOB = abi.words(
    "Job",
    "turns unfinished references next_slot workers rounds tasks grain slots slot_bytes plan "
    "links future set_available results",
)
_ARGUMENTS = JOB.results + MOST_RESULTS - RESULT - 1  # so that a negative source finds its result
_BUFFER_WORDS = len(BUFFER)
_DATA = abi.BUFFER.data
_ALIGNMENT = 128
_POLLS = 10_000  # for about as long as putting a thread to sleep and waking it would take
_PAGE = 4096
_HUGE_RESULT = 4 << 20
_MADV_HUGEPAGE = 14


def execute(frame: Any, links_address: int) -> int:
    extension = frame[FRAME.extension_start]
    if extension and at(extension)[EXTENSION.extension_base_type] & 0xFF == abi.METADATA_EXTENSION:
        metadata = at(at(extension)[EXTENSION.metadata])
        for offset, value in abi.HANDLER_METADATA:
            metadata[offset] = value
        return 0

    api, links, arguments = at(frame[FRAME.api]), at(links_address), at(frame[FRAME.args_args])
    count = frame[FRAME.args_size]
    plan_address = at(arguments[count - 1])[_DATA]
    plan = at(plan_address)
    batches = (plan[PLAN.tasks] - 1) // plan[PLAN.grain] + 1

    cell = stack_word()
    error, _ = call_api(api[API.ThreadPool_NumThreads], frame[FRAME.ctx], cell)
    if error:  # there is no pool
        call_api(api[API.Error_Destroy], error)
    workers = greater(1, lesser(at(cell)[0], batches))
    rounds = (batches - 1) // workers + 1

    header_bytes = 8 * (_ARGUMENTS + count + workers) + _ALIGNMENT
    slot_bytes = plan[PLAN.slab_bytes] + plan[PLAN.tile_bytes]
    address = call(links[LINKS.allocate], header_bytes + workers * slot_bytes)
    if not address:
        message = links[LINKS.out_of_memory]
        return call_api(api[API.Error_Create], message, abi.RESOURCE_EXHAUSTED)[0]

    job = at(address)
    job[JOB.next_slot] = 0
    job[JOB.turns] = _ARGUMENTS + count
    for number in range(workers):
        job[job[JOB.turns] + number] = 0
    job[JOB.unfinished] = rounds * workers + 1  # one is held until there is a future to complete
    job[JOB.workers], job[JOB.rounds] = workers, rounds
    job[JOB.references] = workers + 1
    job[JOB.tasks] = plan[PLAN.tasks]
    job[JOB.grain] = plan[PLAN.grain]
    job[JOB.slots] = (address + header_bytes) & -_ALIGNMENT
    job[JOB.slot_bytes] = slot_bytes
    job[JOB.plan] = plan_address
    job[JOB.links] = links_address
    job[JOB.set_available] = api[API.Future_SetAvailable]
    for number in range(count):
        job[_ARGUMENTS + number] = at(arguments[number])[_DATA]
    for number in range(frame[FRAME.rets_size]):
        result = at(at(frame[FRAME.rets_rets])[number])[_DATA]
        job[_ARGUMENTS + RESULT - number], size = result, plan[PLAN.result_bytes + number]
        if links[LINKS.advise] and size >= _HUGE_RESULT:
            # Faulting a fresh result in by small pages costs more than computing it.
            call(links[LINKS.advise], result & -_PAGE, size + result % _PAGE, _MADV_HUGEPAGE)
    job[_ARGUMENTS + NOWHERE] = 0
    if plan[PLAN.report]:
        at(job[_ARGUMENTS + plan[PLAN.report]])[0] = 0

    for _ in range(workers - 1):
        schedule = api[API.ThreadPool_Schedule]
        error, _ = call_api(schedule, frame[FRAME.ctx], links[LINKS.work], address)
        if error:
            call_api(api[API.Error_Destroy], error)
            fetch_add(job, JOB.references, -1)
    call(links[LINKS.work], address)

    polls = _POLLS
    while polls and fetch_add(job, JOB.unfinished, 0) > 1:
        polls -= 1
    if not polls:
        frame[FRAME.future] = job[JOB.future] = call_api(api[API.Future_Create], 0)[1]
        if fetch_add(job, JOB.unfinished, -1) == 1:
            call_api(job[JOB.set_available], job[JOB.future])
    if fetch_add(job, JOB.references, -1) == 1:
        call(links[LINKS.release], address)
    return 0


def work(address: int) -> int:
    """Runs the batches of this worker's own stretch of the tasks, and then helps with the others.

    That keeps workers apart. Two that met in a new huge page would both clear it.
    """
    job = at(address)
    links = at(job[JOB.links])
    worker, workers, rounds = fetch_add(job, JOB.next_slot, 1), job[JOB.workers], job[JOB.rounds]
    slot, emptied = job[JOB.slots] + worker * job[JOB.slot_bytes], 0
    while emptied < workers:
        stretch = (worker + emptied) % workers
        turn = fetch_add(job, job[JOB.turns] + stretch, 1)
        if turn >= rounds:
            emptied += 1
            continue
        first = (stretch * rounds + turn) * job[JOB.grain]
        for task in range(first, lesser(first + job[JOB.grain], job[JOB.tasks])):
            call(links[LINKS.run_task], job, slot, task)
        if fetch_add(job, JOB.unfinished, -1) == 1:
            call_api(job[JOB.set_available], job[JOB.future])
    if fetch_add(job, JOB.references, -1) == 1:
        call(links[LINKS.release], address)
    return 0


def run_task(job: Any, slot: int, task: int) -> int:
    plan, links, slab = at(job[JOB.plan]), at(job[JOB.links]), at(slot)
    nest_address = job[JOB.plan] + 8 * FIRST_NEST
    tile, lost = slot + plan[PLAN.slab_bytes], 0
    for number in range(plan[PLAN.nest_count]):
        nest = at(nest_address)
        nest_address += 8 * nest[NEST.length]
        buffers, rank = nest[NEST.buffer_count], nest[NEST.rank]
        axes, axis_words = NEST.sources + buffers, AXIS.moves + 2 * buffers
        addresses = nest[NEST.first_buffer] + BUFFER.address

        slabs_done = 0
        while True:
            for word in range(nest[NEST.slab_length]):
                slab[word] = nest[axes + rank * axis_words + word]
            slab[SLAB.task] = task
            for buffer in range(buffers):
                source = nest[NEST.sources + buffer]
                base = tile if source == TILE else job[_ARGUMENTS + source]
                slab[addresses + buffer * _BUFFER_WORDS] += base
            rest = slabs_done
            for depth in range(rank):
                axis = axes + (rank - 1 - depth) * axis_words
                block = task // nest[axis + AXIS.divisor] % nest[axis + AXIS.blocks]
                length = nest[axis + AXIS.block]
                if nest[axis + AXIS.bounds] < 0:
                    length = lesser(length, nest[axis + AXIS.size] - block * length)
                else:
                    bounds = at(tile + 8 * nest[axis + AXIS.bounds])
                    block, length = bounds[0], length * (bounds[1] - bounds[0])
                if length <= 0:
                    rest = 1
                    break
                element = 0
                if depth < SLAB_RANK:
                    slab[SLAB.width - depth] = length
                else:
                    element, rest = rest % length, rest // length
                for buffer in range(buffers):
                    move = axis + AXIS.moves + 2 * buffer
                    offset = element * nest[move] + block * nest[move + 1]
                    slab[addresses + buffer * _BUFFER_WORDS] += offset
            if rest:
                break
            lost |= call(links[LINKS.loops + number], slab)
            slabs_done += 1
    if lost and plan[PLAN.report]:
        fetch_add(at(job[_ARGUMENTS + plan[PLAN.report]]), 0, 1)
    return 0
