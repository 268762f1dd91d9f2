"""A bad index raises where it can, and marks the value and every derivative elsewhere."""

import tempfile
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.experimental import checkify
from jax.sharding import AxisType

import jaxscatter as js
from jaxscatter.frontends import torch_scatter
from tests.support import (
    ON_CPU,
    REDUCTIONS,
    Library,
    assert_close,
    assert_refused,
    cpu_mesh,
    lowered_text,
    output_of,
    placed,
    start_python,
)
from tests.support.calls import CALLS, SIZES
from tests.support.problems import DTYPES, INDEX_DTYPES, allows
from tests.support.transforms import grad

pytestmark = [pytest.mark.cpu, pytest.mark.sample(1), pytest.mark.unoptimised]

DIFFERENTIABLE = [name for name in CALLS if "arg" not in name and "count" not in name]


def with_bad_index(call, random, dtype=np.int32):
    """The call's arguments, and the same with one index, of any array of them, too large."""
    good, count = call.arguments(), len(call.floats)
    good[count:] = [x.astype(dtype) for x in good[count:]]
    bad = [x.copy() for x in good]
    indices = bad[random.integers(count, len(bad))]
    indices.flat[random.integers(indices.size)] = random.choice(
        np.array([SIZES["n"] + 1, np.iinfo(dtype).max], dtype)
    )
    return good, bad


def derivatives(call, **options):
    """Functions of all the arguments, none of which returns the call's value."""
    count = len(call.floats)

    def along(slot, x, *arguments):
        return call.function(*arguments[:slot], x, *arguments[slot + 1 :], **options)

    def tangent(slot, *xs):
        return jax.jvp(lambda x: along(slot, x, *xs), (xs[slot],), (xs[slot],))[1]

    def gradient(slot, *xs):
        return jax.grad(lambda x: along(slot, x, *xs).sum())(xs[slot])

    def second(slot, *xs):
        return jax.grad(lambda x: (along(slot, x, *xs) ** 2).sum()), xs[slot]

    def curvature(slot, *xs):
        function, x = second(slot, *xs)
        return jax.jvp(function, (x,), (x,))[1]

    return [partial(f, slot) for f in (tangent, gradient, curvature) for slot in range(count)]


_TRANSFORMATIONS = {
    "jit": lambda f: f,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda *xs: jax.lax.map(lambda ys: f(*ys), [x[None] for x in xs]),
    "cond": lambda f: lambda *xs: jax.lax.cond(xs[0].size > xs[1].ndim, f, f, *xs),
    "while": lambda f: lambda *xs: jax.lax.fori_loop(0, 1, lambda *_: f(*xs), f(*xs)),
    "vmap of data": lambda f: lambda x, *xs: jax.vmap(lambda y: f(y, *xs))(jnp.stack([x, x])),
    "vmap": lambda f: lambda *xs: jax.vmap(f)(*(jnp.stack([x, x]) for x in xs)),
}


class RaisingTest(parameterized.TestCase):
    @parameterized.parameters(*enumerate(CALLS))
    @pytest.mark.sample(3)
    def test_every_call_and_derivative(self, seed, name):
        random, call = np.random.default_rng(seed), CALLS[name]
        good, bad = with_bad_index(call, random, INDEX_DTYPES[seed % 3])
        options = {"implementation": ON_CPU[seed % 2]}
        functions = [partial(call.function, **options)]
        if name in DIFFERENTIABLE:
            functions += derivatives(call, **options)[: 2 * len(call.floats)]
        for function in map(jax.jit, functions):
            assert_refused(function, *bad)
            self.assertFalse(np.isnan(function(*good)).any())  # and the process is still usable
        with self.assertRaises(IndexError):
            call.function(*bad, **options)

    @parameterized.parameters(*enumerate(DTYPES))
    def test_every_dtype_under_every_transformation(self, seed, dtype):
        random = np.random.default_rng(seed)
        operations = [x for x in ("gather", *REDUCTIONS) if allows(x, dtype)]
        for name, transform in _TRANSFORMATIONS.items():
            operation, index_dtype = random.choice(operations), INDEX_DTYPES[random.integers(8)]
            options = {"implementation": str(random.choice(ON_CPU))}

            def call(data, indices, operation=str(operation), options=options):
                if operation == "gather":
                    return js.gather(data, indices, **options)
                return js.scatter_elements(data, indices, data[:2], reduction=operation, **options)

            info = np.iinfo(index_dtype)
            wrong = [3, info.max, *([-4, info.min] if info.min else [])]
            index = wrong[random.integers(len(wrong))]
            arguments = np.ones(3, dtype), np.array([1, index], index_dtype)
            with self.subTest(name), jax.enable_x64(True):
                run = jax.jit(transform(call))
                if name == "vmap" and jnp.issubdtype(dtype, np.inexact):
                    self.assertTrue(np.isnan(np.asarray(run(*arguments))).any(-1).all())
                else:
                    assert_refused(run, *arguments, match=f" holds {index}, ")

    @parameterized.product(shape=((70_000,), (9000, 16)), order=("any", "ascending"))
    def test_a_kernel_finds_it_anywhere(self, shape, order):
        random = np.random.default_rng(0)
        total = jax.jit(
            partial(js.segment_sum, num_segments=2000, indices_are_sorted=order == "ascending")
        )
        ids = np.sort(random.integers(-1, 2001, shape[0]))
        for place in (0, shape[0] // 2, -1):
            bad = np.where(np.arange(shape[0]) == place % shape[0], 2001, ids)
            assert_refused(total, jnp.ones(shape), bad, match="holds 2001")
        assert_close(
            np.sum(np.asarray(total(jnp.ones(shape), ids))) / np.prod(shape[1:]),
            (ids % 2001 < 2000).sum(),
        )

    def test_the_message(self):
        assert_refused(
            jax.jit(js.gather_nd),
            jnp.ones((9, 3)),
            jnp.array([[8, 2], [-9, -4]]),
            match=r"gather_nd: indices holds -4, .* length 3\. The valid range is \[-3, 2\]\. "
            'If it is padding, pass mode="drop".',
        )
        lanes = jax.vmap(js.gather_slices, (None, 0))
        assert_refused(lanes, jnp.arange(3), jnp.array([0, 30]), match="holds 30, .* discarded")
        edges = jax.jit(jax.grad(lambda x, s: js.gather_reduce(x, s, [0], 9).sum()))
        assert_refused(edges, jnp.ones(4), jnp.array([5]), match="sources holds 5, .* or 4")

    def test_no_index_is_valid_on_an_empty_axis(self):
        assert_refused(jax.jit(js.gather), jnp.ones(0), jnp.array([0]), match="No index is valid")

    def test_a_branch_that_is_not_taken_does_not_raise(self):
        def read(x, i):
            return jax.lax.cond(i < 3, lambda: js.gather_slices(x, i), lambda: 0 * x[0])

        x, indices = jnp.arange(3.0), jnp.array([2, 7])
        assert_close(jax.jit(read)(x, indices[1]), 0)
        lanes = jax.vmap(read, (None, 0))
        assert_close(lanes(x, indices), [2, 0])
        assert_close(jax.grad(lambda x: lanes(x, indices).sum())(x), [0, 0, 1])

    def test_a_traced_python_integer_must_fit(self):
        write = jax.jit(partial(js.scatter_elements, jnp.zeros(1, np.int8), [0]))
        assert_close(write(-128), [-128])
        assert_refused(write, 300, match=r"updates holds 300, .* \[-128, 127\]")

    def test_the_persistent_cache_serves_a_checked_program(self):
        program = """if True:
            import sys, jax, jax.numpy as jnp, jaxscatter as js
            jax.config.update("jax_compilation_cache_dir", sys.argv[1])
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            x, i, hits = jnp.ones(3), jnp.array([7]), []
            jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
            try:
                jax.jit(js.gather)(x, i).block_until_ready()
            except jax.errors.JaxRuntimeError as error:
                print("holds 7" in str(error), "/jax/compilation_cache/cache_hits" in hits)
            assert "numba" not in sys.modules
        """
        directory = self.enter_context(tempfile.TemporaryDirectory())
        outputs = [output_of(start_python("-c", program, directory)).strip() for _ in range(2)]
        self.assertEqual(outputs, ["True False", "True True"])


class MarkTest(parameterized.TestCase):
    @parameterized.parameters(*enumerate(DIFFERENTIABLE))
    @pytest.mark.sample(2)
    def test_only_the_bad_lane_of_a_batch_is_marked(self, seed, name):
        call = CALLS[name]
        good, bad = with_bad_index(call, np.random.default_rng(seed))
        options = {"implementation": ON_CPU[1 - seed % 2]}
        functions = [partial(call.function, **options), *derivatives(call, **options)]
        functions = functions[
            : None if "mul" not in name and "prod" not in name else -len(call.floats)
        ]
        batch = jax.jit(jax.vmap(lambda *xs: [function(*xs) for function in functions]))
        for result in batch(*map(np.stack, zip(good, bad, strict=True))):
            self.assertEqual([np.isnan(lane).any() for lane in result], [False, True])

    @parameterized.product(name=("sum", "mean", "softmax"), padded=(False, True))
    def test_large_batches(self, name, padded):
        ids = np.random.default_rng(0).integers(-padded, 3000 + padded, (2, 9000))
        function = partial(getattr(js, f"segment_{name}"), num_segments=3000)
        both = jax.jit(jax.vmap(lambda x, i: jax.value_and_grad(lambda x: function(x, i).sum())(x)))
        self.assertFalse(any(np.isnan(x).any() for x in both(jnp.ones((2, 9000, 8)), ids)))
        ids[1, 77] = 3001
        value, gradient = both(jnp.ones((2, 9000, 8)), ids)
        assert_close(np.isnan(value), [False, True])
        assert_close(np.argwhere(np.isnan(gradient).any(-1)), [[1, 77]])

    @parameterized.product(
        name=("gather_nd", "scatter_slices max", "segment_mean", "gather_reduce add"),
        where=("export", AxisType.Auto, AxisType.Explicit),
    )
    def test_programs_that_cannot_raise(self, name, where):
        call = CALLS[name]
        run = jax.jit(call.with_gradients)
        for arguments, is_bad in zip(
            with_bad_index(call, np.random.default_rng(0)), (0, 1), strict=True
        ):
            if where == "export":
                results = jax.export.export(run)(*arguments).call(*arguments)
            else:
                mesh = cpu_mesh((4,), where)
                specs = (["x" if axis == "e" else None for axis in axes] for axes in call.axes)
                with jax.set_mesh(mesh):
                    results = run(
                        *(placed(mesh, x, *s) for x, s in zip(arguments, specs, strict=True))
                    )
            self.assertEqual({bool(np.isnan(x).any()) for x in jax.tree.leaves(results)}, {is_bad})

    @parameterized.product(reduction=("add", "mean", "mul", "max"), count=(2, 9))
    def test_resetting_position_0_keeps_the_mark(self, reduction, count):
        def total(data, indices):
            return js.scatter_elements(
                data, indices, 1, reduction=reduction, include_self=False
            ).sum()

        indices = jnp.zeros((1, count), int).at[0, 1].set(7)
        self.assertTrue(np.isnan(jax.vmap(jax.grad(total), (None, 0))(jnp.ones(3), indices)).any())

    def test_both_parts_of_a_complex_number_are_marked(self):
        for function in (js.gather, partial(js.scatter_add, updates=1)):
            result = jax.vmap(function, (None, 0))(jnp.ones(3, "c8"), jnp.array([[7]]))[0, 0]
            self.assertTrue(np.isnan(result.real) and np.isnan(result.imag))

    @parameterized.parameters(
        "segment_sum_csr", "segment_mean_csr", "segment_max_csr", "gather_csr"
    )
    def test_bad_offsets_in_a_front_end(self, name):
        def call(src, indptr):
            if name == "gather_csr":
                return torch_scatter.gather_csr(src[..., :2], indptr, src)
            return jax.tree.leaves(getattr(torch_scatter, name)(src, indptr))[0]

        both = jax.jit(jax.value_and_grad(lambda *xs: call(*xs).sum()))
        for shape in ((3,), (2, 3)):
            src, good, bad = (
                jnp.ones(shape),
                *(jnp.broadcast_to(jnp.array(x), shape) for x in ([0, 1, 3], [0, 9, 2])),
            )
            exported = jax.export.export(both)(src, good)
            for indptr, expected in ((good, False), (bad, True)):
                self.assertEqual(
                    {bool(np.isnan(x).any()) for x in exported.call(src, indptr)}, {expected}
                )
            assert_refused(both, src, bad, match="offsets holds 9")

    def test_a_front_end_raises_in_lanes_of_its_own(self):
        softmax = jax.jit(partial(torch_scatter.scatter_softmax, dim=1, dim_size=2))
        arguments = jnp.ones((2, 2)), jnp.array([[0, 1], [0, 7]])
        assert_refused(softmax, *arguments, match="holds 7(?!.*vmap)")
        self.assertTrue(np.isnan(jax.vmap(softmax)(*(x[None] for x in arguments))).any())

    def test_an_exported_integer_holds_the_fill_value(self):
        arguments, least = (jnp.arange(3), jnp.array([1, 7])), np.iinfo(np.int32).min
        for function, expected in (
            (js.gather, [1, least]),
            (partial(js.scatter_add, updates=5), [least, 6, 2]),
        ):
            assert_close(
                jax.export.export(jax.jit(function))(*arguments).call(*arguments), expected
            )

    @parameterized.parameters("cuda", "tpu")
    def test_an_accelerator_gets_no_custom_call(self, platform):
        call = CALLS["scatter_slices max"]
        text = lowered_text(call.with_gradients, *call.arguments(), platform=platform)
        self.assertNotIn("custom_call", text)

    def test_checkify_reports_and_does_not_raise(self):
        write = checkify.checkify(partial(js.scatter_add, updates=True, mode="checkify"))
        error, _ = jax.jit(write)(jnp.zeros(3, bool), jnp.array([1, 7]))
        self.assertIn("index [7]", error.get())


def _write_in_turn(js, positions):
    def write(table, position):
        return js.scatter_slices(table, position, 1), None

    return jax.lax.scan(write, jnp.zeros(3, int), positions)[0]


# Functions of indices that are bad, whether those are traced or not.
BAD_INDICES = {
    "marks_that_cancel": (lambda js, i: js.gather([5, 6, 7], i).sum(), [1, 9, 9]),
    "bool_scatter": (lambda js, i: js.scatter_elements(jnp.zeros(3, bool), i, True), [1, 7]),
    "gradient": (lambda js, i: grad(lambda d: js.gather(d, i) ** 2, [0, 1, 2]), [1, 7]),
    "large_segment_id": (lambda js, i: js.segment_sum([1, 2, 4, 8], i, 3), [0, 1, 2, 5]),
    "large_source": (lambda js, i: js.gather_reduce(jnp.ones((4, 2)), i, [0, 0]), [0, 99]),
}


class HiddenIndexTest(parameterized.TestCase):
    @parameterized.product(fault=list(BAD_INDICES), implementation=ON_CPU)
    @pytest.mark.sample(None)
    def test_bad_index(self, fault, implementation):
        function, indices = BAD_INDICES[fault]
        with self.assertRaises(IndexError):
            function(Library(implementation), indices)
        assert_refused(jax.jit(partial(function, Library(implementation))), jnp.array(indices))

    @parameterized.parameters(*ON_CPU)
    def test_a_mark_that_a_later_step_would_overwrite(self, implementation):
        assert_refused(_write_in_turn, Library(implementation), jnp.array([1, 7, 0]))
