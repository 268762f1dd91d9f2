"""Input as users pass it, and the errors that bad input gets."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jaxscatter as js
from tests.support import assert_close, on_both
from tests.support.problems import INDEX_DTYPES

x3, x23 = np.zeros(3, np.float32), np.zeros((2, 3), np.float32)


def abstractly(function, *shapes):
    return jax.eval_shape(function, *(jax.ShapeDtypeStruct(shape, np.int8) for shape in shapes))


ERRORS = [
    (TypeError, "gather_elements: indices must be integers.*float64", lambda: js.gather(x3, [1.0])),
    (TypeError, "bool.*nonzero", lambda: js.gather_slices(x3, x3 > 0)),
    (ValueError, "indices must be rectangular", lambda: js.gather_nd(x23, [[0], [0, 1]])),
    (TypeError, "data must be an array of numbers", lambda: js.gather(["a"], [0])),
    (IndexError, r'3 at position \(1,\).*\[-3, 2\].*mode="drop"', lambda: js.gather(x3, [0, 3])),
    (IndexError, r"-4 at", lambda: js.scatter_add(x3, jnp.array([-4]), 1)),
    (IndexError, r"-1 at.*\[0, 2\]", lambda: js.gather(x3, [-1], wrap_negative_indices=False)),
    (IndexError, r"2 at position \(1, 0\).*length 2", lambda: js.gather_nd(x23, [[1, 2], [2, 0]])),
    (IndexError, r"\(0, 1\).*length 2", lambda: js.gather_nd(x23, [[1, 2], [2, 0]], index_axis=0)),
    (IndexError, "4294967297", lambda: js.gather(x3, np.array([2**32 + 1]))),
    (IndexError, str(2**70), lambda: js.gather(x3, [2**70])),
    (IndexError, "No index is valid", lambda: js.gather(x3[:0], [0])),
    (IndexError, "holds 5", lambda: jax.jit(lambda x: js.gather(x, np.array([5])))(x3)),
    (ValueError, "data is a scalar", lambda: js.scatter_slices(1.0, 0, 1)),
    (ValueError, r"axis is 2.*\[-2, 1\]", lambda: js.gather_slices(x23, 0, axis=2)),
    (TypeError, "static_argnames", lambda: jax.jit(js.gather)(x3, jnp.array([0]), 0)),
    (ValueError, "rank of data.*gather_slices", lambda: js.gather(x23, [0])),
    (ValueError, "longer than data's.*axis 0", lambda: js.gather(x23, [[0]] * 3, axis=1)),
    (ValueError, r"updates has shape \(2,\).*\(1,\)", lambda: js.scatter_add(x3, [0], [1, 2])),
    (ValueError, "3 coordinates.*index_axis", lambda: js.gather_nd(x23, [[0, 0, 0]])),
    (ValueError, "same batch shape", lambda: js.gather_nd(x23, [[0]], batch_dims=1)),
    (ValueError, "batch_dims is -1", lambda: js.gather_nd(x23, [[0]], batch_dims=-1)),
    (ValueError, "'strict', 'drop'.*'raise'", lambda: js.gather(x3, [0], mode="raise")),
    (ValueError, "reduction='add'", lambda: js.scatter_nd(x3, [0], 1, mode="add")),
    (ValueError, "implementation", lambda: js.gather(x3, [0], implementation="cuda")),
    (TypeError, "keyword argument 'dim'", lambda: js.gather(x3, [0], dim=0)),
    (ValueError, "mean 'add'", lambda: js.scatter_nd(x3, [0], 1, reduction="sum")),
    (ValueError, "mean 'max'", lambda: js.scatter_nd(x3, [0], 1, reduction="amax")),
    (ValueError, "mean 'update'", lambda: js.scatter_nd(x3, [0], 1, reduction=None)),
    (ValueError, "sub", lambda: js.scatter_nd(x3, [0], 1, reduction="sub", include_self=False)),
    (TypeError, "'mean'.*bool", lambda: js.scatter_nd([True], [0], True, reduction="mean")),
    (TypeError, "'max'.*complex", lambda: js.scatter_nd([1j], [0], 1, reduction="max")),
    (TypeError, "'add'.*key", lambda: js.scatter_add(*[(k := jax.random.key(0)[None]), [0], k])),
    (TypeError, "cannot be cast to int32", lambda: js.scatter_add([0], [0], 1.0)),
    (TypeError, "cannot be cast to float32", lambda: js.scatter_add(x3, [0], 1j)),
    (TypeError, "int8 cannot hold", lambda: js.scatter_add(np.int8([0]), [0], jnp.array([1]))),
    (TypeError, "uint32 cannot hold", lambda: js.scatter_add(np.uint32([0]), [0], np.int8([1]))),
    (OverflowError, "300.*int8", lambda: js.scatter_add(np.int8([0]), [0], 300)),
    (OverflowError, "-1.*uint8", lambda: js.scatter_add(np.uint8([0]), [0], [-1])),
    (OverflowError, "float16", lambda: js.scatter_add(np.float16([0]), [0], 1e6)),
    (OverflowError, "int32", lambda: js.scatter_add([0], [0], np.array([2**40]))),
    (OverflowError, "data holds", lambda: js.gather(np.array([2**40]), [0])),
    (OverflowError, "300", lambda: js.scatter_add(np.int8([0]), [0, 0], jnp.full(2, 300))),
    (OverflowError, "indices", lambda: jax.jit(lambda i: js.gather(x3, [i, np.int64(2**32)]))(0)),
    (
        TypeError,
        "static_argnames",
        lambda: jax.jit(js.segment_sum, static_argnums=2)(x3, x3.astype(int), 1, False, True),
    ),
    (ValueError, "padding", lambda: js.segment_sum([1], [0], wrap_negative_indices=True)),
    (TypeError, "fill_value", lambda: js.gather([0], [0], fill_value=np.nan)),
    (ValueError, "segment_ids has shape", lambda: js.segment_sum(x23, [0, 1, 2])),
    (ValueError, "Pass num_segments", lambda: jax.jit(js.segment_sum)(x3, jnp.arange(3))),
    (ValueError, "negative", lambda: js.segment_sum(x3, [0, 0, 0], -1)),
    (TypeError, "segment_softmax.*complex", lambda: js.segment_softmax([1j], [0])),
    (ValueError, r"limit of 2\*\*31\.", lambda: js.segment_sum([1], np.array([2**40]))),
    (ValueError, r"axis of 2147483648.*limit", lambda: js.segment_sum([1], [0], 2**31)),
    (ValueError, "indexed axis.*x64", lambda: abstractly(js.gather, (2**31,), (1,))),
    (ValueError, "count.*x64", lambda: abstractly(js.scatter_slices, (3,), (2**16, 2**16), ())),
]


class InputTest(parameterized.TestCase):
    @parameterized.parameters(ERRORS)
    def test_errors(self, error, pattern, call):
        with self.assertRaisesRegex(error, pattern):
            call()

    @on_both()
    def test_containers(self, implementation):
        read = partial(js.gather_slices, implementation=implementation)
        data, indices = np.arange(20.0)[::-2], np.array([9, 0, -1, 0, 2, 0])[::2]
        spellings = [indices, indices.tolist(), tuple(indices), indices.astype(">i2")]
        for spelling in (*spellings, jnp.array(indices), list(jnp.array(indices))):
            assert_close(read(data, spelling), data[indices])
            assert_close(read(data.tolist(), spelling), data[indices])
        assert_close(jax.jit(lambda i: read(data, [i, 1]))(3), data[[3, 1]])
        assert_close(read(data, range(2)), data[:2])
        assert_close(read(data, 4), data[4])
        assert_close(read(data, []), data[:0])

    @on_both(dtype=INDEX_DTYPES)
    def test_extreme_indices_without_x64(self, implementation, dtype):
        data, info = np.arange(300), np.iinfo(dtype)
        values = [info.min, info.max, info.max // 2 + 2, 127, -1 if info.min else 1]
        expected = {
            "drop": [i % 300 if -300 <= i < 300 else -1 for i in values],
            "clip": [min(max(i + 300 * (i < 0), 0), 299) for i in values],
            "wrap": [i % 300 for i in values],
        }
        for mode, positions in expected.items():
            options = {"mode": mode, "fill_value": -1, "implementation": implementation}
            assert_close(js.gather(data, np.array(values, dtype), **options), positions)

    @parameterized.parameters(False, True)
    def test_python_integers_past_64_bits(self, x64):
        with jax.enable_x64(x64):
            for values in ([2**64 + 1, -(2**70), 1], [2**63 + 1, -4, 1]):
                assert_close(js.gather([0, 1, 2], values, mode="wrap"), [i % 3 for i in values])
                assert_close(js.gather([0, 1, 2], values, mode="clip"), [2, 0, 1])

    def test_updates_that_may_be_cast(self):
        for dtype, updates in [
            (np.int8, [1]),
            (np.int32, np.ones(1, np.int64)),
            (np.int16, jnp.ones(1, np.uint8)),
            (jnp.bfloat16, jnp.ones(1)),
            (np.complex64, True),
        ]:
            result = js.scatter_add(np.ones(1, dtype), [0], updates)
            self.assertEqual(result.dtype, dtype)
            assert_close(result, [2])
        assert_close(jax.jit(lambda u: js.scatter_add(np.int8([1]), [0], u))(2), [3])

    @on_both()
    def test_inputs_are_not_modified(self, implementation):
        for data in (np.zeros(1 << 17, np.float32), jnp.zeros(1 << 17)):
            indices = np.arange(-len(data), 0)
            assert_close(js.scatter_add(data, indices, 1, implementation=implementation).min(), 1)
            self.assertEqual((np.asarray(data).max(), indices.max()), (0, -1))


class RemedyTest(parameterized.TestCase):
    """Each refusal names a remedy, and following it gives the right value."""

    def test_masked_data(self):
        data, ids = np.ma.masked_equal([1, 3, -9999.0], -9999), np.zeros(3, int)
        for masked in (data, [data]):
            with self.assertRaisesRegex(TypeError, r"np.where\(np.ma.getmaskarray\(x\), -1, ids"):
                js.segment_mean(masked, ids, axis=-1)
        unmasked = np.where(np.ma.getmaskarray(data), -1, ids.astype(int))
        assert_close(js.segment_mean(data.filled(0), unmasked), [2])
        with self.assertRaisesRegex(TypeError, "one column at a time"):
            js.segment_mean(np.ma.masked_equal([[1, 2], [3, 4]], 4), [0, 1])
        assert_close(js.segment_mean(data[:2], ids[:2]), [2])  # nothing in it is masked

    def test_every_argument_refuses_a_mask(self):
        masked, plain = np.ma.masked_equal([0, 1], 1), [0, 1]
        for call in (
            lambda: js.gather(masked, plain),
            lambda: js.gather(plain, masked),
            lambda: js.gather(plain, plain, mode="drop", fill_value=masked),
            lambda: js.scatter_add(plain, plain, masked),
            lambda: js.scatter_add([0.0], [0], np.ma.masked),
            lambda: js.segment_count(masked),
            lambda: js.gather_reduce(plain, masked, plain),
            lambda: js.gather_reduce(plain, plain, plain, weights=masked),
            lambda: js.Segments.from_lengths(masked),
        ):
            with self.assertRaisesRegex(TypeError, "has masked entries"):
                call()

    def test_missing_indices_are_skipped_and_negative_ones_kept(self):
        floats = np.float32([-1, np.nan, 1])
        masked = np.ma.masked_equal(np.int8([-1, 9, 1]), 9)
        for x, remedy in (
            (floats, "np.nan_to_num(np.float64(x), nan=2**31 - 1).astype(int)"),
            (masked, "x.astype(int).filled(2**31 - 1)"),
        ):
            with self.assertRaisesRegex(TypeError, re.escape(remedy)):
                js.gather([1, 2, 3], x)
            assert_close(js.gather([1, 2, 3], eval(remedy), mode="drop"), [3, 0, 2])

    def test_tuples_of_arrays(self):
        indices = np.array([0, 2]), jnp.array([1, 0])
        with self.assertRaisesRegex(TypeError, "indices is a tuple of arrays.*jnp.stack"):
            js.scatter_nd(jnp.zeros((3, 3)), indices, [5, 7])
        with self.assertRaisesRegex(TypeError, "data is a tuple of arrays.*jax.tree.map"):
            jax.jit(lambda pair: js.segment_sum(pair, [0, 0]))(indices)
        for others in (([0, 2], [1, 0]), (range(2), [1, 0])):
            with self.assertRaisesRegex(TypeError, "indices is a tuple of arrays"):
                js.gather_nd(jnp.zeros((3, 3)), others)
        with self.assertRaisesRegex(TypeError, "the array that it holds"):
            js.gather_slices([1, 2], np.nonzero([0, 1]))
        stacked = jnp.stack(jnp.broadcast_arrays(*indices), axis=-1)
        assert_close(js.scatter_nd(jnp.zeros((3, 3)), stacked, [5, 7])[indices], [5, 7])
        assert_close(js.gather_nd(np.eye(3), (jnp.array(1), np.int8(1))), 1)  # one point

    @parameterized.parameters(
        ([0.0, 1], r"whole numbers, so use \.astype\(int\)"),
        ([0, np.nan], r"np.nan_to_num\(x, nan=-1\)"),
        ([0.5, 1], "pandas.factorize"),
        ([0, np.inf], "pandas.factorize"),
        (np.array(["a", np.nan], object), "pandas.factorize"),
        (["a", "b"], "pandas.factorize"),
        ([True, False], "one segment of False"),
    )
    def test_ids_that_are_not_integers(self, ids, remedy):
        with self.assertRaisesRegex(TypeError, remedy):
            js.segment_sum([1, 2], ids)
