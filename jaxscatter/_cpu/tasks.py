"""Kernels that are one function of a task's number and of the call's arrays."""

import dataclasses
import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from llvmlite import ir

from jaxscatter._cpu import cache, linker, schedule
from jaxscatter._cpu.arithmetic import POINTER, WORD
from jaxscatter._cpu.codegen import ENTRY
from jaxscatter._cpu.formats import BUFFER, NEST, RESULT, SLAB, TILE
from jaxscatter._cpu.nests import Buffer, Plan

_BATCHES_PER_THREAD = 32
_FIRST_BUFFER = SLAB.task + 1  # in the slab: the scratch memory, the arguments and the results

# Takes a builder, the task's number, the scratch memory and the arrays. Returns the scratch's size.
type Task = Callable[[ir.IRBuilder, ir.Value, ir.Value, list[ir.Value]], int]


@dataclasses.dataclass(frozen=True)
class _Nest:
    """Has no axes, so the driver calls its function once for each task."""

    source: str
    buffers: list[int]

    def encode(self) -> tuple[str, list[int]]:
        slab = [0] * (_FIRST_BUFFER + len(self.buffers) * len(BUFFER))
        words = [0] * NEST.sources + self.buffers + slab
        words[NEST.length], words[NEST.slab_length] = len(words), len(slab)
        words[NEST.buffer_count], words[NEST.first_buffer] = len(self.buffers), _FIRST_BUFFER
        return self.source, words


def plan(task: Task, key: Hashable, arguments: int, results: Sequence[Any], count: int) -> Plan:
    """Runs `count` tasks. The `repr` of `key` must tell what `task` emits from any other code."""

    def build() -> bytes:
        return json.dumps(_module(task, arguments + len(results))).encode()

    name = cache.digest(linker.build_key(), jax.__version__, repr(key))
    source, scratch_bytes = json.loads(cache.fetch(name, build))
    buffers = [Buffer(RESULT - n, x.dtype, x.shape) for n, x in enumerate(results)]
    nest: Any = _Nest(source, [TILE, *range(arguments), *(x.source for x in buffers)])
    grain = max(1, count // (_BATCHES_PER_THREAD * schedule.thread_count()))
    return Plan(buffers, [nest], count, grain, scratch_bytes)


def _module(task: Task, arrays: int) -> tuple[str, int]:
    module = ir.Module()
    signature = ir.FunctionType(ir.VoidType(), [WORD, POINTER, *[POINTER] * arrays])
    function = ir.Function(module, signature, "task")
    function.attributes.add("nounwind")
    number, scratch, *addresses = function.args
    scratch.add_attribute("noalias")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.branch(start := function.append_basic_block())
    builder.position_at_end(start)
    scratch_bytes = task(builder, number, scratch, addresses)
    builder.ret_void()

    entry = ir.Function(module, ir.FunctionType(WORD, [POINTER]), ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())

    def read(number: int, type_: ir.Type) -> ir.Value:
        address = builder.gep(entry.args[0], [WORD(number)], source_etype=WORD)
        return builder.load(address, typ=type_)

    places = (_FIRST_BUFFER + n * len(BUFFER) + BUFFER.address for n in range(1 + arrays))
    builder.call(function, [read(SLAB.task, WORD), *(read(n, POINTER) for n in places)])
    builder.ret(WORD(0))
    return str(module), scratch_bytes
