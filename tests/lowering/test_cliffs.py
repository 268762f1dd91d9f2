"""Programs around a call on which the default must not need far more than XLA or JAX does.

They are judged by what is compiled. `python -m benchmarks.cliffs` times the same kinds.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jaxscatter as js
from tests.support import assert_close, assert_trees_close, lowered_text, uses_kernel

pytestmark = [pytest.mark.cpu, pytest.mark.sample(1)]

MIB = 1 << 20


def array(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def temporary(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


_TABLES = {
    "cast": lambda w, n: w.astype(jnp.bfloat16),
    "scaled": lambda w, n: w * n.astype(w.dtype),
    "quantised": lambda w, n: w.astype(np.int8).astype(w.dtype) * w[:, :1],
    "transposed": lambda w, n: w.reshape(768, -1).T,
    "sliced": lambda w, n: w[:, :256],
    "one layer": lambda w, n: w.reshape(2, -1, 768)[n],
}


class ProducerTest(parameterized.TestCase):
    @parameterized.product(table=tuple(_TABLES), within=("main", "jit", "gather_reduce"))
    @pytest.mark.sample(6)
    def test_a_lookup_does_not_build_its_table(self, table, within):
        lookup = {
            "main": js.gather_slices,
            "jit": jax.jit(js.gather_slices),
            "gather_reduce": lambda x, i: js.gather_reduce(x, i, i // 8, 64),
        }[within]
        arguments = array(50_258, 768), array(dtype=np.int32), array(512, dtype=np.int32)
        make = _TABLES[table]
        builtin = temporary(lambda w, n, i: make(w, n)[i], *arguments)
        self.assertLess(
            temporary(lambda w, n, i: lookup(make(w, n), i), *arguments), builtin + 4 * MIB
        )

    def test_a_stored_table_still_gets_the_kernel(self):
        arguments = array(50_258, 768), array(512, dtype=np.int32)
        self.assertTrue(uses_kernel(lowered_text(js.gather_slices, *arguments)))


class ConsumerTest(parameterized.TestCase):
    def test_products_of_chosen_columns(self):
        def program(take, x, columns):
            return jax.vmap(lambda c: take(x, c).prod(1).mean())(columns)

        arguments = array(20_000, 60), array(400, 3, dtype=np.int32)
        ours = temporary(partial(program, partial(js.gather_slices, axis=1)), *arguments)
        self.assertLess(ours, 1.1 * temporary(partial(program, lambda x, c: x[:, c]), *arguments))

    def test_products_of_rows(self):
        arguments = array(5000, 64), array(20_000, 3, dtype=np.int32)
        self.assertLess(temporary(lambda x, i: js.gather_slices(x, i).prod(1), *arguments), MIB)


class DerivativeTest(parameterized.TestCase):
    @parameterized.product(count=(64, 2048), call=("gather", "gather_reduce"))
    def test_lookups_in_a_loop_add_straight_to_their_gradient(self, count, call):
        def loss(table, ids):
            def read(total, i):
                rows = (
                    js.gather_slices(table, i)
                    if call == "gather"
                    else js.gather_reduce(table, i, 0 * i, 1)
                )
                return total + rows.sum(), None

            return jax.lax.scan(read, 0.0, ids)[0]

        table, ids = jnp.ones((40_000, 64)), np.random.default_rng(0).zipf(1.5, (3, count)) % 40_000
        compiled = jax.jit(jax.grad(loss)).lower(table, ids).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, table.nbytes // 2)
        assert_close(compiled(table, ids)[:, 0], np.bincount(ids.ravel(), minlength=40_000))

    @parameterized.parameters("max", "min", "mul", "mean", "update", "add")
    def test_a_scan_keeps_no_table_for_each_step(self, reduction):
        def loss(table, ids, updates):
            def write(table, step):
                return js.scatter_elements(table, *step, reduction=reduction), None

            return jax.lax.scan(write, table, (ids, updates))[0].sum()

        arguments = array(300_000), array(200, 4, dtype=np.int32), array(200, 4)
        self.assertLess(temporary(jax.grad(loss, (0, 2)), *arguments), 7 * MIB)

    @parameterized.product(
        reduction=("max", "mul", "mean"), count=(6, 40), include_self=(False, True)
    )
    def test_few_updates_differentiate_as_many_do(self, reduction, count, include_self):
        random = np.random.default_rng(0)
        table, updates = (random.choice(np.float32([0.5, 1, 2]), (n, 2)) for n in (20_000, count))
        ids = random.integers(0, 5, count)

        def loss(table, updates):
            options = {"reduction": reduction, "include_self": include_self}
            return jnp.sin(js.scatter_slices(table, ids, updates, **options)[:5]).sum()

        gradient = jax.jit(jax.grad(loss, (0, 1)))
        of_table, of_updates = gradient(table, updates)
        assert_trees_close((of_table[:5], of_updates), gradient(table[:5], updates))

    @parameterized.parameters("max", "mean", "var", "std", "logsumexp", "softmax", "log_softmax")
    def test_a_scan_of_statistics_keeps_no_table_either(self, name):
        fill = {} if "softmax" in name else {"fill_value": 0}

        def loss(length, data, ids):
            def step(x, i):
                return jnp.sin(getattr(js, f"segment_{name}")(x, i, length, **fill)[:4]).sum()

            return jax.lax.map(lambda pair: step(*pair), (data, ids)).sum()

        random = np.random.default_rng(0)
        arguments = random.normal(size=(200, 4)).astype("f4"), random.integers(0, 4, (200, 4))
        sparse, dense = (jax.jit(jax.value_and_grad(partial(loss, n))) for n in (300_000, 4))
        self.assertLess(temporary(sparse, *arguments), 16 * MIB)
        assert_trees_close(sparse(*arguments), dense(*arguments), 1e-4)

    @parameterized.parameters(300, 30_000)
    def test_the_derivative_of_a_product_is_a_short_program(self, count):
        gradient = jax.grad(lambda x, ids: js.segment_prod(x, ids, 100).sum())
        text = lowered_text(gradient, array(count), array(count, dtype=np.int32))
        self.assertNotIn("stablehlo.sort", text)
        self.assertLess(text.count("\n"), 500)

    @parameterized.parameters(
        ((64,), (64,), np.float32),
        ((4, 16), (1, 16), np.float32),
        ((64,), (64,), jnp.bfloat16),
        ((4, 16), (1, 16), jnp.bfloat16),
    )
    def test_weights_cost_no_row_for_each_edge(self, row, weight, dtype):
        edges = 100_000
        segments = jax.eval_shape(
            partial(js.Segments.from_ids, num_segments=500), array(edges, dtype=np.int32)
        )
        arguments = array(500, *row, dtype=dtype), array(edges, *weight, dtype=dtype)

        def run(x, weights, sources, segments):
            result, pull = jax.vjp(
                lambda x, w: js.gather_reduce(x, sources, segments, weights=w), x, weights
            )
            return result, pull(result)

        self.assertLess(temporary(run, *arguments, segments.ids, segments), edges * 64 // 2)

    def test_weights_that_skip_an_axis(self):
        random = np.random.default_rng(0)
        x, weights = (random.normal(size=s).astype("f4") for s in ((5, 2, 3, 4), (9, 1, 3, 1)))
        sources, ids, fill = (
            *random.integers(0, 5, (2, 9)),
            np.float32(np.arange(8).reshape(2, 1, 4)),
        )
        expected = np.zeros((6, 2, 3, 4))
        np.add.at(expected, ids, x[sources] * weights)
        expected[np.bincount(ids, minlength=6) == 0] = fill
        assert_close(
            js.gather_reduce(x, sources, ids, 6, weights=weights, fill_value=fill), expected
        )
