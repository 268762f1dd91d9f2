"""Registers the export plugin as soon as a program has imported both jaxscatter and jax2onnx.

jax2onnx has no entry points, and refuses any primitive that it does not know. Without this, a
library that adopts jaxscatter would break its users' exports.
"""

import importlib
import sys
import warnings
from importlib.machinery import ModuleSpec
from typing import Any

from jaxscatter.frontends.onnx._extras import needs

_EXPORTER = "jax2onnx"


def register_jax2onnx() -> None:
    """Teaches jax2onnx to export jaxscatter's functions. Further calls do nothing.

    Importing both packages, in either order, does this already.
    """
    with needs("onnx-export", "Export to ONNX"):
        importlib.import_module("jaxscatter.frontends.onnx._plugin")


def register_with_exporter() -> None:
    """Registers now if jax2onnx is loaded, and otherwise when it is. This never loads it."""
    if sys.modules.get(_EXPORTER):
        _register_unasked()
    else:
        sys.meta_path.insert(0, _ExporterWatch())


def _register_unasked() -> None:
    try:
        register_jax2onnx()
    except ImportError as error:  # a version that lacks our hooks must still import
        warnings.warn(str(error), stacklevel=2)


class _ExporterWatch:
    """An import finder that lets the others find jax2onnx, and adds a step to its loading."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _EXPORTER:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _LoaderThenPlugin(spec.loader)  # type: ignore[assignment]
        return spec


class _LoaderThenPlugin:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register_unasked()
