"""The examples in docstrings and in the manual run as they stand, and the site builds."""

import re

import pytest

import jaxscatter as js
from tests.support import ROOT, output_of, start_python
from tests.support.doctests import run_examples

pytestmark = pytest.mark.cpu

DOCUMENTED = {name: getattr(js, name).__doc__ for name in js.__all__} | {"package": js.__doc__}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", DOCUMENTED)
def test_docstring(name):
    assert run_examples(name, DOCUMENTED[name]) > 0


def test_manual():
    blocks = {
        page.name: re.findall(r"```pycon\n(.*?)```", page.read_text(), re.S) for page in PAGES
    }
    assert sum(run_examples(name, "\n".join(each)) for name, each in blocks.items()) > 0


def test_every_python_block_is_run():
    """`test_manual` would pass over a block that is not written as a session."""
    unrun = [page.name for page in PAGES if re.search(r"```(py|python)\n", page.read_text())]
    assert unrun == ["onnx.md"]  # which needs extras, so `test_onnx_export` runs it


def test_site(tmp_path):
    pytest.importorskip("mkdocs")
    output_of(start_python("-m", "mkdocs", "build", "--strict", "--site-dir", str(tmp_path)))
    reference = (tmp_path / "reference" / "index.html").read_text()
    assert [name for name in js.__all__ if f'id="jaxscatter.{name}"' not in reference] == []
    for page in tmp_path.rglob("index.html"):
        loaded = re.findall(r'<(?:img|script|link)\b[^>]* (?:src|href)="([^"]+)"', page.read_text())
        assert [path for path in loaded if not (page.parent / path).exists()] == []


@pytest.mark.parametrize(("example", "steps"), [("gcn", 300), ("gat", 100)])
@pytest.mark.exhaustive
def test_graph_network_learns(example, steps):
    output = output_of(
        start_python(f"examples/{example}.py", f"--steps={steps}", PYTHONPATH=str(ROOT))
    )
    pattern = r"accuracy ([\d.]+)%.* (\d+) CPU kernel calls"
    (ours, kernels), (builtin, _) = re.findall(pattern, output)
    assert float(ours) > 90 and abs(float(ours) - float(builtin)) < 2
    assert int(kernels) > 0


@pytest.mark.exhaustive
def test_unchanged_model_is_accelerated():
    assert "jaxscatter" not in (ROOT / "examples" / "message_passing.py").read_text()
    small = "--neighbours=10", "--hidden=32", "--steps=2"
    output = output_of(start_python("examples/accelerate_model.py", *small, PYTHONPATH=str(ROOT)))
    before, after = map(float, re.findall(r"temporary memory ([\d.]+) MiB", output))
    assert "the gradients agree" in output
    assert before > 2 * after
