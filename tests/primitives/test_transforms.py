"""Compositions with vmap, scan, checkpoint, export, checkify and sharding."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.experimental import checkify

import jaxscatter as js
from jaxscatter._layout import Indexing
from jaxscatter._primitives import gather, scatter
from jaxscatter._reductions import ADD
from tests.support import (
    REDUCTIONS,
    assert_close,
    assert_trees_close,
    lowered_text,
    on_both,
    reference,
    uses_kernel,
)
from tests.support.problems import FORMS
from tests.support.transforms import looped, subsets

pytestmark = [pytest.mark.sample(1), pytest.mark.unoptimised]

SHAPES = {  # of the indices and the values, for data of shape (2, 4, 3)
    "elements": ((2, 5, 2), (2, 5, 2), {"axis": 1}),
    "slices": ((5,), (2, 5, 3), {"axis": 1}),
    "nd": ((2, 5, 1), (2, 5, 3), {"batch_dims": 1}),
}


def draw(form, batches=((), (), ())):
    random, shapes = np.random.default_rng(0), ((2, 4, 3), *SHAPES[form][:2])
    shapes = [batch + shape for batch, shape in zip(batches, shapes, strict=False)]
    arrays = [random.integers(-4, 5, shape, np.int32) for shape in shapes]
    return [x if number == 1 else x.astype(np.float32) for number, x in enumerate(arrays)]


def pair(form, operation, **options):
    """Our function and its reference."""
    kind, shared = "gather" if operation == "gather" else "scatter", dict(SHAPES[form][2])
    if kind == "scatter":
        shared["reduction"] = operation
    ours = partial(getattr(js, f"{kind}_{form}"), **shared, **options)
    return ours, partial(getattr(reference, kind), form, **shared)


class VmapTest(parameterized.TestCase):
    @on_both(form=FORMS, operation=("gather", "add", "update"))
    def test_every_combination(self, implementation, form, operation):
        ours, theirs = pair(form, operation, mode="checkify", implementation=implementation)
        calls, expected = [], []
        for mapped in subsets(2 if operation == "gather" else 3):
            arrays = draw(form, [(3,) * m for m in mapped])
            for axis in (0, 1, -1):
                axes = tuple(axis if m else None for m in mapped)
                moved = [
                    np.moveaxis(x, 0, axis) if m else x for x, m in zip(arrays, mapped, strict=True)
                ]
                calls.append((jax.vmap(ours, axes), moved))
                expected.append(looped(theirs, mapped)(*arrays))

        def run_all(arguments):
            return [call(*each) for (call, _), each in zip(calls, arguments, strict=True)]

        arguments = [each for _, each in calls]
        assert_trees_close(jax.jit(run_all)(arguments), expected)
        self.assertNotRegex(str(jax.make_jaxpr(run_all)(arguments)), "while|scan")

    @on_both(operation=("gather", *REDUCTIONS))
    def test_nested(self, implementation, operation):
        ours, theirs = pair("slices", operation, mode="checkify", implementation=implementation)
        choices = subsets(2 if operation == "gather" else 3)
        pairs = list(itertools.product(choices, choices))
        for outer, inner in (
            pairs if operation in ("gather", "add") else pairs[len(operation) :: 13]
        ):
            arrays = draw("slices", [(3,) * (a + b) for a, b in zip(outer, inner, strict=True)])
            axes = [tuple(0 if m else None for m in mapped) for mapped in (inner, outer)]
            actual = jax.jit(jax.vmap(jax.vmap(ours, axes[0]), axes[1]))(*arrays)
            assert_close(actual, looped(looped(theirs, inner), outer)(*arrays))

    @on_both(form=FORMS)
    def test_gradient_of_a_shared_table(self, implementation, form):
        ours, _ = pair(form, "gather", mode="wrap", implementation=implementation)
        data, indices = draw(form, ((), (3,)))
        actual = jax.grad(lambda x: jax.vmap(ours, (None, 0))(x, indices).sum())(data)
        options = {"reduction": "add", "mode": "wrap", **SHAPES[form][2]}
        counts = [reference.scatter(form, 0 * data, i, np.float32(1), **options) for i in indices]
        assert_close(actual, sum(counts))

    def test_discarded_lanes_may_be_out_of_range(self):
        def read(i):
            return jax.lax.cond(i < 3, lambda: js.gather_slices(jnp.arange(3.0), i), lambda: -1.0)

        assert_close(jax.vmap(read)(jnp.array([2, 3])), [2, -1])


class ControlFlowTest(parameterized.TestCase):
    @on_both(checkpointed=(False, True))
    def test_scan(self, implementation, checkpointed):
        ids = np.array([[0, 2, 2], [1, 1, 3], [3, 0, 2]])

        def loss(take, add, x):
            def step(x, i):
                return add(x, i[::-1], jnp.sin(take(x, i))), None

            return (
                jax.lax.scan(jax.checkpoint(step) if checkpointed else step, x, ids)[0] ** 2
            ).sum()

        ours = (partial(f, implementation=implementation) for f in (js.gather, js.scatter_add))
        builtin = (lambda x, i: x[i], lambda x, i, u: x.at[i].add(u))
        results = (
            jax.value_and_grad(partial(loss, *ops))(jnp.arange(4.0)) for ops in (ours, builtin)
        )
        assert_trees_close(*results)

    def test_without_jit(self):
        with jax.disable_jit():
            assert_close(js.segment_softmax([1.0, 1, 5], [0, 0, 1]), [0.5, 0.5, 1])

    @on_both()
    def test_checkify(self, implementation):
        x = jnp.zeros(3)
        for function in (partial(js.gather, x), partial(js.scatter_add, x, updates=1)):
            function = partial(function, mode="checkify", implementation=implementation)
            checked = jax.jit(checkify.checkify(function))
            self.assertIsNone(checked(jnp.array([0, -3]))[0].get())
            self.assertRegex(checked(jnp.array([0, 7]))[0].get(), r"index \[7\] at flat position 1")


class LoweringTest(parameterized.TestCase):
    @parameterized.product(platform=("cuda", "tpu"), operation=("gather", *REDUCTIONS))
    def test_accelerators(self, platform, operation):
        for form, dtype in zip(FORMS, (np.float32, jnp.bfloat16, np.float32), strict=True):
            ours, _ = pair(form, operation, deterministic=form == "nd")
            data, indices, updates = draw(form)
            rest = () if operation == "gather" else (updates.astype(dtype),)
            gradient = jax.value_and_grad(lambda *arrays: ours(*arrays).sum())  # noqa: B023
            text = lowered_text(gradient, data.astype(dtype), indices, *rest, platform=platform)
            self.assertIn("stablehlo.scatter", text)
            self.assertNotIn("custom_call", text)

    @parameterized.parameters(np.float32, np.complex64)
    def test_long_sums_need_no_float64_on_a_tpu(self, dtype):
        data, ids = jnp.full(1 << 17, 0.1, dtype), jnp.zeros(1 << 17, int)
        mean = jax.jit(partial(js.segment_mean, num_segments=2))
        exported = jax.export.export(mean, platforms=("cpu", "tpu"))(data, ids)
        self.assertNotIn("f64", exported.mlir_module())
        assert_close(exported.call(data, ids), [0.1, 0], 1e-6)

    @parameterized.product(count=(16, 17, 200), dtype=("i1", "u4", "i8"))
    def test_small_scatters_mark_a_lost_update(self, count, dtype):
        data, updates = np.zeros(5, np.float32), np.ones(count, np.float32)
        for place, index in ((0, 4), (0, 5), (-1, -5), (-1, -6), (9, np.iinfo(dtype).max)):
            indices = (np.arange(count) % 5).astype(dtype)
            indices[place] = np.array(index).astype(dtype)
            with jax.enable_x64(True):
                actual = jax.jit(partial(js.scatter_add, mode="checkify"))(data, indices, updates)
            assert_close(actual, reference.scatter("elements", data, indices, updates, "add"))

    @pytest.mark.cpu
    def test_default_choice(self):
        small, large = jnp.zeros(10_000, int), jnp.zeros(200_000, int)
        for function in (js.gather, lambda x, i: js.scatter_add(x, i, 1)):
            self.assertFalse(uses_kernel(lowered_text(function, small, small)))
            self.assertTrue(uses_kernel(lowered_text(function, large, large)))
            self.assertFalse(uses_kernel(lowered_text(function, large, large, platform="cuda")))
            exported = jax.export.export(jax.jit(function))(large, large)
            self.assertNotIn("custom_call", exported.mlir_module())
        self.assertFalse(
            uses_kernel(lowered_text(partial(js.gather, implementation="xla"), large, large))
        )

    @pytest.mark.cpu
    def test_native_refuses_where_it_cannot_run(self):
        function, x = partial(js.gather, implementation="native"), jnp.zeros(3, int)
        with self.assertRaisesRegex(ValueError, "cannot run here.*for tpu"):
            lowered_text(function, x, x, platform="tpu")
        with self.assertRaisesRegex(ValueError, "cannot run here.*exported"):
            jax.export.export(jax.jit(function))(x, x)

    @parameterized.parameters("gather", *REDUCTIONS)
    def test_export_with_symbolic_shapes(self, operation):
        ours, theirs = pair("slices", operation)
        arrays = draw("slices")[: 2 if operation == "gather" else 3]
        specs = jax.export.symbolic_args_specs(arrays, ["b, n, 3", "e", "b, e, 3"][: len(arrays)])
        exported = jax.export.export(jax.jit(ours), platforms=("cpu", "cuda", "tpu"))(*specs)
        assert_close(exported.call(*arrays), theirs(*arrays))

    @parameterized.parameters(
        ((4, 3), (5, 3), (5, 1, 2), np.int32, ValueError),
        ((4, 3), (5, 4), (5, 1, 1), np.int32, ValueError),
        ((4, 3), (5, 3), (4, 1, 1), np.int32, ValueError),
        ((4, 3), (5, 3), (5, 1), np.int32, ValueError),
        ((4, 3), (5, 3), (5, 1, 1), np.float32, TypeError),
    )
    @pytest.mark.sample(None)
    def test_shape_rules(self, table, values, indices, index_dtype, error):
        table, indices, rows = jnp.zeros(table), jnp.zeros(indices, index_dtype), Indexing(0, 1)
        with self.assertRaises(error):
            gather(table, indices, rows, values)
        with self.assertRaises(error):
            scatter(table, jnp.zeros(values), indices, rows, ADD)
