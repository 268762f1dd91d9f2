"""The edge primitive on a general program, against the same function in plain JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.core import ShapedArray

from jaxscatter._layout import Indexing, Layout
from jaxscatter._primitives.edges import DIRECT, TABLE, Edges, edge_p, run
from jaxscatter._program import Body, Grid, Index, Program, Read, Write
from jaxscatter._reductions import ADD, MAX, MIN, MUL
from tests.support import (
    assert_close,
    assert_trees_close,
    cpu_mesh,
    lowered_text,
    placed,
    uses_kernel,
)

pytestmark = [pytest.mark.sample(2), pytest.mark.unoptimised]

NODES, KINDS, WIDTH, F32 = 5, 3, 4, np.dtype("f4")
budgets = pytest.mark.parametrize("budget", [None, 1, 700])


def arguments(edges=23):
    """The floats, and then the integers. Some receivers are out of range, and some rows tie."""
    random = np.random.default_rng(0)
    shapes = [(NODES, WIDTH), (KINDS, WIDTH), (edges,), (WIDTH, WIDTH), (NODES, WIDTH)]
    floats = [random.choice([-1, -0.5, 0.5, 1], shape).astype("f4") for shape in shapes]
    ends = [random.integers(0, n, edges, np.int32) for n in (NODES, NODES + 1)]
    return floats, [*ends, random.integers(0, KINDS, NODES, np.int32)]


def plain(floats, integers):
    (x, embedding, weights, matrix, start), (senders, receivers, kinds) = floats, integers
    rows = x[senders] * embedding[kinds[senders]] * weights[:, None]
    mixed = jnp.tanh(rows @ matrix)
    total = jnp.zeros_like(x).at[receivers].add(mixed, mode="drop")
    members = (receivers[:, None] == jnp.arange(NODES)[None])[..., None]
    rivals = jnp.concatenate([jnp.where(members, rows[:, None], -jnp.inf), start[None]])
    return [total, rivals.max(0), mixed.sum(1), (rows.T @ mixed)[None], rows.min(0)[None]]


def fused(floats, integers, budget=None):
    def body(row, kind_row, weight, matrix, sender, receiver, kind):
        row = row * kind_row * weight
        mixed = jnp.tanh(row @ matrix)
        product = lax.dot_general(row, mixed, (((), ()), ((), ())))
        indices = (jnp.reshape(x, (1, 1)) for x in (sender, kind, receiver))
        return [*indices, mixed, row, mixed.sum(), product, row]

    (x, embedding, weights, matrix, start), (senders, receivers, kinds) = floats, integers
    rows = [ShapedArray(shape, F32) for shape in [(WIDTH,), (WIDTH,), (), (WIDTH, WIDTH)]]
    rows += [ShapedArray(shape, np.int32) for shape in [(), (), (1,)]]
    program = Program(
        Grid(weights.shape),
        tuple(Index((size,), Indexing(0, 1)) for size in (NODES, KINDS, NODES)),
        (Read(0), Read(1), Read(), Read(), Read(), Read(), Read(0)),
        Body.trace(body, rows),
        (
            Write(x.shape, F32, ADD, 2),
            Write(x.shape, F32, MAX, 2, onto=True),
            Write(weights.shape, F32),
            Write((1, WIDTH, WIDTH), F32, ADD),
            Write((1, WIDTH), F32, MIN),
        ),
        budget=budget,
    )
    operands = [x, embedding, weights, matrix[None], senders, receivers, kinds[:, None], start]
    return run(program, operands)


def score(function, floats, integers):
    return sum(jnp.sin(x).sum() for x in function(floats, integers))


def curvature(function, floats, integers):
    slopes = jax.grad(partial(score, function))(floats, integers)
    return sum(jnp.cos(x).sum() for x in slopes)


@budgets
def test_values_and_derivatives(budget):
    floats, integers = arguments()

    def everything(function):
        value = jax.jvp(lambda x: function(x, integers), [floats], [floats])
        return value, *(
            jax.grad(partial(f, function))(floats, integers) for f in (score, curvature)
        )

    ours = jax.jit(partial(everything, partial(fused, budget=budget)))()
    assert_trees_close(ours, jax.jit(partial(everything, plain))(), 2e-4)


@pytest.mark.parametrize("batched", ["floats", "integers"])
@budgets
def test_vmap(batched, budget):
    floats, integers = arguments()
    axes = (1, None) if batched == "floats" else (None, 1)
    pair = [
        [np.stack([x, x[::-1]], 1) for x in own] if axis else own
        for own, axis in zip((floats, integers), axes, strict=True)
    ]
    ours, theirs = (
        jax.jit(jax.vmap(jax.value_and_grad(partial(score, f)), axes))(*pair)
        for f in (partial(fused, budget=budget), plain)
    )
    assert_trees_close(ours, theirs, 2e-4)


@pytest.mark.cpu
@budgets
def test_edges_split_over_a_mesh(budget):
    floats, integers = arguments(edges=44)
    expected = jax.value_and_grad(partial(score, plain))(floats, integers)
    with jax.set_mesh(mesh := cpu_mesh((4,), jax.sharding.AxisType.Explicit)):
        split = jax.tree.map(lambda x: placed(mesh, x, *"x" * (len(x) == 44)), (floats, integers))
        ours = jax.jit(jax.value_and_grad(partial(score, partial(fused, budget=budget))))
        assert "all-gather" not in ours.lower(*split).compile().as_text()
        assert_trees_close(ours(*split), expected, 2e-4)


def test_a_dead_write_takes_its_operands_with_it():
    floats, integers = arguments()
    text = lowered_text(lambda *pair: fused(*pair)[4], floats, integers)
    assert "tanh" not in text and "stablehlo.scatter" not in text
    assert "tanh" in lowered_text(lambda *pair: fused(*pair)[2], floats, integers)


def test_a_backward_pass_keeps_no_rows():
    floats, integers = arguments(edges=1000)
    _, pull = jax.vjp(lambda x: fused(x, integers), floats)
    assert max(x.size for x in jax.tree.leaves(pull)) <= 1000


def scattered(term, x, ids, reduction=ADD, implementation=None):
    indexing = Indexing(0, 0, implementation=implementation)
    edges = Edges.of(ids[:, None], Layout(0, 0, x.shape, x.shape, x.shape), indexing)
    return edges.run(term, [(DIRECT, x)], Write(x.shape, x.dtype, reduction, TABLE))[0]


def test_each_order_of_derivative_doubles_the_programs():
    def function(x):
        edges = Edges.of(jnp.arange(4)[:, None], Layout(0, 0, (4,), (4,), (4,)), Indexing(0, 0))
        arguments = [(DIRECT, x), (TABLE, 2 * x), (TABLE, 3 * x)]
        return edges.run(
            lambda a, b, c: lax.exp(a * b * c), arguments, Write((4,), F32, ADD, TABLE)
        )[0].sum()

    for most in (2, 4, 8):
        function = partial(lambda f, x: jax.grad(f)(x).sum(), function)
        assert 0 < str(jax.make_jaxpr(function)(jnp.ones(4))).count(edge_p.name) <= most


def test_the_derivative_of_a_product():
    x, ids = jnp.array([2.0, 0, 3]), jnp.array([1, 1, 1])
    assert_close(jax.grad(lambda x: scattered(lambda v: 2 * v, x, ids, MUL).sum())(x), [0, 48, 0])


def test_bodies_are_compared_by_structure():
    rows = [ShapedArray((), F32)]
    first, same, zero, minus = (
        Body.trace(lambda x, c=c: [x * c], rows) for c in (2.0, 2.0, 0.0, -0.0)
    )
    assert first == same and hash(first) == hash(same) and zero != minus != first


def test_a_body_cannot_close_over_a_parameter():
    with pytest.raises(TypeError, match="closes over"):
        jax.grad(lambda w: scattered(lambda v: v * w, jnp.ones(3), jnp.arange(3)).sum())(2.0)


def test_operands_that_do_not_fit_are_refused():
    floats, integers = arguments()
    with pytest.raises(TypeError, match=r"cannot have rows \(\) in an array of shape \(22,\)"):
        fused(floats, [integers[0][1:], *integers[1:]])


def _doubled_thrice(x):
    return lax.scan(lambda total, _: (2 * total, None), x, length=3)[0]


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("term", "reference", "on_kernel"),
    [
        (lax.exp, np.exp, True),
        (lax.tanh, np.tanh, False),
        (_doubled_thrice, lambda x: 8 * x, False),
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_kernel_computes_a_body_or_declines_it(term, reference, on_kernel, dtype):
    top = np.log(np.finfo(dtype).max)
    x = np.append(
        np.linspace(-0.98 * top, 1.2 * top, 40_000), [top - 1e-3, np.inf, -np.inf, np.nan, 1e30]
    )
    x, ids = x.astype(dtype), np.arange(len(x), dtype="i4")
    function = partial(scattered, term, implementation="native")
    with jax.enable_x64(dtype == "f8"), np.errstate(over="ignore"):
        assert uses_kernel(lowered_text(function, x, ids)) or not on_kernel
        assert ("stablehlo.exponential" not in lowered_text(function, x, ids)) or not on_kernel
        np.testing.assert_allclose(
            jax.jit(function)(x, ids), reference(x), 8 * np.finfo(dtype).eps, 1e-6 * (not on_kernel)
        )
