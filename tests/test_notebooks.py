"""The notebooks run in a real kernel, and are stored with the pictures that they make."""

import json
import re

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.cpu, pytest.mark.unoptimised]

# What each must print. The ranges leave room for another processor's rounding.
FINDINGS = {
    "tour": r"8\d\d of 898 held-out digits are right",
    "gradients": r"\[6\. 0\. 6\. 9\. 0\.\].*difference from segment_mean: 0\.0000",
    "graph-attention": r"(29|3\d) of 32 unlabelled members are right",
    "deposit": r"fell by a factor of \d{3}\n.*mass of 9000",
}
MOST_BYTES = 250_000
notebooks = pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem
)


def outputs(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", [])]


def pictures(notebook):
    kinds = (kind for output in outputs(notebook) for kind in output.get("data", {}))
    return [kind for kind in kinds if kind.startswith("image/")]


def printed(notebook, stream):
    return "".join("".join(x["text"]) for x in outputs(notebook) if x.get("name") == stream)


@notebooks
@pytest.mark.sample(1)
def test_runs(path, monkeypatch):
    for module in ("ipykernel", "matplotlib", "networkx", "sklearn"):
        pytest.importorskip(module)
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.delenv("MPLBACKEND", raising=False)  # any other back end shows no plots
    monkeypatch.chdir(ROOT)
    stored = nbformat.read(path, nbformat.NO_CONVERT)
    fresh = nbclient.execute(nbformat.read(path, nbformat.NO_CONVERT), timeout=300)
    assert re.search(FINDINGS[path.stem], printed(fresh, "stdout"), re.S)
    assert "Warning" not in printed(fresh, "stderr")
    assert pictures(fresh) == pictures(stored)


@notebooks
def test_is_stored_for_browsing(path):
    text = path.read_text(encoding="utf-8")
    notebook = json.loads(text)
    assert set(pictures(notebook)) == {"image/png", "image/svg+xml"}
    assert re.search(FINDINGS[path.stem], printed(notebook, "stdout"), re.S)
    assert len(text) < MOST_BYTES
    assert not printed(notebook, "stderr")
    assert not re.search(r"""[\s"'(](/home|/Users|/root|/tmp|/usr|/opt)/""", text)
