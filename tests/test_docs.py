"""The examples in docstrings, in the manual and in the notebook run as they stand."""

import doctest
import json
import re

import jax
import jax.numpy as jnp
import pytest

import jaxscatter as js
from tests.support import ROOT, output_of, start_python

DOCUMENTED = {name: getattr(js, name).__doc__ for name in js.__all__} | {"package": js.__doc__}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_examples(name, text):
    test = doctest.DocTestParser().get_doctest(
        text, {"jax": jax, "jnp": jnp, "js": js}, name, "", 0
    )
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert not result.failed
    return result.attempted


@pytest.mark.parametrize("name", DOCUMENTED)
def test_docstring(name):
    assert run_examples(name, DOCUMENTED[name]) > 0


def test_manual():
    blocks = {
        page.name: re.findall(r"```pycon\n(.*?)```", page.read_text(), re.S) for page in PAGES
    }
    assert sum(run_examples(name, "\n".join(each)) for name, each in blocks.items()) > 0


def test_notebook():
    cells = json.loads((ROOT / "notebooks" / "tour.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert "jaxscatter: 600" in output_of(start_python("-c", code))


@pytest.mark.parametrize("example", ["gcn", "gat"])
def test_graph_network_learns(example):
    output = output_of(start_python(f"examples/{example}.py", PYTHONPATH=str(ROOT)))
    pattern = r"accuracy ([\d.]+)%.* (\d+) CPU kernel calls"
    (ours, kernels), (builtin, _) = re.findall(pattern, output)
    assert float(ours) > 90 and abs(float(ours) - float(builtin)) < 2
    assert int(kernels) > 0
