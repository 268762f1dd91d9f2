"""An edge program on an explicit mesh: the same program on each shard, whose results are joined."""

import dataclasses
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any

import jax

from jaxscatter._lowering.passes import keys
from jaxscatter._lowering.scatters import scatter_of
from jaxscatter._lowering.target import Target
from jaxscatter._meshes import Names, as_spec, shard_count, splits
from jaxscatter._primitives.composition import accumulator, compose
from jaxscatter._primitives.edges import edge_p
from jaxscatter._program import Program, Read, Write
from jaxscatter._reductions import Reduction


@dataclasses.dataclass(frozen=True)
class Split:
    """`names` has the mesh axes along each of the program's `labels`. Rows are never split."""

    program: Program
    mesh: Any
    names: dict[Hashable, Names]

    @classmethod
    def if_split(
        cls, program: Program, operands: Sequence[Any], results: Sequence[Any]
    ) -> Split | None:
        """Follows the results, and then the operands in order, wherever those conflict."""
        mesh, grid = results[0].sharding.mesh, program.grid
        if program.is_empty or not program.is_static or shard_count(mesh, mesh.explicit_axes) == 1:
            return None
        arrays = [
            list(zip(program.labels(access, x.ndim), x.shape, splits(x), strict=True))
            for access, x in zip(
                [*program.writes, *program.accesses], [*results, *operands], strict=True
            )
        ]
        lanes = {n for n in range(len(grid.shape)) if n not in grid.edge_axes}
        covered = {
            n
            for n in lanes
            if all(size <= grid.shape[n] for x, size, _ in chain(*arrays) if x == n)
        }
        names: dict[Hashable, Names] = {}

        def group(label: Hashable) -> Hashable:
            """One mesh axis can split axes of different groups, unless one is a lane."""
            return label[0] if isinstance(label, tuple) else None

        for label, _, own in chain(*arrays):
            if label is None or names.get(label) or label in lanes - covered:
                continue
            rivals = (x for x in names if label in lanes or x in lanes or group(x) == group(label))
            taken = {name for rival in rivals for name in names[rival]}
            names[label] = tuple(x for x in own if x not in taken and mesh.shape[x] > 1)
        split = cls(program, mesh, names)
        # Beside automatic axes no kernel can run, and XLA partitions better outside `shard_map`.
        return None if shard_count(mesh, mesh.auto_axes) > 1 and not split.splits_tables else split

    @property
    def splits_tables(self) -> bool:
        return any(own for label, own in self.names.items() if isinstance(label, tuple))

    @property
    def is_by_lanes(self) -> bool:
        return not self.splits_tables and not any(map(self.sharers, self.program.writes))

    def along(self, access: Read | Write, shape: Any) -> list[Names]:
        labels = self.program.labels(access, len(shape))
        return [() if n == 1 else self.names.get(x, ()) for x, n in zip(labels, shape, strict=True)]

    def sharers(self, write: Write) -> Names:
        """The mesh axes along which each shard has only a part of the edges of a result."""
        own = set(chain(*self.along(write, write.shape)))
        grid = (self.names.get(n, ()) for n in range(len(self.program.grid.shape)))
        return tuple(name for name in chain(*grid) if name not in own)

    def local(self, shape: Any, along: Sequence[Names]) -> Any:
        return tuple(
            n // shard_count(self.mesh, names) for n, names in zip(shape, along, strict=True)
        )


def run(split: Split, target: Target, *operands: jax.Array) -> list[jax.Array]:
    program, grid = split.program, split.program.grid
    specs = [
        as_spec(split.along(access, x.shape))
        for access, x in zip(program.accesses, operands, strict=True)
    ]
    operands = tuple(map(jax.sharding.reshard, operands, specs))
    shared = [write.reduction for write in program.writes if split.sharers(write)]
    if split.splits_tables or not all(x and x.merge for x in shared):
        return compose(
            program, *operands
        )  # each gather and scatter then brings its own collectives

    def on_shard(number: int) -> Write:
        write = program.writes[number]
        local = write.replace(shape=split.local(write.shape, split.along(write, write.shape)))
        if not split.sharers(write):
            return local
        wide = accumulator(write, program.written_rows[number].dtype)
        if program.elementwise and write.index is not None:
            wide = scatter_of(program, operands, target).accumulator
        return local.replace(dtype=wide, onto=False)

    along_grid = [split.names.get(n, ()) for n in range(len(grid.shape))]
    local = program.replace(
        grid=dataclasses.replace(grid, shape=split.local(grid.shape, along_grid)),
        writes=tuple(map(on_shard, range(len(program.writes)))),
    )
    starts: list[Any] = program.starts(range(len(operands)))
    given = [
        *range(len(program.reads)),
        *(n for n, x in zip(starts, local.writes, strict=True) if x.onto),
    ]
    partials = jax.shard_map(
        lambda *own: [x[None] for x in edge_p.bind(*own, program=local)],
        in_specs=tuple(specs[n] for n in given),
        out_specs=[as_spec([split.sharers(x), *split.along(x, x.shape)]) for x in program.writes],
        axis_names=frozenset(split.mesh.explicit_axes),
        check_vma=False,
    )(*(operands[n] for n in given))
    each = zip(program.writes, program.starts(operands), partials, strict=True)
    return [_joined(write, start, x) if split.sharers(write) else x[0] for write, start, x in each]


def _joined(write: Write, start: jax.Array | None, partials: jax.Array) -> jax.Array:
    reduction = write.reduction
    assert reduction
    if keys.apply_to(reduction, partials.dtype):
        total = keys.through(Reduction.join_all, reduction, partials)
    else:
        total = reduction.join_all(partials)
    return (total if start is None else reduction.join(start.astype(total.dtype), total)).astype(
        write.dtype
    )
