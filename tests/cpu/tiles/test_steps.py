"""Each operation that a generated loop holds, against XLA's own under `vmap`."""

import itertools
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscatter as js
from jaxscatter._cpu import linker
from jaxscatter._lowering.backends import tiled
from tests.support.tiles import in_loops, on_each_row

pytestmark = [pytest.mark.cpu, pytest.mark.sample(3)]

FLOATS = [jnp.bfloat16, np.float16, np.float32, np.float64]
INTEGERS = [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64]
COMPARISONS = [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge]
SHIFTS = [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
ARITHMETIC = [lax.add, lax.sub, lax.mul, lax.div, lax.min, lax.max]


def telling_values(dtype):
    if dtype is bool:
        return np.array([False, True] * 8)
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        values = [limits.min, limits.min + 1, limits.max, -7, -2, -1, 0, 1, 2, 3, 100] * 3
        return np.array([x for x in values if x >= limits.min], dtype)
    sizes = np.array([0, 0.25, 0.5, 1, 1.5, 2.5, 3, 127.5, 300, 2.0**31, 2.0**64, np.inf, np.nan])
    with np.errstate(over="ignore"):
        return np.append(sizes, -sizes).astype(dtype)


def assert_as_xla(function, *arrays, tolerance=0.0):
    with jax.enable_x64():
        with in_loops():
            actual = on_each_row(function, *arrays)
        expected = jax.jit(jax.vmap(function))(*arrays)
    for number, (a, b) in enumerate(zip(actual, expected, strict=True)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if jnp.issubdtype(a.dtype, np.floating):
            a, b = np.asarray(a, float), np.asarray(b, float)
            np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=f"result {number}")
        else:
            np.testing.assert_array_equal(a, b, f"result {number}")


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, bool])
def test_elementwise(dtype):
    def function(x, y):
        binary, unary = [*COMPARISONS, lambda x, y: lax.select(x < y, x, y)], []
        if dtype is not bool:
            binary += [*ARITHMETIC, lambda x, y: lax.clamp(x, y, np.array(2, dtype))]
            unary += [lax.neg, lax.sign, lax.square, jnp.abs]
        if dtype in FLOATS:
            unary += [lax.floor, lax.ceil, lax.round, jnp.round, lax.sqrt, lax.is_finite]
        else:
            binary += [
                lax.bitwise_and,
                lax.bitwise_or,
                lax.bitwise_xor,
                *[lax.rem, *SHIFTS] * (dtype is not bool),
            ]
            unary += [lax.bitwise_not]
        return [*(f(x, y) for f in binary), *(f(x) for f in unary)]

    assert_as_xla(function, *map(np.ravel, np.meshgrid(*[telling_values(dtype)] * 2)))


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, bool])
def test_casts(dtype):
    targets = [*FLOATS, *INTEGERS, bool]
    assert_as_xla(lambda x: [x.astype(target) for target in targets], telling_values(dtype))


def moves(x):
    """Of a row with three axes."""
    one, other = x[0], x[-1]
    pad = partial(lax.pad, one, other[0, 0])
    return [
        *(x.transpose(2, 0, 1), x.transpose(1, 0, 2).reshape(-1), x.reshape(-1, len(x)).T),
        *(lax.reshape(x, (x.size,), (2, 1, 0)), x[:, 1:, ::2], x[::-1, :, ::-1]),
        *jnp.split(x, [1], 2),
        *(
            x[..., -17:],
            x[:, ::-1, :-2],
            (x + x).reshape(len(x), -1),
            jnp.concatenate([x, x[..., :1]], 2),
        ),
        *(jnp.stack(jnp.unstack(x, axis=1)[::-1], 2), jnp.concatenate([one, other[:1], one])),
        *(jnp.tile(one, (2, 3)), jnp.broadcast_to(one[:, None, :1], (len(one), 5, 6))),
        *(
            pad([(1, 2, 0), (0, 1, 2)]),
            pad([(-1, 3, 1), (2, -2, 0)]),
            pad([(-9, 10, 0), (0, 0, 0)]),
        ),
    ]


@pytest.mark.parametrize("dtype", [np.uint8, jnp.bfloat16, np.float32, np.int64])
@pytest.mark.parametrize("shape", [(1, 2, 3), (2, 3, 7), (3, 2, 19), (2, 2, 32)])
def test_moves_within_a_row(shape, dtype):
    x = np.random.default_rng(0).integers(0, 100, (37, *shape)).astype(dtype)
    assert_as_xla(moves, x)


@pytest.mark.parametrize("dtype", [np.int32, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(1, 3), (18, 2), (3, 21), (2, 16)])
def test_reductions_within_a_row(shape, dtype):
    def function(x):
        reductions = lax.reduce_sum, lax.reduce_prod, lax.reduce_min, lax.reduce_max
        found = [f(x, axes) for f, axes in itertools.product(reductions, [(0,), (1,), (0, 1)])]
        return [*found, (x > 0).any(0), (x > -2).all(1)]

    assert_as_xla(
        function, np.random.default_rng(0).choice([-2, -1, 1], (33, *shape)).astype(dtype)
    )


@pytest.mark.parametrize(
    ("spec", "dtype", "accumulators"),
    [
        (spec, FLOATS[n % 4], (6, 12, 6)[n % 3])
        for n, spec in enumerate(
            [
                *("ij,kj->ki", "ij,ij->i", "ij,ij->", "i,j->ij", "lij,lkj->lik", "ijl,lj->i"),
                *("ij,jk->ik", "jk,j->k", "ik,ik->i", "lk,k->l", "ik,jk->ij", "li,lk->lik"),
                *("jk,ji->ki", "lj,ljk->lk", "ik,ik->", "ik,ik->k"),
            ]
        )
    ],
)
def test_products_within_a_row(spec, dtype, accumulators, monkeypatch):
    monkeypatch.setattr(linker, "accumulators", lambda: accumulators)
    sizes, random = {"i": 3, "j": 5, "k": 17, "l": 2}, np.random.default_rng(0)
    shapes = [[sizes[x] for x in own] for own in spec.partition("-")[0].split(",")]
    factors = [random.integers(-3, 4, (20, *shape)).astype(dtype) for shape in shapes]
    assert_as_xla(lambda x, y: [jnp.einsum(spec, x, y)], *factors)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_extremes_with_a_literal(dtype):
    def function(x):
        each = itertools.product([lax.min, lax.max], [0.0, -0.0, 1.5, np.inf])
        return [f(x, dtype(bound)) for f, bound in each]

    x = telling_values(dtype)
    with jax.enable_x64(), in_loops():
        actual = on_each_row(function, x)
        expected = function(x)
    np.testing.assert_array_equal(actual, expected)
    zeros = x == 0  # -0.0 is less than 0.0
    signs = [np.signbit(actual[n])[zeros].tolist() for n in (0, 1, 4, 5)]
    assert signs == [[False, True], [True, True], [False, False], [False, True]]


def test_literal_powers():
    powers = [0.0, 1.0, 2.0, -1.0, -6.0, 13.0, 16.0]
    x = telling_values(np.float32)
    assert_as_xla(lambda x: [lax.pow(x, np.float32(y)) for y in powers], x, tolerance=1e-6)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
@pytest.mark.parametrize("mode", ["drop", "clip"])
def test_lookups_within_a_row(mode, dtype):
    def function(x, ids):
        reductions = "add", "min", "max"
        rows = js.gather_slices(x, ids, mode=mode)
        return [
            *(rows, js.gather_elements(x.T, ids[None, :].repeat(2, 0), axis=1, mode=mode)),
            *(
                js.scatter_slices(x, ids, rows * 2, reduction=name, mode=mode)
                for name in reductions
            ),
        ]

    random = np.random.default_rng(0)
    assert_as_xla(
        function, random.integers(-9, 9, (21, 5, 2)).astype(dtype), random.integers(-7, 7, (21, 3))
    )


def test_lookups_within_a_row_keep_every_bit():
    x, ids = np.tile(np.float32([1e-40, -0.0, 1]), (16, 1)), np.full((16, 2), 2, "i4")
    with in_loops():
        read, added = on_each_row(
            lambda x, ids: [
                js.gather_slices(x, ids - 2, mode="drop"),
                js.scatter_slices(x, ids, x[2], reduction="add", mode="drop"),
            ],
            x,
            ids,
        )
    assert np.asarray(read)[0].tobytes() == x[:2, 0].tobytes()
    assert np.asarray(added)[0].tobytes() == np.float32([1e-40, -0.0, 3]).tobytes()


def test_the_least_integer_as_a_power():
    powers = np.int8([-128, 127, -3, 0] * 4)
    assert_as_xla(lambda x, y: [lax.pow(x, y)], np.full(16, 1.5, "f4"), powers, tolerance=1e-5)


@pytest.mark.parametrize(
    ("function", "dtype", "reason"),
    [
        (jnp.sort, np.float32, "`sort`"),
        (jnp.sin, np.float64, "`sin` for float64"),
        (jnp.exp, np.complex64, "rows of complex64"),
        (lambda x: x @ x, np.int32, "matrices of floats"),
        (lambda x: lax.reduce_or(x, (0,)), np.int32, "only for bools"),
        (lambda x: lax.mul(x, x, out_dtype=bool), np.float32, "`mul`"),
        (lax.population_count, np.int32, "`population_count`"),
    ],
)
def test_xla_runs_what_a_loop_lacks(function, dtype, reason):
    x = np.random.default_rng(0).integers(0, 40, (tiled.FEWEST_EDGES, 3)).astype(dtype)
    with jax.enable_x64(), tiled.OUTCOMES.recorded() as outcomes:
        (actual,) = on_each_row(lambda x: [function(x)], x)
        np.testing.assert_allclose(actual, jax.vmap(function)(x), 1e-6)
    assert reason in outcomes[0][1]


def test_a_long_chain_of_views():
    x = np.arange(48, dtype="f4").reshape(16, 3)
    with in_loops():
        (actual,) = on_each_row(lambda x: [reduce(lambda x, _: lax.rev(x, [0]), range(1001), x)], x)
    np.testing.assert_array_equal(actual, x[:, ::-1])
