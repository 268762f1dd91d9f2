"""Programs that are rare, or at the border of what a chain can hold."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxscatter as js
from tests.support import assert_close, cpu_mesh, placed
from tests.support.accelerated import assert_agree, loops

accelerate = partial(js.accelerate, budget=256)
X = np.linspace(-1, 2, 48, dtype="f4").reshape(12, 4)
SENDERS, RECEIVERS = np.random.default_rng(0).integers(0, 12, (2, 200), "i4")


def total(rows):
    return jax.ops.segment_sum(rows, RECEIVERS, 12)


def test_a_cotangent_that_ignores_the_others():
    @jax.custom_vjp
    def tap(x, statistic):
        return x

    tap.defvjp(lambda x, _: (x, abs(x).max()), lambda largest, g: (g, largest))
    assert jax.grad(accelerate(lambda x, s: tap(x, s)[SENDERS].sum()), 1)(X, 0.0) == 2


def test_a_rule_that_computes_its_value_and_tangent_together():
    @jax.custom_jvp
    def doubled(x):
        return 2 * x

    doubled.defjvp(lambda xs, ts: tuple(2 * jnp.stack([*xs, *ts])))

    def function(x):
        return total(jnp.sin(doubled(x[SENDERS])))

    x = jnp.asarray(X)
    assert_agree(jax.jvp(accelerate(function), [x], [x]), jax.jvp(function, [x], [x]))


def test_a_rule_whose_tangent_ignores_the_given_one():
    @jax.custom_jvp
    def doubled(x):
        return 2 * x

    doubled.defjvp(lambda xs, _: (2 * xs[0], jnp.cos(xs[0])))

    def function(x):
        return total(jnp.sin(doubled(x[SENDERS])) * x[SENDERS])

    x = jnp.asarray(X)
    assert_agree(jax.jvp(accelerate(function), [x], [x]), jax.jvp(function, [x], [x]))
    gradients = (jax.grad(lambda x, f=f: f(x).sum())(x) for f in (accelerate(function), function))
    assert_agree(*gradients)


@pytest.mark.parametrize("name", ["bitwise_or", "bitwise_and", "bitwise_xor"])
def test_bitwise_reductions_over_the_edges(name):
    flags = np.arange(12, dtype="i4") ** 2 | 64
    result = accelerate(lambda x: getattr(jnp, name).reduce(x[SENDERS] + 1))(flags)
    assert result == getattr(np, name).reduce(flags[SENDERS] + 1)


def test_the_last_update_in_row_major_order_wins():
    ids, values = np.full((2, 200, 1), 2), np.repeat(np.float32([[0], [1]]), 200, 1)
    ids[0, 150] = ids[1, 3] = 0
    write = accelerate(lambda ids, v: js.scatter_nd(jnp.zeros(3), ids, v * 2 + 1, mode="drop"))
    assert_close(write(ids, values), [3, 0, 3])


def test_a_pytree_that_checks_its_leaves():
    @jax.tree_util.register_pytree_node_class
    class Checked:
        def __init__(self, x):
            self.x = jnp.asarray(x)

        def tree_flatten(self):
            return [self.x], None

        @classmethod
        def tree_unflatten(cls, _, leaves):
            return cls(*leaves)

    result = accelerate(lambda own: Checked(total(own.x[SENDERS])))(Checked(X))
    assert_agree(result.x, total(X[SENDERS]))


def test_a_plain_function_may_call_one_that_donates():
    donating = jax.jit(lambda x: total(x[SENDERS]), donate_argnums=0)
    assert_agree(accelerate(lambda x: donating(x))(X), total(X[SENDERS]))


def test_part_of_a_donation_is_not_lost():
    with pytest.raises(TypeError, match="would be lost"):
        accelerate(jax.jit(lambda *xs: xs, donate_argnums=(0, 1)), donate_argnums=0)(X, X)


def test_values_are_concrete_where_jit_is_disabled():
    with jax.disable_jit():
        assert accelerate(lambda x: 1 if x[SENDERS].sum() > 0 else -1)(jnp.asarray(X)) == 1


@pytest.mark.exhaustive
def test_a_long_chase_of_pointers():
    def chase(successors, at):
        for _ in range(400):
            at = successors.at[at].get(wrap_negative_indices=False)
        return at.sum()

    assert accelerate(chase)(np.roll(np.arange(12), -1), SENDERS) == ((SENDERS + 400) % 12).sum()


def test_work_grows_linearly_where_rows_pass_through_many_steps():
    def propagate(steps, x):
        rows = jnp.tanh(x[SENDERS])
        for _ in range(steps):
            rows = jnp.tanh(total(rows)[SENDERS] * 0.1 - rows)
        return total(rows)

    function = partial(propagate, 24)
    assert accelerate(function).lower(X).as_text().count("stablehlo.tanh") < 4 * 24
    assert_agree(accelerate(function)(X), jax.jit(function)(X))


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_checkpoints_keep_saving_when_rows_enter_them(where):
    @jax.checkpoint
    def layer(x, rows, wide):
        return jnp.tanh((x + total(x[SENDERS] * rows)) @ wide) @ wide.T

    def loss(wide, x):
        rows = jnp.exp(-((x[SENDERS] - x[RECEIVERS]) ** 2))
        for _ in range(3):
            x = layer(x, rows, wide)
        return x.sum()

    arguments = jnp.sin(jnp.arange(2048.0)).reshape(4, 512) / 50, jnp.asarray(X)
    ours = accelerate(jax.grad(loss)) if where == "inside" else jax.jit(jax.grad(accelerate(loss)))
    text = ours.lower(*arguments).as_text()
    assert text.count("optimization_barrier") >= 3 and "200x4xf32" not in text
    assert_agree(ours(*arguments), jax.jit(jax.grad(loss))(*arguments))


@pytest.mark.cpu
def test_rows_that_start_to_vary_inside_shard_map():
    def body(x, y):
        return jnp.concatenate([jnp.tanh(jnp.sin(jnp.cos(x[SENDERS]))), y])

    with jax.set_mesh(mesh := cpu_mesh((4,), AxisType.Explicit)):
        function = jax.shard_map(body, in_specs=(P(), P("x")), out_specs=P("x"))
        arguments = placed(mesh, X), placed(mesh, X, "x")
        assert_agree(accelerate(function)(*arguments), jax.jit(function)(*arguments))


@pytest.mark.cpu
def test_a_mesh_that_only_some_results_are_on():
    def function(x, ids):
        return jnp.ones(3) * 2, js.segment_sum(jnp.sin(js.gather_slices(x, ids)), ids, 12)

    mesh = cpu_mesh((4,), AxisType.Explicit)
    arguments = placed(mesh, X), placed(mesh, SENDERS, "x")
    assert loops(accelerate(function), *arguments) == 1
    assert_agree(accelerate(function)(*arguments), function(X, SENDERS))


def test_an_index_past_32_bits_is_out_of_range():
    with jax.enable_x64():
        far = np.array([1, 2**32 + 1, 1 - 2**32])
        taken = accelerate(lambda x, i: jnp.take(x, i))(np.array([5.0, 7.0]), far)
    np.testing.assert_array_equal(taken, [7, np.nan, np.nan])
