"""The kernel cache, as separate processes see it."""

import shutil

import pytest

from tests.support import ROOT, output_of, start_python

pytestmark = pytest.mark.cpu

PROGRAM = """if True:
    import sys
    import jaxscatter as js
    js.segment_sum([1.0], [0])
    assert "numba" not in sys.modules and "llvmlite" not in sys.modules
    total = js.segment_sum([1.0, 2, 4], [1, 1, 0], implementation="native")
    assert total.tolist() == [4, 3], total
    print("compiled" if "numba" in sys.modules else "loaded")
"""


def start(cache, prelude=""):
    return start_python("-c", prelude + PROGRAM, JAXSCATTER_CACHE_DIR=str(cache))


def test_filled_by_two_processes_then_damaged(tmp_path):
    outputs = [output_of(process) for process in [start(tmp_path), start(tmp_path)]]
    assert "compiled\n" in outputs
    assert output_of(start(tmp_path)) == "loaded\n"

    entries = sorted(tmp_path.iterdir())
    contents = [entry.read_bytes() for entry in entries]
    for number, (entry, content) in enumerate(zip(entries, contents, strict=True)):
        flipped = content[:-40] + bytes([content[-40] ^ 1]) + content[-39:]
        entry.write_bytes([b"", content[:200], flipped, contents[number - 1]][number % 4])
    assert output_of(start(tmp_path)) == "compiled\n"
    assert output_of(start(tmp_path)) == "loaded\n"


@pytest.mark.exhaustive
def test_changed_source_makes_entries_stale(tmp_path):
    package = shutil.copytree(ROOT / "jaxscatter", tmp_path / "jaxscatter")
    prelude = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n"
    output_of(start(tmp_path / "cache", prelude))
    with open(package / "_cpu" / "formats.py", "a") as file:
        file.write("# changed\n")
    assert output_of(start(tmp_path / "cache", prelude)) == "compiled\n"


@pytest.mark.exhaustive
def test_nowhere_to_write(tmp_path):
    """Permissions do not stop root, but nobody can make a directory inside a file."""
    (tmp_path / "file").touch()
    before = set((ROOT / "jaxscatter").rglob("*"))
    assert output_of(start(tmp_path / "file" / "cache")) == "compiled\n"
    written = set((ROOT / "jaxscatter").rglob("*")) - before
    assert all(path.suffix == ".pyc" or path.is_dir() for path in written)
