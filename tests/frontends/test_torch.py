"""The PyTorch front end against PyTorch."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxscatter.frontends import torch as ours
from tests.support import assert_close, output_of, start_python
from tests.support.torch_support import (
    assert_same,
    call_exported,
    call_jitted,
    call_torch,
    floats,
    integers,
)

X, INDEX, ROWS = floats(4, 3), integers(4, 5, 3), np.array([3, 0, 3, 1, 3])
SRC, CUBE = floats(5, 3), floats(2, 4, 3)
WHOLE = (integers(19, 4, 3) - 9).astype(np.int32)
MORE_WHOLE = (integers(19, 5, 3) - 12).astype(np.int32)
BYTES = WHOLE.astype(np.uint8)
EXPANDED = np.broadcast_to(ROWS[:, None], (5, 3))
BATCHED = integers(4, 2, 5, 1).repeat(3, 2)
WITHOUT_SELF = {"include_self": False}

# What PyTorch's samples leave out.
EDGES = {
    "larger src": ("scatter_add", (X, 0, INDEX[:, :2], floats(7, 4)), {}),
    "one column": ("scatter", (X, 0, INDEX[:, :1], SRC), {}),
    "one row": ("gather", (X, -1, np.array([[2, 0]])), {"sparse_grad": True}),
    "value": ("scatter", (X, 0, INDEX), {"value": 2, "reduce": "multiply"}),
    "float into integers": ("scatter", (WHOLE, 0, INDEX, -2.7), {}),
    "mask": ("scatter", (X > 9, 0, INDEX, 1), {}),
    "-1 into unsigned": ("scatter", (BYTES, 0, INDEX, -1), {}),
    "-255 into unsigned": ("scatter", (BYTES, 0, INDEX), {"value": -255, "reduce": "add"}),
    "negative alpha on unsigned": ("index_add", (BYTES, 0, ROWS[:4], BYTES), {"alpha": -2}),
    "empty index": ("scatter_add", (X, 0, np.zeros((0, 7), int), floats(2)), {}),
    "scalar input": ("scatter_add", (floats(), -1, np.zeros(3, int), floats(4)), {}),
    "scalar index": ("scatter", (floats(3), 0, np.array(1), floats(2)), {}),
    "integer mean": ("scatter_reduce", (WHOLE, 0, INDEX, MORE_WHOLE, "mean"), {}),
    "max": ("scatter_reduce", (X, 0, INDEX, SRC), {"reduce": "max", "out": None}),
    "expanded": ("scatter_reduce", (X, 0, EXPANDED, SRC, "mean"), WITHOUT_SELF),
    "expanded in part": ("scatter", (X, 0, EXPANDED[:, :2], SRC), {}),
    "expanded but for one": ("gather", (X, 0, np.vstack([EXPANDED, [[1, 1, 2]]])), {}),
    "batched rows": ("scatter", (CUBE, 1, BATCHED, floats(2, 5, 3)), {}),
    "batched rows, value": ("scatter", (CUBE, 1, BATCHED, 7.0), {}),
    "inner batch": ("gather", (CUBE, 1, integers(4, 1, 5, 3).repeat(2, 0)), {}),
    "alpha on integers": ("index_add", (WHOLE, 0, ROWS, MORE_WHOLE), {"alpha": -2.5}),
    "alpha on bools": ("index_add", (X > 0, 0, ROWS, SRC > 0), {"alpha": 2}),
    "rows' integer mean": ("index_reduce", (WHOLE, 0, ROWS, MORE_WHOLE, "mean"), WITHOUT_SELF),
    "select by scalar": ("index_select", (X, 1, np.array(2)), {}),
    "select nothing": ("index_select", (X, 0, ROWS[:0]), {}),
    "copy a scalar": ("index_copy", (floats(3), 0, np.array(1), floats()), {}),
    "keywords": ("index_copy", (), {"input": X, "dim": 0, "index": ROWS, "source": SRC}),
}
pytestmark = [
    pytest.mark.filterwarnings("ignore:index_reduce.. is in beta"),
    pytest.mark.unoptimised,
]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.mark.exhaustive
def test_pytorchs_own_samples(torch, tmp_path):
    pytest.importorskip("expecttest")  # which PyTorch's samples import
    output_of(
        start_python("-m", "tests.support.torch_samples", tmp_path / "samples", *ours.__all__)
    )
    samples = pickle.loads((tmp_path / "samples").read_bytes())
    assert len(samples) == 193 or not torch.__version__.startswith("2.13.")
    assert {name for name, *_ in samples} == set(ours.__all__)
    calls = [(getattr(ours, name), arguments, keywords) for name, arguments, keywords, _ in samples]
    results = [sample[-1] for sample in samples]
    assert_same([function(*xs, **keywords) for function, xs, keywords in calls], results)
    # Tracing changes only the range check, and compiling them all again would take too long.
    assert_same(call_jitted(calls[::7]), results[::7])


@pytest.fixture(scope="module")
def jitted_edges():
    calls = [(getattr(ours, name), *rest) for name, *rest in EDGES.values()]
    return dict(zip(EDGES, call_jitted(calls), strict=True))


@pytest.mark.parametrize("case", EDGES)
def test_edge_cases(torch, jitted_edges, case):
    name, arguments, keywords = EDGES[case]
    expected = call_torch(getattr(torch, name), arguments, keywords)
    assert_same(getattr(ours, name)(*arguments, **keywords), expected)
    assert_same(jitted_edges[case], expected)


@pytest.mark.parametrize(
    ("name", "rest"),
    [
        ("gather", {"index": INDEX}),
        ("scatter", {"index": INDEX, "value": 2.0}),
        ("scatter_add", {"index": INDEX, "src": SRC}),
        ("scatter_reduce", {"index": INDEX, "src": SRC, "reduce": "amax"}),
        ("index_select", {"index": ROWS}),
        ("index_add", {"index": ROWS, "source": SRC}),
        ("index_copy", {"index": ROWS, "source": SRC}),
        ("index_reduce", {"index": ROWS, "source": SRC, "reduce": "amax"}),
    ],
)
def test_numpys_names_for_arguments(torch, name, rest):
    for alias in "input", "x", "a", "x1":
        keywords = {alias: X, "axis": -2, **rest}
        assert_same(getattr(ours, name)(**keywords), call_torch(getattr(torch, name), (), keywords))


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x, src, index, _: m.scatter_reduce(x, 0, index, src, "prod"),
        lambda m, x, src, index, _: m.gather(x, 0, index) * src,
        lambda m, x, src, _, rows: m.index_add(x, 0, rows, src, alpha=3),
        lambda m, x, src, _, rows: m.index_reduce(x, 0, rows, src, "amax", include_self=False),
    ],
)
@pytest.mark.sample(1)
def test_gradients_under_vmap(torch, call):
    batch = [np.stack([x, x[::-1]]) for x in (X, SRC, INDEX, ROWS)]
    gradient = jax.grad(lambda *xs: (call(ours, *xs) ** 2).sum(), (0, 1))
    actual = jax.jit(jax.vmap(gradient))(*batch)
    for lane in range(2):
        x, src, *indices = (torch.tensor(each[lane]) for each in batch)
        varied = x.requires_grad_(), src.requires_grad_()
        expected = torch.autograd.grad((call(torch, *varied, *indices) ** 2).sum(), varied)
        assert_same([each[lane] for each in actual], [each.numpy() for each in expected])


def test_traced_scalars():
    def run(number):
        zeros = jnp.zeros(2)
        return ours.scatter(zeros, 0, [1], number), ours.index_add(zeros, 0, [0], [2], alpha=number)

    assert_close(np.stack(jax.jit(run)(3)), [[0, 3], [6, 0]])


def test_negative_index_is_never_the_last_position():
    def add(index, **options):
        return ours.index_add(jnp.zeros(3), 0, index, [1.0, 2.0], **options)

    index = np.array([1, -1], np.int8)
    assert_close(call_exported(add, index), [np.nan, 1, 0])
    assert_close(add(index, mode="drop"), [0, 1, 0])
    assert_close(add(index, mode="wrap"), [0, 1, 2])


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (IndexError, r"gather: index holds -1 at", lambda: ours.gather(X, 0, [[0, -1, 0]])),
        (IndexError, "holds 4294967296", lambda: ours.gather(CUBE, 1, BATCHED * 0 + 2**32)),
        (ValueError, r"dim is 2, but input", lambda: ours.index_select(X, 2, ROWS)),
        (ValueError, "rank of input", lambda: ours.scatter_add(X, 0, ROWS, SRC)),
        (ValueError, "no longer", lambda: ours.gather(X, 1, INDEX)),
        (ValueError, "does not broadcast", lambda: ours.scatter_add(X, 0, INDEX, SRC[:1])),
        (ValueError, r"must have shape \(5, 3\)", lambda: ours.index_add(X, 0, ROWS, SRC[:, :1])),
        (ValueError, "must be a vector", lambda: ours.index_select(X, 0, INDEX)),
        (ValueError, "must hold one value", lambda: ours.index_select(1.0, 0, [0, 0])),
        (ValueError, "'add', 'multiply'", lambda: ours.scatter(X, 0, INDEX, SRC, reduce="sum")),
        (ValueError, "alpha must be a scalar", lambda: ours.index_add(X, 0, ROWS, SRC, alpha=SRC)),
        (ValueError, "value must be a scalar", lambda: ours.scatter(X, 0, INDEX, value=[1.0])),
        (TypeError, "either src or value", lambda: ours.scatter(X, 0, INDEX)),
        (TypeError, "src of dtype float32", lambda: ours.scatter(WHOLE, 0, INDEX, SRC)),
        (TypeError, "index must be integers", lambda: ours.gather(X, 0, SRC)),
        (TypeError, "immutable", lambda: ours.gather(X, 0, INDEX, out=SRC)),
        (TypeError, r"gather\(\) got an unexpected", lambda: ours.gather(X, 0, [], axes=0)),
        (TypeError, "dim or axis", lambda: ours.gather(X, dim=0, axis=0, index=INDEX)),
        (TypeError, "multiple values for argument 'dim'", lambda: ours.gather(X, 0, [], axis=0)),
        (OverflowError, "holds -256", lambda: ours.scatter(BYTES, 0, INDEX, -256)),
    ],
)
def test_errors_use_pytorchs_terms(error, message, call):
    with pytest.raises(error, match=message):
        call()
