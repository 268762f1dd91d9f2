"""`Segments`: building them, and using them in place of ids."""

import dataclasses
import itertools
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jaxscatter as js
from tests.support import (
    IMPLEMENTATIONS,
    assert_close,
    assert_refused,
    assert_trees_close,
    on_both,
    reference,
)
from tests.support.segments import NAMES, SMOOTH, segment


class BuildingTest(parameterized.TestCase):
    @parameterized.product(shape=((0,), (), (50,), (6, 7), (70_000,)), dtype=("i1", "u4", "i8"))
    @pytest.mark.sample(5)
    def test_the_order_is_stable_with_padding_last(self, shape, dtype):
        ids = np.asarray(np.random.default_rng(0).integers(-2, 12, shape)).astype(dtype)
        keys = np.where((ids >= 0) & (ids < 9), ids, 9).ravel().astype(int)
        segments = jax.jit(partial(js.Segments.from_ids, num_segments=9, mode="drop"))(ids)
        assert_close(segments.order, np.argsort(keys, kind="stable"))
        assert_close(segments.sorted_ids, np.sort(keys))

    @parameterized.product(traced=(False, True), dtype=("u1", "i2", "i4"))
    @pytest.mark.sample(2)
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

    @parameterized.parameters(
        ("from_offsets", [0, 3, 2], "difference of neighbouring offsets holds -1"),
        ("from_offsets", [-1, 3, 4], "offsets holds -1"),
        ("from_offsets", [0, 3, 6], r"offsets holds 6, .* \[0, 5\]"),
        ("from_lengths", [3, -1], "lengths holds -1"),
        ("from_lengths", [3, 3], "sum of lengths holds 6"),
        ("from_ids", [0, 1, 6, 5, -1], "segment_ids holds 6"),
    )
    @pytest.mark.cpu
    @pytest.mark.sample(2)
    def test_bad_traced_input_raises_or_marks_each_use(self, constructor, numbers, message):
        build, numbers = getattr(js.Segments, constructor), jnp.array(numbers)
        assert_refused(jax.jit(lambda x: build(x, 5)), numbers, match=message)
        total = jax.jit(lambda x: js.segment_sum(jnp.ones(5), build(x, 5)))
        self.assertTrue(np.isnan(jax.export.export(total)(numbers).call(numbers)[0]))

    @parameterized.product(traced=(False, True))
    def test_modes(self, traced):
        ids = np.array([1, -1, 3, 7, 2**31 - 1])
        for mode, counts in (("drop", [0, 1, 0]), ("clip", [1, 1, 3]), ("wrap", [1, 3, 1])):
            build = partial(js.Segments.from_ids, num_segments=3, mode=mode)
            assert_close(js.segment_count((jax.jit(build) if traced else build)(ids)), counts)
        for mode, wrong in ((None, 7), ("strict", -1)):
            with self.assertRaisesRegex(IndexError, f"holds {wrong} at"):
                js.Segments.from_ids(ids, 3, mode=mode)

    def test_the_structure_does_not_depend_on_the_values(self):
        pair = [js.Segments.from_ids(ids, 2) for ids in ([0, 1, 1], [1, 0, 1])]
        batch = jax.tree.map(lambda *leaves: jnp.stack(leaves), *pair)
        assert_close(
            jax.vmap(partial(js.segment_sum, jnp.array([1, 2, 4])))(batch), [[1, 6], [2, 5]]
        )
        self.assertLen(jax.tree.leaves(js.Segments.from_ids([0, 1], 2, indices_are_sorted=True)), 1)

    def test_a_new_pickle_keeps_a_bad_id_bad(self):
        edited = dataclasses.replace(js.Segments.from_ids([0, 1], 2), ids=jnp.array([0, 9]))
        with self.assertRaisesRegex(IndexError, "holds 9"):
            js.segment_count(pickle.loads(pickle.dumps(edited)))


def _with_ids(edit):
    return lambda random, segments: dataclasses.replace(segments, ids=edit(random, segments.ids))


def _with_order(edit):
    def edited(random, segments):
        order = np.arange(segments.ids.size) if segments.order is None else segments.order
        return dataclasses.replace(segments, order=jnp.asarray(edit(random, np.array(order))))

    return edited


def _on_leaves(edit):
    return lambda random, segments: jax.tree.map(edit, segments)


# Each keeps the number of entries, so that one compiled program serves them all.
_EDITS = (
    _with_ids(lambda random, ids: jnp.where(random.random(len(ids)) < 0.7, ids, -1)),
    _with_ids(lambda random, ids: jnp.asarray(random.permutation(np.array(ids)))),
    _with_ids(lambda random, ids: jnp.full_like(ids, -1).at[1:-1:2].set(1500)),
    _with_ids(lambda random, ids: ids.at[random.integers(len(ids))].set(random.integers(1500))),
    _with_ids(lambda random, ids: ids // 2),
    _with_order(lambda random, order: random.permutation(order)),
    _with_order(lambda random, order: order - 1),
    _with_order(lambda random, order: np.append(order[0], order[:-1])),
    _on_leaves(lambda x: jnp.concatenate([x[::2], x[::2]])),
    _on_leaves(lambda x: x[::-1]),
    _on_leaves(lambda x: jnp.roll(x, 7)),
    _on_leaves(jnp.zeros_like),
    lambda random, segments: dataclasses.replace(segments, sorted_ids=None),
    lambda random, segments: segments,
)


class EditingTest(parameterized.TestCase):
    @parameterized.product(
        call=("sum", "argmax", "gather_reduce"),
        options=(
            {"implementation": IMPLEMENTATIONS[1]},
            {"implementation": "xla", "deterministic": True},
        ),
    )
    @pytest.mark.sample(1)
    def test_an_edited_one_stands_for_its_ids(self, call, options):
        random = np.random.default_rng(0)
        data = random.integers(1, 99, (3000, 64)).astype(np.float32)

        @jax.jit
        def run(ids):
            if call == "gather_reduce":
                arguments = data, np.arange(3000)[::-1], ids, 1500
                return js.gather_reduce(*arguments, weights=data[:, 0], **options)
            return getattr(js, f"segment_{call}")(data, ids, 1500, **options)

        originals = (
            js.Segments.from_lengths(np.full(1500, 2)),
            js.Segments.from_ids(random.integers(-1, 1501, 3000), 1500),
        )
        for original, edit in itertools.product(originals, _EDITS):
            segments = edit(random, _EDITS[random.integers(len(_EDITS))](random, original))
            for each in (edit(random, original), segments):
                assert_close(run(each), run(each.ids), 0)

    def test_leaves_of_another_length(self):
        twice = jax.tree.map(
            lambda x: jnp.concatenate([x, x]), js.Segments.from_lengths(np.full(2000, 40))
        )
        assert_close(js.segment_sum(jnp.ones((160_000, 8)), twice), np.full((2000, 8), 80))
        unsorted = js.Segments.from_ids([2, 0, 1, 0, 2], 3)
        rows = np.repeat(np.float32([[1], [2], [4]]), 64, 1)
        for edited in (
            jax.tree.map(lambda x: x[:3], unsorted),
            dataclasses.replace(unsorted, ids=[2, 0, 1]),
        ):
            assert_close(js.gather_reduce(rows, [0, 1, 2], edited), rows[[1, 2, 0]])

    @parameterized.parameters(
        ({"ids": np.float32([0, 1])}, TypeError, "ids must be integers"),
        ({"ids": None}, TypeError, "ids must be integers"),
        ({"num_segments": -1}, ValueError, "must not be negative"),
        ({"num_segments": 0}, IndexError, "holds 1"),
    )
    def test_nonsense_is_refused(self, changes, error, message):
        with self.assertRaisesRegex(error, message):
            js.segment_sum([1, 2], dataclasses.replace(js.Segments.from_ids([0, 1]), **changes))


class UseTest(parameterized.TestCase):
    @on_both(name=NAMES)
    @pytest.mark.sample(4)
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
    @pytest.mark.sample(1)
    def test_gradients_in_ranges(self, name):
        random = np.random.default_rng(0)
        data = random.uniform(0.5, 1.5, (9000, 16)).astype(np.float32)
        ids = np.sort(random.integers(-1, 1501, 9000))

        def loss(implementation, x, ids):
            result = segment(name, implementation)(x, ids, 1500)
            return jnp.sin(jnp.where(jnp.isfinite(result), result, 0)).mean() * 100

        run = jax.jit(jax.value_and_grad(loss, 1), static_argnums=0)
        segments = js.Segments.from_ids(ids, 1500, indices_are_sorted=True)
        assert_trees_close(run("native", data, segments), run("xla", data, ids), 1e-4)

    @parameterized.product(name=("sum", "argmax", "gather_reduce"), case=(0, 1, 2, 3, 4))
    @pytest.mark.sample(5)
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
        firsts = np.where(counts, (ids == np.arange(2048)[:, None]).argmax(1), -(2**31))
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
