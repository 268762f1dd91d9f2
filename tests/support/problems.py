"""Random calls of the public functions, and their check against the reference loops."""

import dataclasses
import math
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxscatter as js
from tests.support import (
    ON_GPU,
    REDUCTIONS,
    assert_close,
    assert_refused,
    assert_trees_close,
    reference,
)

FORMS = ("elements", "slices", "nd")
MODES = ("strict", "drop", "fill", "clip", "wrap", "checkify", "promise_in_bounds")
INDEX_DTYPES = tuple(np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8))
FLOATS = (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.bfloat16, "f2", "f4", "f8")
DTYPES = (*map(np.dtype, (*FLOATS, "?", "c8", "c16")), *INDEX_DTYPES)

LENGTHS = (1, 1, 2, 2, 3, 3, 4, 5, 7, 16, 17, 33, 70, 150)


def allows(operation, dtype):
    refused = {"b": ("sub", "mean"), "c": ("min", "max")}
    return operation not in refused.get(np.dtype(dtype).kind, ())


def _pick(random, choices):
    return choices[random.integers(len(choices))]


@dataclasses.dataclass
class Problem:
    """A call's static part. `operation` is "gather" or a reduction."""

    form: str
    operation: str
    dtype: np.dtype
    index_dtype: np.dtype
    shape: tuple
    index_shape: tuple
    axes: dict
    options: dict
    promises: dict
    broadcast: float = (
        0  # the chance that an argument's axis is a broadcast made inside the program
    )

    @classmethod
    def draw(
        cls,
        random,
        *,
        form=None,
        operation=None,
        dtype=None,
        rank=None,
        budget=400,
        updates=1600,
        lengths=LENGTHS,
    ):
        form = form or _pick(random, FORMS)
        operation = operation or _pick(random, ("gather", "gather", *REDUCTIONS))
        if dtype is None:
            dtype = _pick(random, [d for d in ("f4",) * 6 + DTYPES if allows(operation, d)])
        rank = rank or int(_pick(random, (1, 1, 2, 2, 2, 3, 3, 4, 5, 6)))

        def sizes(count, room):
            drawn = []
            for _ in range(count):
                size = _pick(random, lengths)
                drawn.append(min(size, max(1, room // max(1, math.prod(drawn)))))
            return tuple(
                0 if random.random() < 0.015 else int(n) for n in random.permutation(drawn)
            )

        shape, axis = sizes(rank, budget), int(random.integers(-rank, rank))
        axes, room = {"axis": axis}, updates * max(1, shape[axis]) // max(1, math.prod(shape))
        if form == "elements":
            index_shape = [
                n if random.random() < 0.8 else min(n, _pick(random, (1, 2))) for n in shape
            ]
            (index_shape[axis],) = sizes(1, room)
        elif form == "slices":
            index_shape = sizes(_pick(random, (0, 1, 1, 1, 2, 3)), room)
        else:
            batch = int(random.integers(0, rank)) if random.random() < 0.4 else 0
            length = int(random.integers(0, rank - batch + 1))
            room = updates // max(1, math.prod(shape[:batch] + shape[batch + length :]))
            index_shape = [*shape[:batch], *sizes(_pick(random, (0, 1, 1, 2)), room)]
            axes = {"batch_dims": batch, "index_axis": _pick(random, (-1, -1, 0))}
            index_shape.insert(len(index_shape) if axes["index_axis"] else 0, length)

        options = {"mode": _pick(random, MODES), "wrap_negative_indices": random.random() < 0.7}
        if operation != "gather":
            options["reduction"] = operation
            options["include_self"] = operation == "sub" or random.random() < 0.6
        elif random.random() < 0.3:
            options["fill_value"] = 1
        promises = {
            "indices_are_sorted": random.random() < 0.2,
            "unique_indices": random.random() < 0.1,
            "deterministic": random.random() < 0.1,
        }
        dtypes = np.dtype(dtype), _pick(random, INDEX_DTYPES)
        shapes = shape, tuple(index_shape)
        return cls(form, operation, *dtypes, *shapes, axes, options, promises, random.random() / 4)

    def values(self, random, shape):
        """Values whose sums and products are exact in any order, and the dtype's special ones."""
        if self.dtype.kind in "iu":
            info = np.iinfo(self.dtype)
            return random.integers(info.min, info.max, shape, self.dtype, endpoint=True)
        if self.dtype.kind == "b":
            return np.asarray(random.random(shape) < 0.5)
        if self.operation == "mul":
            values = random.choice([1, -1, 2, 0.5, 0], shape, p=[0.45, 0.44, 0.05, 0.05, 0.01])
        else:
            values = random.integers(-8, 9, shape) / 4
        if self.dtype.kind == "c":
            return np.asarray(values * random.choice([1, 1j, -1j], shape), self.dtype)
        special = random.choice(
            [np.nan, np.inf, -np.inf][: 3 if self.dtype.itemsize > 1 else 1], shape
        )
        rate = _pick(random, (0, 0, 0.03))
        return np.where(random.random(shape) < rate, special, values).astype(self.dtype)

    @cached_property
    def sizes(self):
        """The length of the axis that each index addresses."""
        shape = self.index_shape
        if self.form == "nd":
            along = self.axes["index_axis"] % len(shape)
            sizes = self.shape[self.axes["batch_dims"] :][: shape[along]]
            sizes = np.reshape(sizes, [-1 if axis == along else 1 for axis in range(len(shape))])
        else:
            sizes = np.array(self.shape[self.axes["axis"]])
        return np.broadcast_to(sizes.astype(int), shape)

    def indices(self, random):
        info, shape, sizes = np.iinfo(self.index_dtype), self.index_shape, self.sizes
        indices = np.asarray(random.random(shape) * sizes).astype(int).astype(object)
        rate = _pick(random, (0, 0.02, 0.3))
        for at in np.argwhere(random.random(shape) < rate):
            n, own = int(sizes[tuple(at)]), indices[tuple(at)]
            wild = (own - n, own - n, -1, n, -n - 1, 2 * n + 1, info.min, info.max, info.max - own)
            indices[tuple(at)] = _pick(random, (*wild, 2**31 + own, 2**32 + own, own - 2**32))
        return np.array(np.clip(indices, info.min, info.max), self.index_dtype)

    @property
    def kind(self):
        return "gather" if self.operation == "gather" else "scatter"

    @cached_property
    def shapes(self):
        """Of the data, the indices and the values."""
        indices = np.zeros(self.index_shape, int)
        values, _ = reference.addresses(self.form, self.shape, indices, **self.axes)
        return self.shape, self.index_shape, values

    def call(self, implementation, *arguments):
        options = self.axes | self.options | self.promises | {"implementation": implementation}
        return getattr(js, f"{self.kind}_{self.form}")(*arguments, **options)

    def lower(self, implementation):
        """Of a scatter."""
        types = map(jax.ShapeDtypeStruct, self.shapes, (self.dtype, self.index_dtype, self.dtype))
        return jax.jit(partial(self.call, implementation)).lower(*types)

    def checker(self, random, implementations, place=tuple):
        """A function that draws inputs and checks each implementation on them. Needs x64.

        `place` takes the traced arguments, and may shard them.
        """
        shapes = self.shapes[: 2 + (self.operation != "gather")]
        repeated = [
            tuple(slice(1 if random.random() < self.broadcast else None) for _ in shape)
            for shape in shapes
        ]

        def call(implementation, *arguments):
            arguments = place(map(jnp.broadcast_to, arguments, shapes))
            return self.call(implementation, *arguments)

        compiled = {each: jax.jit(partial(call, each)) for each in implementations}

        def check():
            drawn = self.values(random, self.shape), self.indices(random)
            drawn += (self.values(random, self.shapes[2]),)
            arguments = [np.array(x[part]) for x, part in zip(drawn, repeated, strict=False)]
            whole = list(map(np.broadcast_to, arguments, shapes))
            expected = getattr(reference, self.kind)(self.form, *whole, **self.axes, **self.options)
            specified = self._is_specified(whole[1])
            before = [x.tobytes() for x in arguments]
            raises = place is tuple and not ON_GPU and self._is_refused(whole[1])
            for implementation, run in compiled.items():
                if raises:
                    assert_refused(run, *arguments)
                    continue
                actual = np.asarray(run(*arguments))
                assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
                if specified:
                    assert_close(actual, expected, message=f"{implementation}: {self}")
            assert before == [x.tobytes() for x in arguments]

        return check

    def _is_refused(self, indices):
        least = -self.sizes * self.options["wrap_negative_indices"]
        exact = indices.astype(object)
        return self.options["mode"] == "strict" and np.any((exact < least) | (exact >= self.sizes))

    def _is_specified(self, indices):
        """Whether the call keeps its promises. If not, it only has to be safe."""
        _, places = reference.addresses(self.form, self.shape, indices, **self.axes)
        mode, wraps = self.options["mode"], self.options["wrap_negative_indices"]
        targets = [reference.position(place, self.shape, mode, wraps) for place in places]
        kept = [target for target in targets if target is not None]
        if mode == "promise_in_bounds" and len(kept) < len(targets):
            return False
        return not self.promises["unique_indices"] or len(set(kept)) == len(kept)


@dataclasses.dataclass
class Edges:
    """A call of `gather_reduce` or of a segment function. Promises of order are kept or broken."""

    operation: str
    fused: bool
    rows: tuple
    edges: int
    length: int
    lanes: int
    index_dtype: np.dtype
    order: str

    @classmethod
    def draw(cls, random):
        fused = random.random() < 0.6
        operation = _pick(
            random,
            ("add", "add", "mean", "min", "max") if fused else ("sum", "max", "argmin", "prod"),
        )
        row = _pick(random, ((), (3,), (16,), (37,), (70,), (2, 8), (3, 5)))
        sizes = _pick(random, (1, 9, 70, 300, 300)), _pick(random, (1, 2, 11, 11, 60))
        order = _pick(random, ("raw", "promised", "prepared", "ascending"))
        rows, lanes = (_pick(random, (1, 7, 50)), *row), int(random.integers(len(row) + 1))
        return cls(operation, fused, rows, *sizes, lanes, _pick(random, INDEX_DTYPES), order)

    def _ends(self, random, length):
        info, ends = (
            np.iinfo(self.index_dtype),
            random.integers(0, length, self.edges).astype(object),
        )
        wild = np.array([max(-1, info.min), length, info.min, info.max], object)
        lost = random.random(self.edges) < _pick(random, (0, 0.02, 0.3))
        return np.where(lost, random.choice(wild, self.edges), ends).astype(self.index_dtype)

    def _call(self, implementation, data, sources, ids, weights, **options):
        options |= {
            "implementation": implementation,
            "mode": "drop",
            "indices_are_sorted": self.order == "promised",
        }
        if self.order == "prepared":
            ids = js.Segments.from_ids(ids, self.length, mode="drop")
        if self.order == "ascending":
            ids = js.Segments(ids, self.length, None, None)
        if not self.fused:
            return getattr(js, f"segment_{self.operation}")(data, ids, self.length, **options)
        options |= {"weights": weights, "reduction": self.operation}
        return js.gather_reduce(data, sources, ids, self.length, **options)

    def checker(self, random, implementations, place=tuple, **options):
        """Gradients are compared with those of the first implementation, which is not placed."""

        @partial(jax.jit, static_argnums=0)
        def run(implementation, *arguments):
            def loss(*arguments):
                if implementation != implementations[0]:
                    arguments = place(arguments)
                result = self._call(implementation, *arguments, **options)
                return jnp.sin(jnp.clip(result.astype(float), -99, 99)).sum(), result

            return jax.grad(loss, (0, 3), has_aux=True)(*arguments)

        def check():
            shape = self.rows if self.fused else (self.edges, *self.rows[1:])
            data = random.choice([1, -1, 2, 0.5, -2, -0.5], shape)
            weights = random.integers(-2, 3, (self.edges, *self.rows[1:][: self.lanes])) / 2
            sources, ids = self._ends(random, self.rows[0]), self._ends(random, self.length)
            if self.order == "ascending" or random.random() < 0.5:
                ids = np.sort(ids)
            if self.fused:
                expected = reference.gather_reduce(
                    data, sources, ids, weights, self.length, self.operation
                )
            else:
                expected = reference.segments(self.operation, data, ids, self.length)
            results = jax.device_get(
                [run(each, data, sources, ids, weights) for each in implementations]
            )
            for gradients, actual in results:
                assert_close(actual, expected, message=str(self))
                assert_trees_close(gradients, results[0][0], 1e-9)

        return check
