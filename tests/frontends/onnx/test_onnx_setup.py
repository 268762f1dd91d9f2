"""What is imported when, and what a missing extra says."""

import importlib.util
import sys

import pytest

from jaxscatter.frontends import onnx as frontend
from tests.support import output_of, start_python

OPTIONAL = ("jax2onnx", "jaxonnxruntime", "onnx", "onnx_ir")
needs_exporter = pytest.mark.skipif(not importlib.util.find_spec("jax2onnx"), reason="no jax2onnx")


@pytest.mark.parametrize(
    ("call", "extra"),
    [
        (lambda: frontend.import_node(None, 18), "onnx"),
        (frontend.register_jaxonnxruntime, "onnx"),
        (frontend.register_jax2onnx, "onnx-export"),
    ],
)
def test_a_missing_dependency_names_its_extra(call, extra, monkeypatch):
    for name in {*OPTIONAL, *(name for name in sys.modules if name.split(".")[0] in OPTIONAL)}:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "jaxscatter.frontends.onnx._plugin", raising=False)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        call()


def test_import_is_light_and_an_unsuitable_exporter_still_loads(tmp_path):
    (tmp_path / "jax2onnx.py").write_text("VERSION = 'old'")
    code = f"""
import sys, warnings, jaxscatter
assert not set({OPTIONAL}) & set(sys.modules)
with warnings.catch_warnings(record=True) as caught:
    import jax2onnx
print(jax2onnx.VERSION, *(each.message for each in caught))
"""
    output = output_of(start_python("-c", code, PYTHONPATH=str(tmp_path)))
    assert output.startswith("old") and "'onnx-export' extra" in output


@needs_exporter
@pytest.mark.parametrize("order", ["jaxscatter, jax2onnx", "jax2onnx, jaxscatter"])
def test_importing_both_registers_the_plugin(order):
    code = f"import {order}; print(*jax2onnx.plugins.plugin_system.PLUGIN_REGISTRY)"
    assert "jaxscatter_scatter" in output_of(start_python("-W", "error", "-c", code)).split()
