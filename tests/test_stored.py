"""Exported programs and pickled `Segments` from a release, which must go on working."""

import pickle

import jax
import numpy as np
import pytest

import jaxscatter as js
from tests.support import IMPLEMENTATIONS, ROOT, assert_close, assert_trees_close

FOLDER, SEGMENTS = ROOT / "tests" / "stored" / "0.1.0", 4
UNSORTED, ASCENDING = np.int32([2, 4, 0, 2, -1, 1]), np.int32([0, 2, 2, 2, 3, 4])
SOURCES = np.int32([5, 0, 2, 2, 1, 0])
PICKLED = {
    "unsorted": [3, 0, -1, 3, 1, 0],
    "ascending": [0, 0, 1, 3, 3, 4],
    "offsets": [-1, 0, 0, 2, 3, -1],
    "unsorted_large_id": [3, 9, 0, 3, 1, 0],
    "ascending_large_id": [0, 0, 1, 3, 3, 9],
}


def artifact(name):
    return jax.export.deserialize(bytearray((FOLDER / f"{name}.exported").read_bytes())).call


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def members(ids, count=SEGMENTS):
    """A matrix that sums by id. Padding is in no row of it."""
    return np.equal.outer(np.arange(count), ids)


def sums_and_maxima(data, ids):
    maxima = [data[row].max(0) if row.any() else 0 * data[0] for row in members(ids)]
    return members(ids) @ data, np.stack(maxima)


def check_reductions(call, ids, argument, width=2):
    data, on_sums, on_maxima = floats(len(ids), width), *floats(2, SEGMENTS, width)
    results, pull = jax.vjp(lambda data: call(data, argument), data)
    expected = sums_and_maxima(data, ids)
    assert_trees_close(results, expected)
    spread = members(ids).T
    slopes = spread @ on_sums + (data == spread @ expected[1]) * (spread @ on_maxima)
    assert_close(pull((on_sums, on_maxima))[0], slopes)


def check_messages(call, ids, argument, shape=(6, 2)):
    table, weights, cotangent = floats(*shape), floats(6), floats(SEGMENTS, shape[1])
    result, pull = jax.vjp(lambda *xs: call(*xs, SOURCES, argument), table, weights)
    matrix = members(ids) * weights @ members(SOURCES, len(table)).T
    assert_close(result, matrix @ table)
    slopes = matrix.T @ cotangent, (members(ids).T @ cotangent * table[SOURCES]).sum(1)
    assert_trees_close(pull(cotangent), slopes)


@pytest.mark.parametrize(("repeats", "width"), [(1, 2), (7, 5)])
def test_artifact_on_ids(repeats, width):
    ids = np.tile(UNSORTED, repeats)
    check_reductions(artifact("ids"), ids, ids, width)


@pytest.mark.parametrize("ids", [UNSORTED, ASCENDING], ids=["unsorted", "ascending"])
def test_artifacts_on_unsorted_segments(ids):
    segments = js.Segments.from_ids(ids, SEGMENTS)
    check_reductions(artifact("unsorted"), ids, segments)
    check_messages(artifact("gather_reduce_unsorted"), ids, segments)


def test_artifact_on_ascending_ids():
    segments = js.Segments.from_ids(ASCENDING, SEGMENTS, indices_are_sorted=True)
    check_reductions(artifact("ascending"), ASCENDING, segments)


def test_artifact_on_offsets():
    segments = js.Segments.from_offsets([0, 1, 1, 4, 5], 6)
    check_reductions(artifact("ascending"), ASCENDING, segments)


@pytest.mark.parametrize("shape", [(6, 2), (9, 5)])
def test_artifact_of_gather_reduce(shape):
    check_messages(artifact("gather_reduce"), UNSORTED, UNSORTED, shape)


@pytest.mark.parametrize("name", PICKLED)
def test_pickled_segments_suit_the_artifacts(name):
    call = artifact("unsorted" if name.startswith("unsorted") else "ascending")
    check_reductions(call, PICKLED[name], unpickled(name))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("name", PICKLED)
def test_pickled_segments(name, implementation):
    options = {"implementation": implementation}

    def reductions(data, segments):
        maxima = js.segment_max(data, segments, fill_value=0, **options)
        return js.segment_sum(data, segments, **options), maxima

    def messages(table, weights, sources, segments):
        return js.gather_reduce(table, sources, segments, weights=weights, **options)

    for wrap in (lambda function: function), jax.jit:
        check_reductions(wrap(reductions), PICKLED[name], unpickled(name))
        check_messages(wrap(messages), PICKLED[name], unpickled(name))
