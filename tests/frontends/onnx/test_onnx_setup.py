"""What importing and exporting leave alone, and what a missing extra says."""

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
        (lambda: frontend.to_onnx(abs, []), "onnx-export"),
    ],
)
def test_a_missing_dependency_names_its_extra(call, extra, monkeypatch):
    for name in {*OPTIONAL, *(name for name in sys.modules if name.split(".")[0] in OPTIONAL)}:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        call()


def test_import_is_light_and_changes_nothing():
    code = f"""
import sys
from jax.experimental import jet

finders, rules = list(sys.meta_path), dict(jet.jet_rules)
import jaxscatter, jaxscatter.frontends.onnx

assert not set({OPTIONAL}) & set(sys.modules)
assert sys.meta_path == finders
assert {{p: rule for p, rule in jet.jet_rules.items() if "jaxscatter" not in p.name}} == rules
"""
    output_of(start_python("-c", code))


@needs_exporter
def test_an_export_changes_no_finder_name_or_plugin():
    code = """
import sys
import jax, numpy as np
from jax2onnx.plugins.plugin_system import PLUGIN_REGISTRY, import_all_plugins

import_all_plugins()
finders, plugins = list(sys.meta_path), dict(PLUGIN_REGISTRY)
import jaxscatter as js
from jaxscatter.frontends.onnx import to_onnx

assert dict(PLUGIN_REGISTRY) == plugins
ours = [vars(module) for name, module in sys.modules.items() if name.startswith("jaxscatter")]
names = [(scope, name, value) for scope in ours for name, value in scope.items()]


def check():
    assert sys.meta_path == finders
    assert all(scope[name] is value for scope, name, value in names)
    assert {name: x for name, x in PLUGIN_REGISTRY.items() if "jaxscatter" not in name} == plugins
    print("unchanged")


def loss(x, ids):
    check()
    return js.segment_prod(x, ids, 2).sum()


to_onnx(jax.grad(loss), [np.ones(3, "f4"), np.ones(3, "i4")])
check()
"""
    assert output_of(start_python("-c", code)).split() == ["unchanged"] * 2
