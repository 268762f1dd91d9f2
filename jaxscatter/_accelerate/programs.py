"""A stage as an edge program.

The body holds the stage's own operations, on arrays whose edge axis has shrunk to one edge's part
of it. That is usually 1, but a reshape can give each edge several entries.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var

from jaxscatter._accelerate import axes
from jaxscatter._accelerate.chains import Chains, Link
from jaxscatter._accelerate.stages import Stage
from jaxscatter._jaxprs import Atom, aval_of, free_variables, needed_for, value_of
from jaxscatter._layout import Layout, Shape
from jaxscatter._meshes import as_spec, bind, sharded_like, splits, varying_over
from jaxscatter._primitives.definitions import gather_p, scatter_p
from jaxscatter._primitives.edges import edge_p
from jaxscatter._program import Body, Grid, Index, Program, Read, Write

Rows = tuple[Atom, int | None]  # a value, and the edge axis that it is taken along


class StageProgram:
    """The program of a stage, and how to call it.

    Attributes:
      operands: what each of the program's operands is made from. A table has no edge axis here.
    """

    def __init__(self, stage: Stage, chains: Chains, budget: int):
        self.stage, self.chains = stage, chains
        self._indices: dict[tuple[Rows, Index], int] = {}
        self._reads: dict[Rows, tuple[Read, Rows]] = {}  # by what the body gets
        self._steps: list[JaxprEqn] = []
        made: set[Rows] = set()
        for equation in (*self._constants(), *stage.equations):
            inputs, outputs = self._rows_of(equation)
            is_read, is_write = self._is_read(equation), self._is_write(equation)
            for x, axis in inputs[is_read or is_write :]:
                if isinstance(x, Var) and (x, axis) not in made:
                    self._reads[x, axis] = Read(axis=axis or 0), (x, axis)
            if is_read:
                read = Read(self._index(equation), fill=equation.params["fill"])
                self._reads[outputs[0]] = read, inputs[0]
            elif not is_write:
                self._steps.append(equation)
            made.update(outputs)
        writes = tuple(map(self._write, stage.results))
        starts = [
            self.chains.maker[x].invars[0]
            for x, write in zip(stage.results, writes, strict=True)
            if write.onto
        ]
        self.operands = [
            *(source for _, source in self._reads.values()),
            *((x, None) for x in starts),
        ]
        body = Body.trace(
            self._body, [self._passed(read, *rows) for rows, (read, _) in self._reads.items()]
        )
        indices = tuple(index for _, index in self._indices)
        reads = tuple(read for read, _ in self._reads.values())
        self.program = Program(Grid((stage.edges,)), indices, reads, body, writes, budget=budget)

    @property
    def avals(self) -> list[ShapedArray]:
        each = zip(self.program.accesses, self.operands, strict=True)
        return [
            ShapedArray(self._shape(access, *rows), aval_of(rows[0]).dtype) for access, rows in each
        ]

    def __call__(self, arrays: Sequence[Any]) -> list[jax.Array]:
        """The stage's results, from the values of `operands`."""
        each = zip(arrays, self.avals, self.operands, strict=True)
        shaped = (_reshaped(x, aval.shape, axis) for x, aval, (_, axis) in each)
        results = zip(self.stage.results, bind(edge_p, *shaped, program=self.program), strict=True)
        return [
            _typed(x.aval, _reshaped(y, aval_of(x).shape, self.chains.axis.get(x)))
            for x, y in results
        ]

    def _constants(self) -> list[JaxprEqn]:
        """In the body, they can be folded. An unknown divisor or exponent is far slower."""
        used = free_variables(self.stage.equations)
        return needed_for(list(self.chains.constants.values()), used)

    def _rows_of(self, equation: JaxprEqn) -> tuple[list[Rows], list[Rows]]:
        link = self.chains.links.get(equation) or Link((None,) * len(equation.invars), (None,))
        inputs = list(zip(equation.invars, link.inputs, strict=True))
        return inputs, list(zip(equation.outvars, link.outputs, strict=True))

    def _is_read(self, equation: JaxprEqn) -> bool:
        """A gather within each row is just a step of the body."""
        return equation.primitive is gather_p and self.chains.links[equation].inputs[0] is None

    def _is_write(self, equation: JaxprEqn) -> bool:
        return equation.primitive is scatter_p and self.chains.links[equation].reduces

    def _index(self, equation: JaxprEqn) -> int:
        indexing = equation.params["indexing"].without_promises()
        sizes = Layout.of(indexing, aval_of(equation.invars[0]).shape, (), ()).sizes
        key = self._rows_of(equation)[0][-1], Index(sizes, indexing)
        return self._indices.setdefault(key, len(self._indices))

    def _row(self, x: Atom, axis: int | None) -> ShapedArray:
        shape = [
            size // self.stage.edges if n == axis else size
            for n, size in enumerate(aval_of(x).shape)
        ]
        return ShapedArray(shape, aval_of(x).dtype)

    def _passed(self, access: Read | Write, x: Atom, axis: int | None) -> ShapedArray:
        """A row outside the body. XLA can copy a whole operand to give it an axis of size 1."""
        row = self._row(x, axis)
        if access.index is not None or axis is None or row.shape[axis] > 1:
            return row
        return row.update(shape=row.shape[:axis] + row.shape[axis + 1 :])

    def _shape(self, access: Read | Write, x: Atom, axis: int | None) -> Shape:
        row = self._passed(access, x, axis).shape
        if access.index is not None:
            return row
        return (1, *row) if axis is None else (*row[:axis], self.stage.edges, *row[axis:])

    def _write(self, x: Var) -> Write:
        equation, aval, axis = self.chains.maker[x], aval_of(x), self.chains.axis.get(x)
        if self._is_write(equation):
            reduction, counts = equation.params["reduction"], equation.params["include_self"]
            return Write(
                aval.shape,
                aval.dtype,
                reduction,
                self._index(equation),
                onto=True,
                counts_start=counts,
            )
        reduction = axes.REDUCTIONS[equation.primitive.name][0] if axis is None else None
        return Write(self._shape(Read(), x, axis), aval.dtype, reduction, axis=axis or 0)

    def _body(self, *inputs: jax.Array) -> list[Any]:
        pairs = zip(self._reads, inputs, strict=True)
        known = {rows: jax.lax.reshape(x, self._row(*rows).shape) for rows, x in pairs}

        def read(rows: Rows) -> Any:
            return known[rows] if isinstance(rows[0], Var) else value_of(rows[0])

        for equation in self._steps:
            arguments, outputs = self._rows_of(equation)
            results: Any = list(map(read, arguments))
            if equation.primitive.name != "pvary":  # a row has no mesh
                axis = outputs[0][1]
                length = 0 if axis is None else self._row(*outputs[0]).shape[axis]
                results = equation.primitive.bind(
                    *results, **axes.params_for_rows(equation, axis, length)
                )
            known.update(zip(outputs, jax.tree.leaves(results), strict=True))

        def written(x: Var) -> Any:
            equation, rows = self.chains.maker[x], (x, self.chains.axis.get(x))
            if self._is_write(equation):
                return read(self._rows_of(equation)[0][1])
            return jax.lax.reshape(read(rows), self._passed(Read(), *rows).shape)

        return [*(read(rows) for rows, _ in self._indices), *map(written, self.stage.results)]


def _typed(aval: Any, x: jax.Array) -> jax.Array:
    """With the sharding of `aval`, and varying over the same axes of `shard_map`."""
    return varying_over(aval.manual_axis_type.varying, sharded_like(aval, x))


def _reshaped(x: Any, shape: Shape, axis: int | None) -> jax.Array:
    """Cuts the edge `axis` in two or joins it again. Its first part keeps its mesh axes."""
    aval = jax.typeof(x)
    if axis is None or not any(splits(aval)):
        return jax.lax.reshape(x, shape)
    spec = as_spec([splits(aval)[axis] if n == axis else () for n in range(len(shape))])
    return jax.lax.reshape(x, shape, out_sharding=aval.sharding.update(spec=spec))
