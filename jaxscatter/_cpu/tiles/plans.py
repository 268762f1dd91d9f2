"""A `Loop` as a plan for the driver."""

import dataclasses
import json
from typing import Any

import jax

from jaxscatter._cpu import cache, linker, schedule
from jaxscatter._cpu.formats import BUFFER, NEST, RESULT, TILE
from jaxscatter._cpu.nests import Buffer, Plan
from jaxscatter._cpu.tiles import codegen
from jaxscatter._cpu.tiles.loop import Loop

_BATCHES_PER_THREAD = 8


@dataclasses.dataclass(frozen=True)
class _Nest:
    """Has no axes, so the driver calls its function once for each task."""

    source: str
    buffers: list[int]

    def encode(self) -> tuple[str, list[int]]:
        slab = [0] * (codegen.FIRST_BUFFER + len(self.buffers) * len(BUFFER))
        words = [0] * NEST.sources + self.buffers + slab
        words[NEST.length], words[NEST.slab_length] = len(words), len(slab)
        words[NEST.buffer_count], words[NEST.first_buffer] = len(self.buffers), codegen.FIRST_BUFFER
        return self.source, words


def plan(loop: Loop) -> Plan:
    def build() -> bytes:
        return json.dumps(codegen.emit(loop, accumulators)).encode()

    accumulators = linker.accumulators()
    key = cache.digest(linker.build_key(), jax.__version__, repr((loop.structure, accumulators)))
    source, scratch_bytes = json.loads(cache.fetch(key, build))
    results = [Buffer(RESULT - n, x.dtype, x.shape) for n, x in enumerate(loop.arrays)]
    nest: Any = _Nest(source, [TILE, *range(1 + len(loop.operands)), *(x.source for x in results)])
    grain = max(1, loop.tasks // (_BATCHES_PER_THREAD * schedule.thread_count()))
    return Plan(results, [nest], loop.tasks, grain, scratch_bytes)
