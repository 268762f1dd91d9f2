"""`accelerate` in the place of `jax.jit`, and with JAX's other transformations."""

import collections
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, jet
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxscatter as js
from tests.support import assert_close, assert_refused, assert_trees_close, cpu_mesh, placed
from tests.support.accelerated import BUDGET, assert_agree, largest_array, loops

NODES, EDGES, WIDTH = 12, 404, 8
accelerate = partial(js.accelerate, budget=BUDGET)


def arguments():
    random = np.random.default_rng(0)
    floats = (random.standard_normal((n, WIDTH), "f4") for n in (NODES, WIDTH))
    return [*map(jnp.asarray, floats), *jnp.asarray(random.integers(0, NODES, (2, EDGES), "i4"))]


def layer(x, matrix, senders, receivers):
    return jax.ops.segment_sum(jnp.tanh(x[senders] @ matrix), receivers, NODES)


def gradient(function):
    return jax.value_and_grad(lambda *xs: (function(*xs) ** 2).sum(), (0, 1))


def test_keywords_and_pytrees():
    @js.accelerate(budget=BUDGET, static_argnames="how", donate_argnums=0)
    def step(x, rest, how):
        """Its own."""
        return {"x": getattr(jnp, how)(layer(x, *rest)), "nothing": None, "rate": 0.5}

    x, *rest = arguments()
    expected = jnp.sin(layer(x, *rest))
    result = step(x, rest, how="sin")
    assert_close(result["x"], expected, 1e-4)
    assert x.is_deleted() and result["nothing"] is None and result["rate"].weak_type
    assert (step.__name__, step.__doc__) == ("step", "Its own.")


def test_an_eager_call_is_traced_once_for_each_signature():
    traces = []
    function = accelerate(lambda *xs: traces.append(1) or layer(*xs))
    x, matrix, senders, receivers = arguments()
    for count in (EDGES, EDGES, 100):
        function(x, matrix, senders[:count], receivers[:count])
    assert len(traces) == 2


def test_a_method():
    class Model:
        @partial(accelerate, static_argnums=0)
        def __call__(self, *xs):
            return layer(*xs)

    assert_agree(Model()(*arguments()), layer(*arguments()))


def test_a_jitted_function_is_fused():
    function = accelerate(jax.jit(layer))
    assert loops(function, *arguments()) == 1
    assert_agree(function(*arguments()), layer(*arguments()))


def test_a_jitted_function_does_not_lose_its_donation():
    donating = jax.jit(layer, donate_argnums=0)
    with pytest.raises(TypeError, match=r"js.accelerate\(step, donate_argnums=0\)"):
        accelerate(donating)(*arguments())
    x, *rest = arguments()
    accelerate(donating, donate_argnums=0)(x, *rest)
    assert x.is_deleted()


@pytest.mark.parametrize("value", [True, "yes"])
def test_a_jitted_function_does_not_lose_its_static_arguments(value):
    function = jax.jit(
        lambda x, training: x[x.argsort()] if training else x, static_argnames="training"
    )
    with pytest.raises(
        (TypeError, ValueError), match=r'js.accelerate\(step, static_argnames="training"'
    ):
        accelerate(function)(jnp.ones(2), training=value)
    assert_close(
        accelerate(function, static_argnames="training")(jnp.array([2, 1]), training=value), [1, 2]
    )


@pytest.mark.parametrize("budget", [-1, 1.5, "1 MiB"])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises((TypeError, ValueError), match="accelerate: budget"):
        js.accelerate(layer, budget=budget)


def test_a_function_with_no_indexing_is_as_under_jit():
    def function(x):
        return jnp.tanh(x @ x.T).sum()

    ours, theirs = (
        wrap(jax.grad(function)).lower(arguments()[0]) for wrap in (accelerate, jax.jit)
    )
    assert ours.as_text() == theirs.as_text()


def test_a_false_promise_is_treated_as_jax_does():
    x, matrix, senders, receivers = arguments()
    bad = x, matrix, senders.at[::5].set(NODES), receivers.at[::7].set(NODES + 3)
    assert_agree(gradient(accelerate(layer))(*bad), gradient(layer)(*bad))


def test_a_derivative_of_zero_does_not_meet_an_infinity():
    def signs(x, ids):
        return jax.ops.segment_sum(jnp.where(x[ids] > 0, 1.0, -1.0), ids, 2)

    def slope(x):
        return jax.jvp(
            lambda x: accelerate(signs)(x, jnp.array([0, 1, 1])) * x, [x], [jnp.ones(2)]
        )[1]

    assert_close(slope(jnp.array([np.inf, -3])), [1, -2])


@pytest.mark.cpu
@pytest.mark.parametrize("end", [2, 3])
def test_our_functions_stay_strict(end):
    strict = with_our_functions
    bad = arguments()
    bad[end] = bad[end].at[-1].set(99)
    assert loops(accelerate(strict), *bad) == 1
    for function in (accelerate(strict), accelerate(gradient(strict))):
        assert_refused(function, *bad, match="holds 99")
    lanes = jax.vmap(accelerate(strict), (None, None, 0, 0))(*bad[:2], *(x[None] for x in bad[2:]))
    assert np.isnan(lanes).any()


@pytest.mark.cpu
@pytest.mark.parametrize("platforms", [("cpu",), ("cpu", "tpu")])
def test_our_sums_stay_accurate_across_blocks(platforms):
    def total(x, ids):
        return js.segment_sum(x[ids] * 0.1, ids, 2)

    x, ids = jnp.ones(2), jnp.zeros(1 << 21, "i4")
    exported = jax.export.export(js.accelerate(total, budget=256), platforms=platforms)(x, ids)
    assert ("f64" in exported.mlir_module()) == ("tpu" not in platforms)
    np.testing.assert_allclose(exported.call(x, ids), [0.1 * len(ids), 0], 1e-5)


def test_effects_keep_their_order():
    seen = []

    def function(x, matrix, senders, receivers):
        rows = x[senders] @ matrix
        for number, value in enumerate([rows.max(), rows.min()]):
            jax.debug.callback(lambda *pair: seen.append(pair), number, value, ordered=True)
        return jax.ops.segment_sum(rows, receivers, NODES)

    for wrap in (accelerate, jax.jit):
        wrap(function)(*arguments())
        jax.effects_barrier()
    assert_close(np.float32(seen[:2]), seen[2:], 1e-5)


def test_mutable_arrays():
    def function(total, *xs):
        total[...] += layer(*xs)
        total[...] += layer(total[...], *xs[1:])

    totals = [jax.new_ref(jnp.zeros((NODES, WIDTH))) for _ in range(2)]
    accelerate(function)(totals[0], *arguments())
    function(totals[1], *arguments())
    assert_agree(totals[0][...], totals[1][...])


def test_checkify():
    def function(x, *rest):
        result = layer(x, *rest)
        checkify.check(result.max() < 0, "too large")
        return result

    error, result = checkify.checkify(accelerate(function))(*arguments())
    assert "too large" in error.get()
    assert_agree(result, layer(*arguments()))


def test_jet_and_linear_transpose():
    x, matrix, senders, receivers = arguments()

    def function(x):
        return js.segment_sum(jnp.exp(js.gather_slices(x, senders)) @ matrix, receivers, NODES)

    def linear(x):
        return jnp.zeros_like(x).at[receivers].add(x[senders] @ matrix)

    assert_agree(*(jet.jet(f, [x], [[x, x]]) for f in (accelerate(function), function)))
    assert_agree(*(jax.linear_transpose(f, x)(x) for f in (accelerate(linear), linear)))


@pytest.mark.parametrize("edges", [EDGES, "edges"])
def test_export(edges):
    xs = arguments()
    shapes = jax.export.symbolic_args_specs(xs, [None, None, str(edges), str(edges)])
    platforms = ("cpu", "cuda", "tpu")
    exported = jax.export.export(accelerate(layer), platforms=platforms)(*shapes)
    assert ("stablehlo.while" in exported.mlir_module()) == (edges == EDGES)
    loaded = jax.export.deserialize(exported.serialize(vjp_order=1))
    assert_agree(gradient(loaded.call)(*xs), gradient(layer)(*xs))


def collectives(function, *xs):
    """The operands of each kind, since XLA can join several collectives into one."""
    text = function.lower(*xs).compile().as_text()
    found = re.findall(r" (all-[\w-]+|reduce-scatter|collective-\w+)\((.*?)\)", text)
    return collections.Counter(name for name, operands in found for _ in range(operands.count("%")))


def on_explicit_axes(x, matrix, senders, receivers):
    rows = jnp.tanh(x.at[senders].get(out_sharding=P("x")) @ matrix)
    peak = jnp.zeros_like(x).at[receivers].max(lax.stop_gradient(rows), out_sharding=P())
    rows *= peak.at[receivers].get(out_sharding=P("x"))
    return jnp.zeros_like(x).at[receivers].add(rows, out_sharding=P())


def with_our_functions(x, matrix, senders, receivers):
    return js.segment_sum(jnp.tanh(js.gather_slices(x, senders) @ matrix), receivers, NODES)


@partial(jax.shard_map, in_specs=(P(), P(), P("x"), P("x")), out_specs=P())
def in_shard_map(x, matrix, senders, receivers):
    rows = jnp.tanh(x[senders] @ matrix)
    mean = lax.psum(rows.sum(0), "x") / EDGES
    return lax.psum(jax.ops.segment_sum(rows * mean[None], receivers, NODES), "x")


@pytest.mark.cpu
@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (on_explicit_axes, AxisType.Explicit),
        (with_our_functions, AxisType.Explicit),
        (in_shard_map, AxisType.Explicit),
        (layer, AxisType.Auto),
    ],
    ids=["explicit", "ours", "shard_map", "automatic"],
)
def test_sharded_edges(function, kind, where):
    with jax.set_mesh(mesh := cpu_mesh((4,), kind)):
        xs = [placed(mesh, x, *"x" * (x.ndim == 1)) for x in arguments()]
        theirs = jax.jit(gradient(function))
        ours = (
            accelerate(gradient(function))
            if where == "inside"
            else jax.jit(gradient(accelerate(function)))
        )
        assert_agree(ours(*xs), theirs(*xs))
        assert collections.Counter() < collectives(ours, *xs) <= collectives(theirs, *xs)
        is_whole = largest_array(ours.lower(*xs).compile()) >= EDGES // 4 * WIDTH
        # Older versions index an explicit mesh by making it automatic for a moment.
        is_automatic = function is on_explicit_axes and jax.__version_info__ < (0, 11, 2)
        assert is_whole == (kind == AxisType.Auto or is_automatic)


@pytest.mark.cpu
def test_inside_shard_map():
    def sharded(function):
        total = lambda *xs: lax.psum(function(*xs), "x")  # noqa: E731
        return jax.jit(
            gradient(jax.shard_map(total, in_specs=(P(), P(), P("x"), P("x")), out_specs=P()))
        )

    with jax.set_mesh(mesh := cpu_mesh((4,), AxisType.Explicit)):
        xs = [placed(mesh, x, *"x" * (x.ndim == 1)) for x in arguments()]
        assert_trees_close(sharded(accelerate(layer))(*xs), sharded(layer)(*xs), 1e-3)
        assert largest_array(sharded(accelerate(layer)).lower(*xs).compile()) < EDGES // 4 * WIDTH
