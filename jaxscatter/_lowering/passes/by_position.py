"""Takes a kernel's edges in the order of their positions, where it has several large tables.

Each edge would fetch a row of every table from main memory. In that order it fetches only its own.
The passes of one statistic share the sort.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.core import ShapedArray

from jaxscatter._cpu import schedule
from jaxscatter._lowering.scatters import Scatter
from jaxscatter._primitives.edges import Edges, Operand, operands_of, run_instead
from jaxscatter._primitives.ordering import sort_keys, stable_sort
from jaxscatter._program import Program, Read

_SHORTEST_ROW = 128  # bytes
_FEWEST_UPDATES_FOR_A_POSITION = 4


def pays(call: Scatter, program: Program, operands: Sequence[Any]) -> bool:
    layout, indexing, count = call.layout, call.indexing, len(program.indices)
    if not call.target.native or count > 1 or program.writes[0].index is None:
        return False
    if indexing.check or indexing.order != "any" or layout.outer or len(layout.sizes) > 1:
        return False
    used = program.body.returning(range(count, len(program.body.outputs))).used_inputs
    tables = sum(program.reads[n].index is not None for n in used)
    return (
        tables > 0
        and layout.indices == (layout.updates, *[1] * layout.inner)
        and all(operands[n].shape == layout.values for n in used if program.reads[n].index is None)
        and layout.row * call.dtype.itemsize >= _SHORTEST_ROW
        and layout.updates >= _FEWEST_UPDATES_FOR_A_POSITION * layout.positions
        and (1 + tables) * math.prod(layout.table) * call.dtype.itemsize > schedule.UNCACHED_BYTES
    )


def run(call: Scatter, program: Program, *operands: jax.Array) -> list[jax.Array]:
    layout, (indices,) = call.layout, program.stored_indices(operands)
    keys = sort_keys(indices.ravel(), layout.positions, call.indexing)
    order, keys = (x.reshape(indices.shape) for x in stable_sort(keys, layout.positions + 1))
    own = call.indexing.resolved()
    edges = Edges.of(keys, layout, own.replace(order="ascending"))
    edges = edges.also(order, (layout.updates,), own)

    reads = [
        x._replace(read=Read(1)) if x.read.index is None else x
        for x in operands_of(program, operands)
    ]
    reads += [Operand(Read(), x, ShapedArray((1,), x.dtype)) for x in (keys, order)]

    def body(*rows: jax.Array) -> list[jax.Array]:
        return [*rows[-2:], *program.body(*rows[:-2])[1:]]

    return run_instead(edges.program, body, reads, program.writes, operands[len(program.reads) :])
