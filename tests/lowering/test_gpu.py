"""The algorithms for GPUs, which are plain JAX and so run anywhere."""

import contextlib
import dataclasses
import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jaxscatter as js
from jaxscatter._lowering.passes import gpu, keys, ordered
from jaxscatter._primitives import duplicates
from tests.support import assert_close, assert_trees_close, lowered_text, reference
from tests.support.calls import CALLS
from tests.support.problems import DTYPES, FORMS, Edges, Problem

pytestmark = [pytest.mark.sample(1), pytest.mark.unoptimised]

_SMALL = {
    "FEW_BINS": 4,
    "MOST_COPIES": 3,
    "UPDATES_FOR_EACH_ENTRY": 1,
    "SAMPLES": 2,
    "NARROWEST_HOT_ROW": 1,
}
_FLOATS = tuple(x for x in DTYPES if jnp.issubdtype(x, np.floating))
_INEXACT = tuple(x for x in DTYPES if jnp.issubdtype(x, np.inexact))
_ALGORITHMS = {  # each with the reductions and dtypes that it is for
    "_compared": (gpu, ("add", "sub", "mean", "min", "max"), DTYPES),
    "_in_copies": (gpu, ("add", "sub", "mean", "min", "max"), DTYPES),
    "_hot_rows_apart": (gpu, ("add", "sub", "mean", "min", "max"), DTYPES),
    "through": (keys, ("min", "max"), _FLOATS),
    "add": (ordered, ("add", "sub", "mean"), _INEXACT),
}


@contextlib.contextmanager
def small_gpu():
    """Lets small inputs reach every algorithm, and several levels of the tree."""
    with (
        mock.patch.multiple(gpu, **_SMALL),
        mock.patch.object(ordered, "BLOCK", 4),
        jax.enable_x64(True),
    ):
        yield


def problem_for(algorithm, random, form):
    """Draws until the program is one that uses `algorithm`."""
    module, reductions, dtypes = _ALGORITHMS[algorithm]
    while True:
        operation, dtype = (x[random.integers(len(x))] for x in (reductions, dtypes))
        if dtype.kind == {"min": "c", "max": "c", "sub": "b", "mean": "b"}.get(operation):
            continue
        problem = Problem.draw(random, form=form, operation=operation, dtype=dtype, updates=400)
        problem.promises |= {"unique_indices": False, "deterministic": module is ordered}
        with mock.patch.object(module, algorithm, wraps=getattr(module, algorithm)) as spy:
            problem.lower("gpu")
        if spy.called:
            return problem


def check_algorithm(algorithm, form, seed):
    random = np.random.default_rng([seed, len(algorithm), len(form)])
    with small_gpu():
        check = problem_for(algorithm, random, form).checker(random, ["gpu"])
        for _ in range(4):
            check()


class PropertyTest(parameterized.TestCase):
    @parameterized.product(algorithm=tuple(_ALGORITHMS), form=FORMS, seed=(0, 1))
    @pytest.mark.sample(5)
    def test_scatters(self, algorithm, form, seed):
        check_algorithm(algorithm, form, seed)

    @parameterized.parameters(range(8))
    def test_segments_and_messages(self, seed):
        random = np.random.default_rng(seed)
        with small_gpu():
            edges = Edges.draw(random)
            edges = dataclasses.replace(edges, edges=min(edges.edges, 70))
            check = edges.checker(random, ["xla", "gpu"], deterministic=bool(seed % 2))
            for _ in range(4):
                check()

    @parameterized.parameters(x for x in CALLS if "max" in x or "min" in x)
    def test_ties(self, name):
        call = CALLS[name]
        results = [
            call.marked(*call.arguments(padded=True), implementation=x) for x in ("gpu", "xla")
        ]
        assert_trees_close(*results)

    @parameterized.product(
        dtype=("f4", jnp.bfloat16, "i1", "i4", "u2", "u4"), name=("argmin", "argmax")
    )
    @pytest.mark.sample(None)
    def test_position_of_extreme_values(self, dtype, name):
        random = np.random.default_rng(0)
        if jnp.issubdtype(dtype, np.integer):
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            values = [low, low + 1, 0, 1, high - 1, high]
        else:
            values = [-np.inf, -1, -0.0, 0.0, 1, np.inf, np.nan, -np.nan]
        x, ids = random.choice(np.array(values, dtype), (90, 5)), random.integers(-1, 40, 90)
        actual = getattr(js, f"segment_{name}")(x, ids, 40, implementation="gpu")
        assert_close(actual, reference.segments(name, x, ids, 40))


class DefaultTest(parameterized.TestCase):
    @parameterized.parameters(
        ("sum", (), 16, True),
        ("sum", (), 256, True),
        ("min", (128,), 100_000, True),
        ("sum", (), 5000, False),
        ("max", (128,), 100_000, False),
    )
    @pytest.mark.sample(None)
    def test_only_measured_wins_are_defaults(self, name, row, length, is_default):
        shapes = jax.ShapeDtypeStruct((1 << 20, *row), "f4"), jax.ShapeDtypeStruct((1 << 20,), "i4")

        def operations(platform, implementation):
            call = partial(
                getattr(js, f"segment_{name}"), num_segments=length, implementation=implementation
            )
            return sorted(
                re.findall(r"stablehlo\.\w+", lowered_text(call, *shapes, platform=platform))
            )

        self.assertEqual(
            operations("cuda", None), operations("cuda", "gpu" if is_default else "xla")
        )
        self.assertEqual(operations("tpu", None), operations("tpu", "xla"))


class DeterministicTest(parameterized.TestCase):
    @pytest.mark.exhaustive
    def test_long_sum_does_not_stall_in_float32(self):
        x, ids = jnp.full(1 << 20, 0.1), jnp.zeros(1 << 20, int)
        total = partial(js.segment_sum, num_segments=2, deterministic=True, implementation="xla")
        self.assertNotIn("f64", lowered_text(total, x, ids))
        assert_close(total(x, ids), [0.1 * len(x), 0], 1e-6)

    @parameterized.product(call=("sum", "reduce"), ascending=(False, True))
    def test_segments_are_not_sorted_again(self, call, ascending):
        random = np.random.default_rng(0)
        x, ids = random.normal(size=(50, 2)).astype("f4"), random.integers(-1, 8, 50)
        ids, options = (
            np.sort(ids) if ascending else ids,
            {"deterministic": True, "implementation": "gpu"},
        )

        def total(x, segments):
            if call == "sum":
                return js.segment_sum(x, segments, **options)
            return js.gather_reduce(x, np.arange(50), segments, **options)

        def both(x, segments):
            return total(x, segments), jax.grad(lambda x: total(x, segments).sum())(x)

        segments = js.Segments.from_ids(ids, 7)
        real = np.broadcast_to(((ids >= 0) & (ids < 7))[:, None], x.shape)
        assert_trees_close(jax.jit(both)(x, segments), (reference.segments("sum", x, ids, 7), real))
        # The gradient of `gather_reduce` groups by source, which nothing has prepared.
        text = lowered_text(both if call == "sum" else total, x, segments, platform="cuda")
        # A sort remains for ids that turn out not to be in order, in a branch of its own.
        self.assertEqual(text.count('"stablehlo.sort"'), text.count('"stablehlo.case"'))
        with mock.patch.object(
            duplicates, "_sorted", lambda keys, order, layout: (keys, 0 * order)
        ):
            jax.clear_caches()
            assert_close(total(x, segments), reference.segments("sum", x, ids, 7))
        jax.clear_caches()

    @parameterized.parameters(
        "gather_slices",
        "scatter_slices update",
        "scatter_slices mean",
        "scatter_elements mul",
        "segment_softmax",
        "segment_std",
        "gather_reduce max",
    )
    def test_float_scatters_never_collide_on_a_gpu(self, name):
        run = partial(CALLS[name].with_gradients, deterministic=True)
        text = lowered_text(run, *CALLS[name].arguments(), platform="cuda")
        heads = [part.partition("}) :")[0] for part in text.split('"stablehlo.scatter"')[1:]]
        rounding = [x for x in heads if "tensor<f32>" in x and "maximum" not in x]
        self.assertNotEmpty(rounding)
        for head in rounding:
            self.assertIn("unique_indices = true", head)
