"""Every row of docs/porting.md, run from the page's own text."""

import importlib.util
import pickle

import numpy as np
import pytest

import jaxscatter as js
from jaxscatter.frontends import torch, torch_scatter
from tests.support import (
    assert_close,
    output_of,
    porting_documented,
    porting_frameworks,
    start_python,
)
from tests.support.porting_guide import evaluate, read_rows

ROWS = list(read_rows())
EQUIVALENTS = [row for row in ROWS if row.theirs.stated is None]
DIFFERENCES = [row for row in ROWS if row.theirs.stated is not None]
OURS = {"js": js, "torch": torch, "torch_scatter": torch_scatter}
IN_THIS_PROCESS = ("JAX", "NumPy", "PyTorch")


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.theirs.call)


def assert_outcome(actual, expected, call):
    if isinstance(actual, str) or isinstance(expected, str):
        assert str(actual) == str(expected), call
    else:
        assert_close(actual, expected, 1e-5, call)


def our_value(row):
    result = evaluate(row.ours.call, OURS)
    assert isinstance(result, np.ndarray), f"{row.ours.call} raises {result}"
    return result


def test_every_framework_has_rows():
    assert {row.section for row in EQUIVALENTS} == {*porting_frameworks.MODULES, "Caffe2"}
    assert {row.section for row in DIFFERENCES} == set(porting_frameworks.MODULES)


@each([row for row in EQUIVALENTS if row.section not in IN_THIS_PROCESS])
def test_equivalent_as_documented(row):
    documented = evaluate(row.theirs.call, porting_documented.LIBRARIES)
    assert_outcome(our_value(row), documented, row.ours.call)


@each([row for row in EQUIVALENTS if row.theirs.library in OURS])
def test_equivalent_through_the_front_end(row):
    assert_outcome(evaluate(row.theirs.call, OURS), our_value(row), row.theirs.call)


@each(DIFFERENCES)
def test_our_side_of_a_difference(row):
    assert_outcome(evaluate(row.ours.call, OURS), row.ours.stated, row.ours.call)
    assert str(row.ours.stated) != str(row.theirs.stated)


@pytest.mark.filterwarnings("ignore:index_reduce.. is in beta")
@pytest.mark.parametrize("section", porting_frameworks.MODULES)
def test_against_the_real_framework(section, tmp_path, subtests):
    if not importlib.util.find_spec(porting_frameworks.MODULES[section]):
        pytest.skip(f"{section} is not installed")
    if section in IN_THIS_PROCESS:
        results = porting_frameworks.results(section)
    else:
        output_of(
            start_python("-m", "tests.support.porting_frameworks", section, tmp_path / "results")
        )
        results = pickle.loads((tmp_path / "results").read_bytes())
    assert results
    for row in ROWS:
        if (call := row.theirs.call) in results:
            with subtests.test(call):
                expected = our_value(row) if row.theirs.stated is None else row.theirs.stated
                assert_outcome(results[call], expected, call)
