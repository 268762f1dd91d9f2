"""No array with a row for each edge is left in the compiled program."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxscatter as js
from benchmarks.models import PROGRAMS, Sizes
from benchmarks.models.layers import HEADS
from jaxscatter._lowering.backends import tiled
from tests.support.accelerated import largest_array, loops

pytestmark = [pytest.mark.sample(3), pytest.mark.unoptimised]

NODES, EDGES, WIDTH = 64, 1 << 15, 32
accelerate = partial(js.accelerate, budget=1 << 18)


def derivative(loss):
    """A number that depends on the whole gradient."""
    return lambda p, *rest: sum((x**2).sum() for x in jax.tree.leaves(jax.grad(loss)(p, *rest)))


def assert_no_rows(function, *shapes, width=WIDTH):
    compiled = function.lower(*shapes).compile()
    assert largest_array(compiled) < EDGES * width
    assert compiled.memory_analysis().temp_size_in_bytes < EDGES * WIDTH * 4


@pytest.mark.parametrize(
    ("where", "generated"), [("inside", True), ("outside", True), ("inside", False)]
)
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", ["gatv2", "schnet", "edge_mlp"])
def test_models(name, order, where, generated, monkeypatch):
    monkeypatch.setattr(tiled, "FEWEST_EDGES", EDGES + (not generated))
    model = PROGRAMS[name].build(Sizes(NODES, EDGES, WIDTH))
    shapes = jax.tree.map(lambda x: x.like, (model.params, model.batch))

    def loss(params, batch):
        return model.loss(model.apply(params, batch), batch)

    def differentiated(loss):
        return jax.value_and_grad(loss if order == 1 else derivative(loss))

    # The gradient of GATv2's maximum needs its logits, of which an edge has one for each head.
    width = HEADS + 1 if name == "gatv2" else 2
    with jax.numpy_rank_promotion("allow"):
        if where == "inside":
            assert_no_rows(accelerate(differentiated(loss)), *shapes, width=width)
        else:
            assert_no_rows(jax.jit(differentiated(accelerate(loss))), *shapes, width=width)


def layer(x, matrix, senders, receivers):
    return jax.ops.segment_sum(jnp.tanh((x[senders] - x[receivers]) @ matrix), receivers, NODES)


def in_scan(x, matrix, *ends):
    return lax.scan(lambda x, m: (layer(x, m, *ends), None), x, jnp.stack([matrix, -matrix]))[0]


def around_a_checkpoint(x, matrix, senders, receivers):
    messages = jax.checkpoint(lambda rows: jnp.tanh(rows @ matrix))(x[senders])
    return jax.ops.segment_sum(messages, receivers, NODES)


def around_an_effect(x, matrix, senders, receivers):
    rows = jnp.tanh(x[senders] @ matrix)
    jax.debug.callback(lambda _: None, rows.max())
    return jax.ops.segment_sum(rows * rows, receivers, NODES)


@jax.custom_vjp
def clipped_gradient(x):
    return jnp.sin(x)


clipped_gradient.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (jnp.clip(g * jnp.cos(x), -1, 1),))


def with_a_custom_rule(x, matrix, senders, receivers):
    return jax.ops.segment_sum(clipped_gradient(x[senders] @ matrix), receivers, NODES)


def with_our_functions(x, matrix, senders, receivers):
    rows = js.gather_slices(x, senders) @ matrix
    weighted = js.segment_softmax(rows, receivers, NODES) * rows
    plain = js.gather_slices(x, senders)
    extremes = sum(f(plain, receivers, NODES) for f in (js.segment_max, js.segment_std))
    return js.segment_mean(weighted, receivers, NODES) + extremes


def batched(x, matrix, *ends):
    return jax.vmap(layer, (0, None, 0, None))(jnp.stack([x, -x]), matrix, jnp.stack(ends), ends[1])


def flattened(x, matrix, senders, receivers):
    pairs = jnp.tanh(x[senders.reshape(-1, 2)] @ matrix).reshape(-1, WIDTH)
    return jax.ops.segment_sum(pairs, receivers, NODES)


def normalised_over_edges(x, matrix, senders, receivers):
    rows = x[senders] @ matrix
    return jax.ops.segment_sum((rows - rows.mean(0)[None]) / rows.std(0)[None], receivers, NODES)


CHAINS = [
    *(jax.checkpoint(layer), in_scan, around_a_checkpoint, around_an_effect, with_a_custom_rule),
    *(with_our_functions, batched, flattened, normalised_over_edges),
]
SHAPES = [jax.ShapeDtypeStruct((n, WIDTH), "f4") for n in (NODES, WIDTH)]
SHAPES += [jax.ShapeDtypeStruct((EDGES,), "i4")] * 2


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize("function", CHAINS, ids=lambda f: f.__name__)
def test_chains(function, where):
    def gradient(f):
        return jax.value_and_grad(lambda *xs: (f(*xs) ** 2).sum(), (0, 1))

    wrapped = (
        accelerate(gradient(function))
        if where == "inside"
        else jax.jit(gradient(accelerate(function)))
    )
    assert_no_rows(wrapped, *SHAPES)


def test_jit_stores_the_rows():
    assert largest_array(jax.jit(layer).lower(*SHAPES).compile()) >= EDGES * WIDTH


def test_the_gradient_of_a_lookup_in_a_cast_table_needs_no_narrow_table():
    def loss(table, ids):
        return (table.astype(jnp.bfloat16)[ids].astype("f4") ** 2).sum()

    shapes = jax.ShapeDtypeStruct((EDGES, WIDTH), "f4"), jax.ShapeDtypeStruct((100,), "i4")
    compiled = accelerate(jax.grad(loss)).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < EDGES


def test_an_eager_vjp_keeps_no_rows():
    pull = jax.eval_shape(lambda *xs: jax.vjp(accelerate(layer), *xs)[1], *SHAPES)
    assert max(x.size for x in jax.tree.leaves(pull)) <= EDGES


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_runs_only_large_chains_in_blocks(platform):
    large = [*SHAPES[:2], *[jax.ShapeDtypeStruct((1 << 24,), "i4")] * 2]
    assert loops(js.accelerate(layer), *SHAPES, platform=platform) == 0
    assert loops(js.accelerate(layer), *large, platform=platform) == 1
    assert loops(js.accelerate(layer, budget=1 << 40), *large, platform=platform) == 0


def test_layers_that_pass_rows_on_are_not_all_run_again_for_each():
    def network(layers, x, matrix, senders, receivers):
        rows = x[senders]
        for _ in range(layers):
            rows = jnp.tanh((rows + x[senders]) @ matrix)
            x = jax.ops.segment_sum(rows, receivers, NODES)
        return x.sum()

    steps = (accelerate(jax.grad(partial(network, layers), 1)) for layers in (12, 24))
    lowered = (step.trace(*SHAPES).lower(lowering_platforms=("tpu",)) for step in steps)
    short, long = (x.as_text().count("dot_general") for x in lowered)
    assert long < 2.5 * short


def test_dense_layers_after_a_lookup_are_left_alone():
    def transformer(table, matrix, tokens):
        x = table[tokens]
        for _ in range(3):
            x += jax.nn.softmax(x @ x.T) @ x
            x += jnp.tanh(x @ matrix) @ matrix
        return (x**2).sum()

    shapes = *SHAPES[:2], jax.ShapeDtypeStruct((2048,), "i4")
    steps = (wrap(jax.grad(transformer, (0, 1))) for wrap in (accelerate, jax.jit))
    ours, theirs = (step.lower(*shapes).as_text().count("dot_general") for step in steps)
    assert ours == theirs
