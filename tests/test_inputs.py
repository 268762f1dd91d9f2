"""Input as users pass it, and the errors that bad input gets."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jaxscatter as js
from tests.problems import INDEX_DTYPES
from tests.support import assert_close, on_both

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
