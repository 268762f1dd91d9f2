"""`Segments`: building them, and using them in place of ids."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jaxscatter as js
from tests import fake_xla, reference
from tests.support import assert_close, assert_trees_close, on_both
from tests.test_segments import NAMES, SMOOTH, segment


class BuildingTest(parameterized.TestCase):
    @parameterized.product(shape=((0,), (), (50,), (6, 7), (70_000,)), dtype=("i1", "u4", "i8"))
    def test_the_order_is_stable_with_padding_last(self, shape, dtype):
        ids = np.asarray(np.random.default_rng(0).integers(-2, 12, shape)).astype(dtype)
        keys = np.where((ids >= 0) & (ids < 9), ids, 9).ravel().astype(int)
        segments = jax.jit(js.Segments.from_ids, static_argnums=1)(ids, 9)
        assert_close(segments.order, np.argsort(keys, kind="stable"))
        assert_close(segments.sorted_ids, np.sort(keys))

    @parameterized.product(traced=(False, True), dtype=("u1", "i2", "i4"))
    def test_offsets_and_lengths(self, traced, dtype):
        wrap = partial(jax.jit, static_argnums=1) if traced else lambda f: f
        data = np.arange(400)
        segments = wrap(js.Segments.from_offsets)(np.array([2, 2, 5, 255, 255], dtype), 400)
        assert_close(js.segment_sum(data, segments), [0, 9, data[5:255].sum(), 0])
        segments = wrap(js.Segments.from_lengths)(np.array([0, 200, 0, 150], dtype), 400)
        assert_close(js.segment_sum(data, segments), [0, data[:200].sum(), 0, data[200:350].sum()])

    def test_no_segments_and_no_entries(self):
        assert_close(js.segment_count(js.Segments.from_offsets([0])), np.zeros(0))
        assert_close(js.segment_count(js.Segments.from_lengths([], 3)), np.zeros(0))
        assert_close(js.segment_count(js.Segments.from_lengths([0, 0])), [0, 0])

    @parameterized.parameters(
        ("from_offsets", ([0, 3, 2],), "2 at position 2, which is a decrease"),
        ("from_offsets", (np.array([0, 3, 2], np.uint32),), "a decrease"),
        ("from_offsets", ([-1, 2],), "negative"),
        ("from_offsets", ([0, 5], 4), "reach entry 5, past total=4"),
        ("from_offsets", ([0, 2**32 + 1], 4), "past total"),
        ("from_offsets", ([0, 2**40],), "past the limit"),
        ("from_offsets", ([],), "empty"),
        ("from_offsets", ([[0, 1]],), "one axis"),
        ("from_lengths", ([2, -1],), "negative"),
        ("from_lengths", ([2**62] * 4, 4), "past total"),
    )
    def test_refusals(self, constructor, arguments, message):
        with self.assertRaisesRegex(ValueError, message):
            getattr(js.Segments, constructor)(*arguments)

    @parameterized.parameters(("ids", "num_segments"), ("offsets", "total"), ("lengths", "total"))
    def test_traced_arguments_need_a_size(self, constructor, size):
        with self.assertRaisesRegex(ValueError, f"{size} cannot be inferred"):
            jax.jit(getattr(js.Segments, f"from_{constructor}"))(jnp.arange(3))

    @parameterized.parameters("from_offsets", "from_lengths")
    @pytest.mark.cpu
    def test_bad_traced_offsets_are_safe(self, constructor):
        random = np.random.default_rng(0)

        @jax.jit
        def run(offsets):
            segments = getattr(js.Segments, constructor)(offsets, 300)
            total = js.segment_sum(jnp.ones((300, 5), int), segments, implementation="native")
            return segments.ids, total

        with fake_xla.small_machine(random), fake_xla.Runtime(3).installed():
            for _ in range(10):
                ids, total = run(random.choice([-(2**31), -5, 0, 7, 150, 299, 301, 2**31 - 1], 20))
                assert_close(
                    total, reference.segments("sum", np.ones((300, 5)), np.array(ids), len(total))
                )


class UseTest(parameterized.TestCase):
    @on_both(name=NAMES)
    def test_every_segment_function(self, implementation, name):
        random = np.random.default_rng(0)
        data = (random.integers(-6, 7, (60, 16)) / 4).astype(np.float32)
        ids, function = random.integers(-1, 8, 60), segment(name, implementation)
        for ids, segments in (  # noqa: B020
            (ids, js.Segments.from_ids(ids, 7)),
            (np.sort(ids), js.Segments.from_ids(np.sort(ids), 7)),
            (np.repeat([0, 2, 6, 7], 15), js.Segments.from_lengths([15, 0, 15, 0, 0, 0, 15], 60)),
        ):
            assert_close(jax.jit(function)(data, segments), reference.segments(name, data, ids, 7))

    @parameterized.parameters(*SMOOTH)
    @pytest.mark.cpu
    def test_gradients_in_ranges(self, name):
        random = np.random.default_rng(0)
        data = random.uniform(0.5, 1.5, (9000, 16)).astype(np.float32)
        ids = np.sort(random.integers(-1, 1501, 9000))

        def loss(implementation, x, ids):
            result = segment(name, implementation)(x, ids, 1500)
            return jnp.sin(jnp.where(jnp.isfinite(result), result, 0)).mean() * 100

        run = jax.jit(jax.value_and_grad(loss, 1), static_argnums=0)
        segments = js.Segments.from_ids(ids, 1500)
        assert_trees_close(run("native", data, segments), run("xla", data, ids), 1e-4)

    @parameterized.product(name=("sum", "argmax", "gather_reduce"), case=(0, 1, 2, 3, 4))
    def test_sorted_ids_with_padding_anywhere(self, name, case):
        ids = np.repeat(np.arange(2048), 12)
        for where in ([], [np.s_[-900:]], [np.s_[::16]], [np.s_[:9000], -1], [np.s_[5000:9000]])[
            case
        ]:
            ids[where] = -1
        data, counts = jnp.ones((len(ids), 16)), np.bincount(ids[ids >= 0], minlength=2048)
        if name == "gather_reduce":
            function = partial(js.gather_reduce, data, np.arange(len(ids)))
        else:
            function = partial(getattr(js, f"segment_{name}"), data)
        firsts = np.where(counts, (ids == np.arange(2048)[:, None]).argmax(1), -1)
        for actual in (
            function(ids, 2048, indices_are_sorted=True),
            function(js.Segments.from_ids(ids, 2048)),
        ):
            assert_close(actual[:, 0], firsts if name == "argmax" else counts)

    def test_a_batch_used_outside_vmap_is_one_set_of_ids(self):
        batch = jax.vmap(lambda i: js.Segments.from_ids(i, 2))(jnp.array([[1, 0], [1, 0]]))
        assert_close(js.gather_reduce([1, 10, 100, 1000], [[0, 1], [2, 3]], batch), [1010, 101])
        batch = jax.vmap(lambda n: js.Segments.from_lengths(n, 100_000))(jnp.full((2, 2000), 50))
        assert_close(js.segment_sum(jnp.ones((2, 100_000, 8)), batch), np.full((2000, 8), 100))

    def test_a_serialised_export_takes_segments(self):
        arguments = jnp.arange(3.0), js.Segments.from_ids([1, 0, 1], 2)
        stored = jax.export.export(jax.jit(js.segment_sum))(*arguments).serialize()
        assert_close(jax.export.deserialize(stored).call(*arguments), [1, 2])

    def test_through_vmap_and_scan(self):
        ids = np.random.default_rng(0).integers(-1, 4, (3, 20))
        batch, data = jax.vmap(lambda i: js.Segments.from_ids(i, 3))(ids), np.arange(20.0)
        expected = np.stack([reference.segments("mean", data, each, 3) for each in ids])
        assert_close(jax.vmap(js.segment_mean, (None, 0))(data, batch), expected)
        mean = partial(js.gather_reduce, data, np.arange(20), reduction="mean")
        assert_close(jax.lax.map(mean, batch), expected)
