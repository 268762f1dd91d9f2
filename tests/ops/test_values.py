"""Values of the scatters and gathers against the reference loops."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxscatter as js
from tests.support import IMPLEMENTATIONS, REDUCTIONS, assert_close, on_both, reference
from tests.support.problems import DTYPES, FORMS, Problem, allows

pytestmark = pytest.mark.sample(2)

OPERATIONS = ("gather", *REDUCTIONS)


def check(seed, **fixed):
    random = np.random.default_rng(seed)
    with jax.enable_x64(True):
        problem = Problem.draw(random, **fixed)
        problem.promises["unique_indices"] = False
        check_once = problem.checker(random, (*IMPLEMENTATIONS, None))
        for _ in range(4):
            check_once()


class PropertyTest(parameterized.TestCase):
    @parameterized.product(form=FORMS, rank=(1, 2, 3, 4, 5, 6))
    @pytest.mark.sample(1)
    def test_ranks(self, form, rank):
        @settings(max_examples=4)
        @given(st.integers(0, 2**32), st.sampled_from(OPERATIONS))
        def holds(seed, operation):
            check([seed, rank], form=form, rank=rank, operation=operation)

        holds()

    @parameterized.product(form=FORMS, operation=OPERATIONS)
    @pytest.mark.sample(3)
    def test_forms(self, form, operation):
        check([FORMS.index(form), OPERATIONS.index(operation)], form=form, operation=operation)

    @parameterized.parameters(
        (dtype, each) for dtype in DTYPES for each in OPERATIONS if allows(each, dtype)
    )
    @pytest.mark.sample(8)
    def test_dtypes(self, dtype, operation):
        check([DTYPES.index(dtype), OPERATIONS.index(operation)], dtype=dtype, operation=operation)


class ValueTest(parameterized.TestCase):
    @on_both(reduction=("update", "add", "mul", "mean"), dtype=(np.float32, jnp.bfloat16))
    def test_few_updates_into_a_large_table(self, implementation, reduction, dtype):
        data, updates = np.full((9000, 2), 3, dtype), np.arange(1, 13).reshape(6, 2).astype(dtype)
        indices, options = np.array([7, 8999, 7, -1, 9000, 7]), {"reduction": reduction}
        run = partial(js.scatter_slices, implementation=implementation, mode="checkify", **options)
        expected = reference.scatter("slices", data, indices, updates, **options)
        assert_close(jax.jit(run)(data, indices, updates), expected)

    @on_both(reduction=REDUCTIONS)
    def test_true_promises(self, implementation, reduction):
        data, updates = np.arange(12.0).reshape(6, 2), np.arange(2.0, 10).reshape(4, 2)
        indices = np.array([1, 2, 5, 9])
        promises = {"unique_indices": True, "indices_are_sorted": True, "mode": "checkify"}
        run = partial(js.scatter_slices, reduction=reduction, implementation=implementation)
        expected = reference.scatter("slices", data, indices, updates, reduction)
        assert_close(jax.jit(partial(run, **promises))(data, indices, updates), expected)

    @on_both(mode=("clip", "wrap"))
    def test_unique_indices_that_the_mode_makes_collide(self, implementation, mode):
        options = {"mode": mode, "unique_indices": True, "implementation": implementation}
        result = js.scatter_add(jnp.zeros(1, jnp.bfloat16), np.arange(600), 1, **options)
        assert_close(result, [600])

    @on_both(dtype=(np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64))
    def test_integer_mean_does_not_overflow(self, implementation, dtype):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        data, updates = (
            np.array([high, low], dtype),
            np.array([high, high - 1, low, low + 1], dtype),
        )
        with jax.enable_x64(np.dtype(dtype).itemsize == 8):
            options = {"reduction": "mean", "implementation": implementation}
            result = js.scatter_elements(data, [0, 0, 1, 1], updates, **options)
        assert_close(result, np.array([high - 1, low], dtype))

    @on_both(deterministic=(False, True))
    def test_updates_whose_own_product_overflows(self, implementation, deterministic):
        options = {"deterministic": deterministic, "implementation": implementation}
        result = js.scatter_elements([1e-30, 0], [0, 0, 1, 1], 1e30, reduction="mul", **options)
        assert_close(result, [1e30, 0])

    @on_both()
    def test_mean_of_equal_values_is_exact(self, implementation):
        ids = np.repeat(np.arange(120), np.arange(1, 121))
        result = js.segment_mean(jnp.ones((len(ids), 3)), ids, implementation=implementation)
        assert_close(result, np.ones((120, 3)), 0)

    @on_both(dtype=(np.float32, np.complex64, jnp.bfloat16))
    def test_long_sums_in_both_directions(self, implementation, dtype):
        ids, tenth = np.zeros(1 << 20, np.int32), np.array(0.1, dtype)
        expected, tolerance = [tenth.item() * len(ids), 0], max(1e-6, jnp.finfo(dtype).eps)
        read = partial(js.gather_slices, indices=ids, implementation=implementation)
        (total,) = jax.linear_transpose(read, jnp.zeros(2, dtype))(jnp.full(len(ids), tenth))
        assert_close(total, expected, float(tolerance))

    @on_both(dtype=(jnp.bfloat16, jnp.float16))
    def test_narrow_floats_round_to_nearest_even(self, implementation, dtype):
        bits = np.random.default_rng(0).integers(0, 1 << 16, (2, 20_000), np.uint16)
        x, y = bits.view(dtype)
        with np.errstate(all="ignore"):
            expected = (x.astype(np.float32) + y.astype(np.float32)).astype(dtype)
            normal = ~(np.minimum(abs(x), abs(y)).astype(np.float32) < 1e-30)
        options = {"unique_indices": True, "implementation": implementation}
        actual = np.asarray(js.scatter_add(x, np.arange(len(x)), y, **options))
        assert_close(actual[normal], expected[normal], 0)

    @on_both()
    def test_moves_keep_every_bit(self, implementation):
        bits = np.array([0x80000000, 1, 0x7FC00123, 0xFF800000], np.uint32)
        order, options = [3, 2, 1, 0], {"implementation": implementation}
        read = js.gather(bits.view(np.float32), order, **options)
        written = js.scatter_elements(jnp.zeros(4), order, read, **options)
        assert_close(np.asarray(written).view(np.uint32), bits)

    @on_both()
    def test_fill_values(self, implementation):
        read = partial(js.gather, jnp.ones(2), [0, 5], mode="drop", implementation=implementation)
        signs = [bool(np.signbit(read(fill_value=zero)[1])) for zero in (0.0, -0.0)]
        self.assertEqual(signs, [False, True])
        assert_close(jax.vmap(lambda x: read(fill_value=x))(jnp.array([2.0, 3])), [[1, 2], [1, 3]])
        assert_close(jax.grad(lambda x: read(fill_value=x).sum())(7.0), 1)

    @on_both(generator=("threefry2x32", "rbg"))
    def test_prng_keys(self, implementation, generator):
        keys = jax.random.split(jax.random.key(0, impl=generator), 6).reshape(2, 3)
        words, options = np.asarray(jax.random.key_data(keys)), {"implementation": implementation}
        read = js.gather(keys, [[2], [0]], axis=1, **options)
        assert_close(jax.random.key_data(read), words[[[0], [1]], [[2], [0]]])
        written = js.scatter_nd(keys, [[0, 1], [0, 1]], list(keys[1, :2]), **options)
        self.assertEqual(written.dtype, keys.dtype)
        assert_close(jax.random.key_data(written)[0], words[[0, 1, 0], [0, 1, 2]])

    def test_one_dropped_update_leaves_a_dynamic_slice_alone(self):
        def write(x, start, index):
            return js.scatter_slices(jax.lax.dynamic_slice(x, [start], [3]), index, -1, mode="drop")

        assert_close(jax.jit(write)(jnp.arange(8), 2, 4), [2, 3, 4])

    @pytest.mark.cpu
    def test_dtypes_narrower_than_a_byte(self):
        data = jnp.zeros(1 << 16, jnp.int4)
        assert_close(js.scatter_add(data, [1, 1], 3)[:3].astype(int), [0, 6, 0])
        with self.assertRaisesRegex(ValueError, "narrower than a byte"):
            js.scatter_add(data, [1], 3, implementation="native")
