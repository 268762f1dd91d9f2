"""Which axes of an explicit mesh split which axes of a call."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray

from jaxscatter._layout import Layout, Shape, Side
from jaxscatter._meshes import Names, as_spec, shard_count, splits


@dataclasses.dataclass(frozen=True)
class Placement:
    """One consistent sharding for all the arrays of a call.

    A mesh axis splits a lane, or else an update axis, an indexed axis, or one of each.

    Attributes:
      sides: the side of each argument before the indices.
      lanes: the mesh axes along each of `Layout.lanes`.
      middles: those along the axes between the lanes, on each side.
    """

    mesh: Any
    layout: Layout
    sides: tuple[Side, ...]
    lanes: tuple[Names, ...]
    middles: dict[Side, tuple[Names, ...]]

    @classmethod
    def if_split(
        cls,
        layout: Layout,
        sides: tuple[Side, ...],
        arguments: Sequence[ShapedArray],
        result: tuple[Side, ShapedArray],
    ) -> Placement | None:
        """How the call is split, if it is on an explicit mesh.

        XLA cannot refine symbolic shapes inside `shard_map`, so those calls are left to it.
        """
        mesh = result[1].sharding.mesh
        if layout.is_empty or not layout.is_static or shard_count(mesh, mesh.explicit_axes) == 1:
            return None
        place = cls._of(layout, sides, arguments, result)
        # Beside automatic axes no kernel can run, and XLA partitions better outside `shard_map`.
        return None if shard_count(mesh, mesh.auto_axes) > 1 and not place.ring else place

    @classmethod
    def _of(
        cls,
        layout: Layout,
        sides: tuple[Side, ...],
        arguments: Sequence[ShapedArray],
        result: tuple[Side, ShapedArray],
    ) -> Placement:
        """Follows the result, and then the arguments in order, wherever those conflict."""
        mesh = result[1].sharding.mesh
        typed = [result, *zip(sides, arguments, strict=False)]
        sided = [(side, splits(aval)) for side, aval in typed]
        sided += [("values", splits(aval)[:-1]) for aval in arguments[len(sides) :]]
        lanes: dict[int, Names] = dict.fromkeys(layout.lanes, ())
        middles: dict[Side, list[Names]] = {
            side: [()] * len(layout.middle(layout.shape(side))) for side, _ in sided
        }

        def free(names: Names, *taken: Any) -> Names:
            used = {name for group in (lanes.values(), *taken) for each in group for name in each}
            return tuple(name for name in names if name not in used and mesh.shape[name] > 1)

        for side, own in sided:
            for axis in layout.lanes:
                if layout.values[axis] == layout.table[axis]:
                    lanes[axis] = lanes[axis] or free(own[axis], *middles.values())
            for axis, names in enumerate(layout.middle(own)):
                middles[side][axis] = middles[side][axis] or free(names, middles[side])
        frozen = {side: tuple(names) for side, names in middles.items()}
        return cls(mesh, layout, sides, tuple(lanes.values()), frozen)

    def names(self, *sides: Side) -> Names:
        """The mesh axes that split the update axes, or the indexed axes, of `sides`."""
        return tuple(n for side in sides for names in self.middles.get(side, ()) for n in names)

    @property
    def ring(self) -> Names:
        """The mesh axes that split both the values and the indexed axes."""
        both = set(self.names("table")) & set(self.names("values"))
        return tuple(name for name in self.mesh.axis_names if name in both)

    def along(self, side: Side, shape: Shape) -> list[Names]:
        """The mesh axes along each axis of an array, which may have size 1 on any."""
        outer = self.layout.outer
        names = (*self.lanes[:outer], *self.middles[side], *self.lanes[outer:], ())
        return [() if size == 1 else own for size, own in zip(shape, names, strict=False)]

    def local(self, side: Side, shape: Shape) -> Shape:
        counts = (shard_count(self.mesh, names) for names in self.along(side, shape))
        return tuple(size // count for size, count in zip(shape, counts, strict=True))

    def put(self, *arrays: jax.Array) -> list[jax.Array]:
        """Shards the call's arguments."""
        sides: list[Side] = [*self.sides, "values"]  # the last is for the indices
        specs = (as_spec(self.along(side, x.shape)) for side, x in zip(sides, arrays, strict=False))
        return list(map(jax.sharding.reshard, arrays, specs))

    def on_shards(
        self,
        function: Callable[..., Any],
        arrays: Sequence[jax.Array],
        *results: Sequence[Names],
    ) -> list[jax.Array]:
        """Runs a function from the call's arguments to a list, on each device's part of them."""
        arrays = self.put(*arrays)
        return jax.shard_map(
            function,
            in_specs=tuple(jax.typeof(x).sharding.spec for x in arrays),
            out_specs=list(map(as_spec, results)),
            axis_names=frozenset(self.mesh.explicit_axes),
            check_vma=False,
        )(*arrays)
