"""Each export takes a while, so a quick run takes a few cases of each of its tests."""

import pytest


def pytest_itemcollected(item):
    if item.path.name == "test_onnx_export.py":
        item.add_marker(pytest.mark.sample(3))
