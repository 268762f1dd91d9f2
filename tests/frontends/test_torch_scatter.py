"""The torch_scatter front end against a plain loop, and that loop against torch_scatter."""

import inspect
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxscatter.frontends import torch_scatter as ours
from tests.support import assert_close, cpu_mesh, placed
from tests.support import torch_scatter_reference as reference
from tests.support.torch_support import (
    assert_same,
    call_exported,
    call_jitted,
    call_torch,
    floats,
    integers,
)

pytestmark = [pytest.mark.sample(1), pytest.mark.unoptimised]

SRC, OUT = floats(2, 6, 3), floats(2, 4, 3)
WHOLE, WHOLE_OUT = ((integers(7, *x.shape) - 4).astype(np.int32) for x in (SRC, OUT))
TIED = WHOLE // 3
IDS = np.array([3, 0, 3, 1, 3, 0])
SORTED = np.array([[0, 0, 1, 3, 3, 3], [0, 2, 2, 2, 2, 3]])
INDPTR = np.array([[0, 2, 3, 3, 6], [1, 1, 2, 5, 5]])
EVERY_SLOT = np.random.default_rng(0).permuted(np.indices(SRC.shape)[1] % 2, axis=1)
SIZED = {"dim": 1, "dim_size": 5}
SCATTERS = [name for name in ours.__all__ if name.startswith("scatter_") and name != "scatter_add"]
LAYOUTS = {
    "batch": integers(4, 2, 6),
    "inner lanes": integers(4, 1, 6, 3),
    "elements": integers(4, 2, 6, 3),
    "expanded": np.broadcast_to(IDS[:, None], SRC.shape),
    "one slot for a lane": np.array([[3], [1]]),
}

CASES = {
    **{name: (name, (SRC, IDS), SIZED) for name in SCATTERS},
    **{
        f"{name}, {layout}": (name, (SRC, index), SIZED)
        for layout, index in LAYOUTS.items()
        for name in ("scatter_sum", "scatter_max")
    },
    **{
        f"{name}, out": (name, (WHOLE, IDS, 1, WHOLE_OUT), {})
        for name in ("scatter_add", "scatter_mul", "scatter_mean", "scatter_min")
    },
    "float mean, out": ("scatter", (SRC, LAYOUTS["batch"], -2, OUT, 99, "mean"), {}),
    "std, out": ("scatter_std", (SRC, IDS, 1, abs(OUT)), {}),
    "biased std": ("scatter_std", (SRC, LAYOUTS["batch"]), {**SIZED, "unbiased": False}),
    "logsumexp, out": ("scatter_logsumexp", (SRC, IDS % 2, 1, OUT[:, :2]), {}),
    "logsumexp, elements, out": ("scatter_logsumexp", (SRC, EVERY_SLOT, 1, OUT[:, :2]), {}),
    "std, elements, out": ("scatter_std", (SRC, LAYOUTS["elements"], 1, abs(OUT)), {}),
    "mean, elements, out": ("scatter_mean", (SRC, LAYOUTS["elements"], 1, OUT), {}),
    "softmax, elements": ("scatter_softmax", (SRC, LAYOUTS["elements"]), SIZED),
    "mean, elements": ("scatter_mean", (SRC, LAYOUTS["elements"]), SIZED),
    "integer mean": ("scatter_mean", (WHOLE, IDS), SIZED),
    "ties": ("scatter_max", (TIED, IDS), SIZED),
    "last axis": ("scatter", (SRC, IDS[:3]), {"dim_size": 4}),
    "index short of dim": ("scatter", (SRC, LAYOUTS["batch"]), {"dim_size": 4}),
    "scalar index": ("scatter", (SRC[0], np.array(1)), {"dim_size": 2}),
    "no entries": ("scatter_max", (SRC[:, :0], IDS[:0]), SIZED),
    "coo": ("segment_coo", (SRC[0], SORTED[0]), {"dim_size": 5}),
    "coo, shared": ("segment_coo", (SRC, SORTED[:1], None, 4, "min"), {}),
    "coo, integer mean": ("segment_coo", (WHOLE, SORTED, None, 4, "mean"), {}),
    "coo, out": ("segment_coo", (WHOLE, SORTED, WHOLE_OUT), {"reduce": "mean"}),
    **{
        f"csr, {reduce}": ("segment_csr", (SRC, INDPTR[1:]), {"reduce": reduce})
        for reduce in ("sum", "mean", "min", "max")
    },
    "csr, batch": ("segment_csr", (SRC, INDPTR, OUT, "max"), {}),
    "csr, two batches": ("segment_csr", (SRC, np.sort(integers(4, 2, 6, 3))), {}),
    "csr, integer mean": ("segment_csr", (WHOLE[0], INDPTR[0]), {"reduce": "mean"}),
    **{
        f"segment_{reduce}_{form}": (f"segment_{reduce}_{form}", (src, *rest), {})
        for reduce, src in {"sum": SRC, "add": SRC, "mean": WHOLE, "min": SRC, "max": TIED}.items()
        for form, rest in {"coo": (SORTED, None, 5), "csr": (INDPTR[1:],)}.items()
    },
    "segment_min_coo, out": ("segment_min_coo", (SRC, SORTED, OUT * 0 + 9), {}),
    "segment_min_csr, batch": ("segment_min_csr", (SRC, INDPTR, OUT), {}),
    "broadcast a vector": ("broadcast", (IDS, SRC, -2), {}),
    "broadcast a batch": ("broadcast", (SORTED[:1], SRC, 1), {}),
    "gather_coo": ("gather_coo", (OUT[0], SORTED[0]), {}),
    "gather_coo, batch": ("gather_coo", (OUT, SORTED, SRC), {}),
    "gather_csr, shared": ("gather_csr", (OUT, INDPTR[1:], SRC), {}),
    "gather_csr, batch": ("gather_csr", (OUT, INDPTR, SRC), {}),
}
INFERRING = {
    "dim_size": ("scatter_sum", (SRC, IDS, 1), {}),
    "dim_size of nothing": ("scatter_sum", (SRC[:, :0], IDS[:0], 1), {}),
    "length": ("gather_csr", (OUT[0], INDPTR[0]), {}),
}
ALL = CASES | INFERRING


def expected(case):
    name, arguments, keywords = ALL[case]
    return getattr(reference, name)(*arguments, **keywords)


@pytest.fixture(scope="module")
def jitted():
    calls = [(getattr(ours, name), *rest) for name, *rest in CASES.values()]
    return dict(zip(CASES, call_jitted(calls), strict=True))


@pytest.mark.parametrize("case", ALL)
@pytest.mark.sample(8)
def test_against_the_loop(jitted, case):
    name, arguments, keywords = ALL[case]
    assert_same(getattr(ours, name)(*arguments, **keywords), expected(case))
    if case in CASES:
        assert_same(jitted[case], expected(case))


@pytest.fixture(scope="module")
def real():
    library = pytest.importorskip("torch_scatter")
    names = set(library.__all__) - {"torch_scatter", "__version__"}
    return {name: getattr(library, name) for name in names} | {"broadcast": library.utils.broadcast}


def test_loop_against_the_real_library(real, subtests):
    for case, (name, arguments, keywords) in ALL.items():
        with subtests.test(case):
            actual = call_torch(real[name], arguments, keywords)
            assert_same(jax.tree.map(jnp.asarray, actual), expected(case))


def test_signatures_against_the_real_library(real):
    def parameters(function):
        own = inspect.signature(function).parameters.values()
        return [(each.name, each.default) for each in own if each.kind != each.VAR_KEYWORD]

    assert set(ours.__all__) == set(real)
    for name in ours.__all__:
        assert parameters(getattr(ours, name)) == parameters(real[name])


@pytest.mark.parametrize(
    "call",
    [
        lambda m, src, out, ids: m.scatter_max(src, ids, 0, out)[0],
        lambda m, src, out, ids: m.scatter_mean(src, ids, 0, out),
        lambda m, src, out, ids: m.scatter_std(src, ids, 0, out**2),
        lambda m, src, out, ids: m.scatter_logsumexp(src, ids, 0, out),
        lambda m, src, out, _: m.gather_csr(m.segment_csr(src, INDPTR[1]) * out, INDPTR[1], src),
    ],
)
def test_gradients_under_vmap(call):
    gradient = jax.grad(lambda *xs: (call(ours, *xs) ** 2).sum(), (0, 1))
    actual = jax.jit(jax.vmap(gradient))(SRC, OUT, SORTED)
    steps = SRC[::-1].astype(float), OUT[::-1].astype(float)
    for lane in range(2):

        def loss(t, lane=lane):
            moved = (x[lane] + t * step[lane] for x, step in zip((SRC, OUT), steps, strict=True))
            return (call(reference, *moved, SORTED[lane]) ** 2).sum()

        slope = sum(np.vdot(x[lane], step[lane]) for x, step in zip(actual, steps, strict=True))
        assert_close(slope, (loss(1e-6) - loss(-1e-6)) / 2e-6, 1e-4)


def test_narrow_means_do_not_overflow():
    ids, halves = np.zeros(300, np.uint8), np.full(300, 1000, np.float16)
    assert_close(ours.scatter_mean(halves, ids, out=np.zeros(1, np.float16)), [1000])
    assert_close(ours.scatter_mean(np.full(300, 99, np.int8), ids, out=np.int8([0])), [99])
    assert_close(ours.segment_csr(np.int8([-128, -127, -128]), [0, 3], reduce="mean"), [-127])


@pytest.mark.parametrize(("dtype", "fill"), [("i1", -128), ("u2", 65535), ("i4", -(2**31))])
def test_an_integer_mean_shows_a_lost_entry(dtype, fill):
    src, out = np.array([2, 4, 9], dtype), np.zeros(2, dtype)

    def means(index):
        alone = ours.segment_coo(src, index, dim_size=2, reduce="mean")
        return alone, ours.scatter_mean(src, index, out=out)

    for mean in call_exported(means, np.array([1, 1, 5])):
        assert mean.tolist() == [fill, 3]


def test_an_empty_logsumexp_from_minus_infinity_has_no_slope():
    def total(src, out):
        return ours.scatter_logsumexp(src, [0, 0], out=out)

    arguments = jnp.zeros(2), jnp.full(2, -jnp.inf)
    assert_close(total(*arguments), [np.log(2), -np.inf])
    for jacobian in jax.jacfwd, jax.jacrev:
        slopes = jax.jit(jacobian(total, (0, 1)))(*arguments)
        assert_close(np.hstack(slopes), [[0.5, 0.5, 0, 0], [0, 0, 0, 0]])


@pytest.mark.parametrize(
    ("src", "out", "shares"),
    [
        ([-1e9], -1e9, [1, 1]),
        ([3e38, 3e38], 3e38, [1, 1, 1]),
        ([0.0], np.inf, [0, 1]),
        ([np.inf], 0.0, [1, 0]),
        ([np.inf], np.inf, [1, 1]),
        ([np.inf, 5.0, np.inf], np.inf, [1, 0, 1, 1]),
        ([-np.inf], 2.0, [0, 1]),
    ],
)
def test_out_weighs_as_any_other_term_of_a_logsumexp(src, out, shares):
    def total(src, out):
        return ours.scatter_logsumexp(src, [0] * len(src), out=out)[0]

    arguments = jnp.array(src), jnp.array([out])
    assert_close(total(*arguments), np.logaddexp.reduce([*src, out]))
    for jacobian in jax.jacfwd, jax.jacrev:
        slopes = jax.jit(jacobian(total, (0, 1)))(*arguments)
        assert_close(np.hstack(slopes), np.divide(shares, sum(shares)))


def test_out_has_more_slots_than_the_index_dtype_counts():
    out = np.arange(300, dtype=np.float32)
    arguments = np.float32([7]), np.int8([7]), 0, out
    assert_close(ours.scatter_logsumexp(*arguments), reference.scatter_logsumexp(*arguments))


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["scatter_logsumexp", "scatter_mean", "scatter_std"])
def test_out_on_an_explicit_mesh(name):
    mesh, out = cpu_mesh((2,), jax.sharding.AxisType.Explicit), abs(OUT[0])
    with jax.set_mesh(mesh):
        arguments = placed(mesh, SRC[0], "x"), placed(mesh, IDS, "x"), placed(mesh, out)
        actual = jax.jit(lambda src, ids, out: getattr(ours, name)(src, ids, 0, out))(*arguments)
    assert_close(actual, getattr(reference, name)(SRC[0], IDS, 0, out), 1e-5)


@pytest.mark.parametrize(
    ("name", "src", "out"),
    [
        ("scatter_mean", [1e38, 1e38], 3e38),
        ("scatter_mean", [3e38, 3e38, 3e38], -3e38),
        ("scatter_std", [1e19, 3e19], 3e38),
        ("scatter_std", [1e20, 3e20], 1e38),
        ("scatter_std", [1e20, 3e20], -1e38),
        ("scatter_std", [-1e38, 1e38], 1.0),
        ("scatter_std", [1e-21, 3e-21], 0.0),
        ("scatter_std", [2.0**100] * 4, 2e-38),
    ],
)
def test_out_near_the_ends_of_the_range(name, src, out):
    def call(module, src, out):
        return getattr(module, name)(src, np.zeros(len(src), int), 0, out)[0]

    src, out = np.float32(src), np.float32([out])
    expected = call(reference, src.astype(float), out.astype(float))
    value, slopes = jax.value_and_grad(lambda src: call(ours, src, out))(src)
    np.testing.assert_allclose(value, expected, 1e-5)
    spread = (src - src.mean(dtype=float)) / (len(src) - 1) / expected
    assert_close(slopes, spread if name == "scatter_std" else np.full(len(src), 1 / len(src)), 1e-5)


@pytest.mark.parametrize("src", [[2.0, 2.0, 2.0], [1.0, 2.0, 4.0]])
def test_second_derivatives_of_a_deviation_from_out(src):
    def dense(x):
        return jnp.sqrt((((x[1:] - x[1:].mean()) ** 2).sum() + x[0]) / 2)

    x = jnp.array([3.0, *src])
    actual = jax.jit(jax.hessian(lambda x: ours.scatter_std(x[1:], [0, 0, 0], out=x[:1])[0]))(x)
    assert_close(actual, jax.hessian(dense)(x), 1e-5)


@pytest.mark.parametrize("dtype", ["i1", "i4", "u4"])
def test_an_integer_mean_from_out_is_exact(dtype):
    room, random = np.iinfo(dtype), np.random.default_rng(0)
    src, out = (random.integers(room.min, room.max, n, dtype, True) for n in (900, 200))
    ids = np.sort(random.integers(200, size=900))
    exact = [
        Fraction(int(x) + sum(src[ids == n].tolist()), max(sum(ids == n).item(), 1))
        for n, x in enumerate(out)
    ]
    fits = np.array([room.min <= x <= room.max for x in exact])
    for function, rounded in (ours.scatter_mean, math.floor), (ours.segment_mean_coo, math.trunc):
        expected = np.array(list(map(rounded, exact)))
        assert_close(function(src, ids, out=out)[fits], expected[fits])


def test_a_sum_of_bools_is_their_or():
    src, expected = np.array([True, True, False]), np.array([True, False, False])
    assert_same(ours.scatter_sum(src, [0, 0, 2]), expected)
    assert_same(ours.segment_sum_csr(src, [0, 2, 2, 3]), expected)


def test_padding():
    def run(index, **options):
        return ours.scatter_max([[1.0, 9.0, 2.0]] * 2, index, dim_size=2, **options)

    index = np.array([[1, -1, 1], [0, 2, 1]])
    values, places = jax.jit(lambda index: run(index, mode="drop"))(index)
    assert_close(values, [[0, 2], [1, 2]])
    assert_close(places, [[3, 2], [0, 2]])
    assert_close(call_exported(run, index)[0], [[np.nan, 2], [np.nan, 2]])


def traced(function, *arguments):
    return lambda: jax.eval_shape(function, *arguments)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (IndexError, "scatter: index holds -1", lambda: ours.scatter(SRC, SORTED - 1, 1)),
        (IndexError, r"holds 3 at position \(0, 3\)", lambda: ours.gather_coo(OUT[:, :3], SORTED)),
        (ValueError, "Pass dim_size", traced(ours.scatter_softmax, SRC, IDS[:3])),
        (ValueError, "dim_size past the limit", lambda: ours.scatter([1.0], [2**40])),
        (ValueError, "past the limit", lambda: ours.scatter([1.0], [0], dim_size=2**33)),
        (ValueError, "shape as out", traced(ours.gather_csr, OUT, INDPTR)),
        (ValueError, "-1 by default", lambda: ours.scatter(SRC, IDS)),
        (ValueError, "must match src", lambda: ours.scatter(SRC, IDS, 1, OUT[0])),
        (ValueError, r"must have shape \(2, 4, 3\)", lambda: ours.segment_csr(SRC, INDPTR, SRC)),
        (ValueError, r"holds 3 at position \(0, 1\)", lambda: ours.segment_csr(SRC, [[4, 3]] * 2)),
        (ValueError, r"within \[0, 2\]", lambda: ours.segment_csr(SRC, INDPTR[0])),
        (ValueError, r"axes \(0,\) of other", lambda: ours.broadcast(IDS, SRC, 0)),
        (ValueError, "one offset more", lambda: ours.gather_csr(SRC, INDPTR)),
        (ValueError, "at least one axis", lambda: ours.segment_coo(SRC, 0)),
        (ValueError, "src is a scalar", lambda: ours.scatter(1.0, 0)),
        (ValueError, "'sum', 'add'", lambda: ours.segment_coo(SRC, SORTED, reduce="mul")),
        (TypeError, "src of dtype float32", lambda: ours.scatter(SRC, IDS, 1, WHOLE_OUT)),
        (TypeError, "argument 'mode'", lambda: ours.segment_csr(SRC, INDPTR, mode="drop")),
    ],
)
@pytest.mark.sample(None)
def test_errors_use_torch_scatters_terms(error, message, call):
    with pytest.raises(error, match=message):
        call()
