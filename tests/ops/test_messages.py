"""`gather_reduce`: values, derivatives, transformations and memory."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.sharding import AxisType, PartitionSpec
from jax.test_util import check_grads

import jaxscatter as js
from tests.support import (
    assert_close,
    assert_trees_close,
    cpu_mesh,
    lowered_text,
    on_both,
    placed,
    reference,
)
from tests.support.transforms import all_derivatives, looped, subsets

pytestmark = [pytest.mark.sample(1), pytest.mark.unoptimised]

REDUCTIONS = ("add", "mean", "min", "max")
inf, nan = np.inf, np.nan


def graph(edges=(40,), row=(3,), lanes=0, dtype=np.float32, batches=((),) * 4):
    """Data of 6 rows, sources, ids for 5 segments and weights. Both ends have padding."""
    random = np.random.default_rng(0)
    data = random.integers(-4, 5, (*batches[0], 6, *row)).astype(dtype)
    sources = random.integers(-1, 7, (*batches[1], *edges), np.int32)
    ids = random.choice([-2, 0, 0, 1, 3, 4, 5], (*batches[2], *edges)).astype(np.int32)
    return (
        data,
        sources,
        ids,
        random.integers(-2, 3, batches[3] + edges + row[:lanes]).astype(dtype),
    )


def ours(data, sources, ids, weights, **options):
    return js.gather_reduce(data, sources, ids, 5, weights=weights, **options)


theirs = partial(reference.gather_reduce, length=5)


class ValueTest(parameterized.TestCase):
    @on_both(reduction=REDUCTIONS)
    def test_shapes(self, implementation, reduction):
        layouts = [
            ((40,), (), 0),
            ((40,), (67,), 0),
            ((5, 8), (3, 17), 1),
            ((40,), (2, 3), 2),
            ((), (2,), 0),
            ((0,), (2,), 0),
            ((9,), (0, 2), 1),
        ]
        for layout in layouts:
            data, sources, ids, weights = graph(*layout)
            for arguments in ((data, sources, ids, weights), (data, sources, ids, None)):
                actual = ours(*arguments, reduction=reduction, implementation=implementation)
                assert_close(actual, theirs(*arguments, reduction=reduction), message=str(layout))

    @on_both(dtype=(jnp.bfloat16, jnp.float8_e5m2, "f2", "f8", "c8", "i1", "u4", "?"))
    def test_dtypes(self, implementation, dtype):
        arguments, kind = graph((900,), dtype=dtype), np.dtype(dtype).kind
        for reduction in {"c": ("add", "mean"), "u": ("add", "max")}.get(kind, REDUCTIONS):
            with jax.enable_x64(dtype == "f8"):
                actual = ours(*arguments, reduction=reduction, implementation=implementation)
            expected = theirs(*arguments, reduction=reduction)
            self.assertEqual(actual.dtype, expected.dtype)
            assert_close(actual, expected)

    @on_both(prepared=(False, True), mode=("drop", "clip", "wrap"))
    def test_modes_apply_to_both_ends(self, implementation, prepared, mode):
        data, sources, ids, weights = graph()
        segments = js.Segments.from_ids(ids, 5) if prepared else ids
        options = {"mode": mode, "reduction": "mean"}
        actual = ours(data, sources, segments, weights, implementation=implementation, **options)
        assert_close(actual, theirs(data, sources, ids, weights, **options))

    @on_both()
    def test_strict(self, implementation):
        strict = partial(
            js.gather_reduce,
            jnp.ones(2),
            num_segments=2,
            mode="strict",
            implementation=implementation,
        )
        good, bad = np.array([0, 1]), np.array([2, 1])
        assert_close(jax.jit(strict)(good, good), [1, 1])
        for name, ends in (("sources", (bad, good)), ("segment_ids", (good, bad))):
            assert_close(jax.vmap(strict)(*(x[None] for x in ends)), [[nan, 1]])
            with self.assertRaisesRegex(IndexError, f"{name} holds 2"):
                strict(*ends)

    @on_both(reduction=REDUCTIONS)
    def test_a_segment_of_padding_is_empty(self, implementation, reduction):
        options = {"reduction": reduction, "implementation": implementation}
        assert_close(js.gather_reduce([0.0], [0, 1], [0, 1], fill_value=7, **options), [0, 7])

    @on_both(shape=((), (1,), (1, 2), (1, 1, 3), (40, 1, 3)))
    def test_repeated_weights(self, implementation, shape):
        data, sources, ids, _ = graph(row=(2, 3))
        sources[sources == 0], data[0] = 1, nan
        weights = np.random.default_rng(0).integers(1, 4, shape).astype(np.float32)

        def whole(w):
            return jnp.broadcast_to(w.reshape(*shape, *[1] * (3 - len(shape))), (40, 2, 3))

        def total(x, w):
            return ours(x, sources, js.Segments.from_ids(ids, 5), w, implementation=implementation)

        assert_close(total(data, weights), theirs(data, sources, ids, np.asarray(whole(weights))))
        expected = jax.grad(lambda x, w: (total(x, whole(w)) ** 2).sum(), (0, 1))(data, weights)
        assert_trees_close(
            jax.grad(lambda *xs: (total(*xs) ** 2).sum(), (0, 1))(data, weights), expected
        )

    @on_both()
    def test_empty_extremes_without_infinity(self, implementation):
        data = jnp.ones(2, jnp.float8_e4m3fn)
        for reduction, empty in (("max", -448), ("min", 448)):
            options = {"reduction": reduction, "implementation": implementation}
            assert_close(js.gather_reduce(data, [0], [0], 2, **options), [1, empty])

    @on_both()
    def test_long_sums_do_not_stall(self, implementation):
        for dtype, edges in ((jnp.bfloat16, 4096), (np.float32, 1 << 18)):
            data, ends = jnp.full((1, 2), 0.1, dtype), jnp.zeros(edges, int)
            actual = js.gather_reduce(data, ends, ends, 1, implementation=implementation)
            assert_close(actual, edges * np.asarray(data, float))

    @parameterized.parameters(
        (ValueError, "must be the same", {"sources": [0]}),
        (ValueError, "weights has shape", {"weights": [1, 2, 3]}),
        (ValueError, "weights has shape", {"weights": np.ones((2, 3, 1))}),
        (ValueError, "Did you mean 'add'", {"reduction": "sum"}),
        (ValueError, "must be one of", {"reduction": "mul"}),
        (TypeError, "sources must be integers", {"sources": [0.0, 1.0]}),
        (ValueError, "prepared for 2", {"segment_ids": js.Segments(np.arange(2), 2, None, None)}),
        (TypeError, "is a Segments", {"sources": js.Segments(np.arange(2), 2, None, None)}),
    )
    @pytest.mark.sample(None)
    def test_errors(self, error, message, changes):
        call = {"data": np.ones((2, 3)), "sources": [0, 1], "segment_ids": [0, 1]}
        with self.assertRaisesRegex(error, message):
            js.gather_reduce(**call | changes, num_segments=4)


def dense(reduction, sources, ids, data, weights):
    """One segment at a time. An empty one gets 0."""
    function, rows = getattr(jnp, reduction.replace("add", "sum")), []
    for segment in range(5):
        edges = np.flatnonzero((ids == segment) & (sources >= 0) & (sources < len(data)))
        messages = data[sources[edges]] * weights[edges][..., None]
        rows.append(function(messages, 0) if len(edges) else jnp.zeros(data.shape[1:]))
    return jnp.stack(rows)


class DerivativeTest(parameterized.TestCase):
    @parameterized.product(reduction=REDUCTIONS, row=((3,), (2, 2)))
    @pytest.mark.cpu
    def test_against_dense_with_ties_and_padding(self, reduction, row):
        data, sources, ids, weights = graph((14,), row, len(row) - 1)
        weights[(ids < 0) | (ids > 4) | (sources < 0) | (sources > 5)] = nan
        sources[sources == 0], data[0] = 1, inf  # a clipped read would meet it
        expected = all_derivatives(partial(dense, reduction, sources, ids), data, weights)
        for implementation, segments in (
            ("xla", ids),
            ("native", ids),
            ("native", js.Segments.from_ids(ids, 5)),
        ):
            options = {"reduction": reduction, "fill_value": 0, "implementation": implementation}
            function = partial(ours, sources=sources, ids=segments, **options)
            actual = all_derivatives(lambda x, w: function(x, weights=w), data, weights)  # noqa: B023
            assert_trees_close(actual, expected, 1e-4)

    @on_both(dtype=(np.float64, np.complex128))
    def test_third_order(self, implementation, dtype):
        data, sources, ids, weights = graph((12,), dtype=dtype)

        def function(x, w):
            return ours(x, sources, ids, w, implementation=implementation) ** 2 / 100

        with jax.enable_x64(True):
            check_grads(jax.jit(function), (data, weights), 3, ["rev"], 1e-3, 1e-3)

    @on_both(reduction=("add", "mean"))
    def test_linear_transpose(self, implementation, reduction):
        data, sources, ids, weights = graph()
        options = {"reduction": reduction, "implementation": implementation}
        cotangent, function = data[:5], lambda x: ours(x, sources, ids, weights, **options)
        _, pull = jax.vjp(lambda x: dense(reduction, sources, ids, x, weights), data)
        assert_trees_close(jax.linear_transpose(function, data)(cotangent), pull(cotangent))

    @on_both()
    def test_narrow_gradients_round_once(self, implementation):
        data, ends = jnp.ones((1, 600), jnp.bfloat16), jnp.zeros(1000, int)
        function = partial(ours, sources=ends, ids=ends, implementation=implementation)
        result, pull = jax.vjp(
            lambda x, w: function(x, weights=w), data, jnp.ones(1000, data.dtype)
        )
        assert_trees_close(
            pull(jnp.ones_like(result)), (np.full((1, 600), 1e3), np.full(1000, 600))
        )


class TransformTest(parameterized.TestCase):
    @on_both(reduction=("add", "max"))
    def test_vmap(self, implementation, reduction):
        function = partial(ours, reduction=reduction, implementation=implementation)
        for mapped in subsets(4):
            arrays = graph(batches=[(3,) * m for m in mapped])
            actual = jax.jit(jax.vmap(function, [0 if m else None for m in mapped]))(*arrays)
            assert_close(actual, looped(partial(theirs, reduction=reduction), mapped)(*arrays))

    @on_both()
    def test_vmap_of_gradients_with_segments(self, implementation):
        def loss(x, sources, ids, w):
            segments = js.Segments.from_ids(ids, 5)
            return (ours(x, sources, segments, w, implementation=implementation) ** 2).sum()

        data, sources, ids, weights = graph(batches=[(), (3,), (3,), ()])
        actual = jax.jit(jax.vmap(jax.grad(loss, (0, 3)), (None, 0, 0, None)))(
            data, sources, ids, weights
        )
        for number, ends in enumerate(zip(sources, ids, strict=True)):
            expected = jax.grad(lambda *xs: (dense("add", *ends, *xs) ** 2).sum(), (0, 1))  # noqa: B023
            assert_trees_close(tuple(x[number] for x in actual), expected(data, weights))

    @parameterized.parameters(*REDUCTIONS)
    def test_export_and_accelerators(self, reduction):
        arrays, function = graph(), partial(ours, reduction=reduction)
        specs = jax.export.symbolic_args_specs(arrays, ["n, d", "e", "e", "e"])
        exported = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(*specs)
        assert_close(exported.call(*arrays), theirs(*arrays, reduction=reduction))
        gradient = jax.grad(lambda *xs: function(*xs).sum(), (0, 3))
        self.assertNotIn("custom_call", lowered_text(gradient, *arrays, platform="cuda"))

    @pytest.mark.cpu
    def test_explicit_sharding_of_later_axes(self):
        mesh = cpu_mesh((2,), AxisType.Explicit)
        data, sources, ids, weights = graph((5, 8), (2, 4))
        with jax.set_mesh(mesh):
            x, (s, i, w) = (
                placed(mesh, data, None, None, "x"),
                (placed(mesh, x, None, "x") for x in (sources, ids, weights)),
            )
            for segments in (i, js.Segments.from_ids(i, 5)):
                assert_close(ours(x, s, segments, w), theirs(data, sources, ids, weights))
            segments = jax.jit(lambda n: js.Segments.from_lengths(n, 3))(
                placed(mesh, np.array([1, 2]), "x")
            )
            assert_close(segments.ids, [0, 1, 1])

    @parameterized.product(
        kind=(AxisType.Auto, AxisType.Explicit, "shard_map"), reduction=("add", "mean")
    )
    @pytest.mark.cpu
    def test_sharded_edges(self, kind, reduction):
        mesh = cpu_mesh((2,), AxisType.Auto if kind == "shard_map" else kind)
        (data, *edges), function = graph(), partial(ours, reduction=reduction)

        def local(*arrays):
            return jax.lax.psum(function(*arrays, implementation="native"), "x")

        def by_halves(x, *edges):
            return sum(function(x, *(each[half] for each in edges)) for half in np.s_[:20, 20:])

        def value_and_gradients(function):
            return jax.jit(jax.value_and_grad(lambda *xs: (function(*xs) ** 2).sum(), (0, 3)))

        specs = (PartitionSpec(), *[PartitionSpec("x")] * 3)
        mapped = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=PartitionSpec())
        expected = value_and_gradients(by_halves if kind == "shard_map" else function)(data, *edges)
        with jax.set_mesh(mesh):
            run = value_and_gradients(mapped if kind == "shard_map" else function)
            assert_trees_close(run(data, *(placed(mesh, x, "x") for x in edges)), expected)


class MemoryTest(parameterized.TestCase):
    @parameterized.product(reduction=REDUCTIONS, dtype=(np.float32, jnp.bfloat16))
    @pytest.mark.cpu
    def test_no_row_is_stored_for_each_edge(self, reduction, dtype):
        edges, nodes = 100_000, 1000
        ends = jnp.arange(edges) % nodes
        segments = js.Segments.from_ids(ends, nodes)
        shapes = [((256,), (edges,)), ((4, 64), (edges, 4)), ((256,), (1, 256))]
        for (row, shape), ids in itertools.product(shapes, [ends, segments]):
            data, weights = jnp.ones((nodes, *row), dtype), jnp.ones(shape, dtype)

            def loss(x, w, sources, ids):
                result = js.gather_reduce(x, sources, ids, nodes, weights=w, reduction=reduction)
                return jnp.sin(result).sum()

            compiled = (
                jax.jit(jax.value_and_grad(loss, (0, 1))).lower(data, weights, ends, ids).compile()
            )
            self.assertLess(
                compiled.memory_analysis().temp_size_in_bytes, edges * data[0].nbytes // 3
            )

    @pytest.mark.cpu
    def test_a_donated_table_is_updated_in_place(self):
        for shape, dtype in itertools.product(
            [(1 << 20,), (20_000, 64)], (np.float32, jnp.bfloat16)
        ):
            for count, reduction in itertools.product((10, 5000), ("update", "add", "max")):
                table, ids = jnp.zeros(shape, dtype), jnp.arange(count)
                write = jax.jit(partial(js.scatter_slices, reduction=reduction), donate_argnums=0)
                analysis = write.lower(table, ids, table[:count]).compile().memory_analysis()
                self.assertEqual(analysis.alias_size_in_bytes, table.nbytes)
                if count == 10 or dtype == np.float32:  # a narrow sum needs wide slots
                    self.assertLess(analysis.temp_size_in_bytes, table.nbytes // 16)
