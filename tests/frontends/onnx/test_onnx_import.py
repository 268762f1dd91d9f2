"""`import_node` and whole models, against ONNX's conformance cases and reference evaluator."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxscatter._lowering import target
from jaxscatter.frontends.onnx import import_node, register_jaxonnxruntime
from tests.support import assert_close

onnx = pytest.importorskip("onnx")
call_onnx = pytest.importorskip("jaxonnxruntime.call_onnx")
ReferenceEvaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator

OPERATORS = [
    "Gather",
    "GatherElements",
    "GatherND",
    "Scatter",
    "ScatterElements",
    "ScatterND",
    "TensorScatter",
]


def conformance_cases():
    """A module builds its cases when it is imported. ONNX's own collector imports them all."""
    for operator in OPERATORS:
        importlib.import_module(f"onnx.backend.test.case.node.{operator.lower()}")
    cases = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    return [case for case in cases if case.model.graph.node[0].op_type in OPERATORS]


CASES = conformance_cases()


def imported(op_type, opset, **attributes):
    return import_node(onnx.helper.make_node(op_type, [], ["y"], **attributes), opset)


def test_no_conformance_case_is_missed():
    assert len(CASES) >= 35
    assert {case.model.graph.node[0].op_type for case in CASES} == set(OPERATORS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_conformance(case):
    ((inputs, (expected,)),) = case.data_sets
    function = import_node(case.model.graph.node[0], case.model.opset_import[0].version)
    register_jaxonnxruntime()
    with jax.enable_x64(expected.itemsize == 8):
        model, parameters = call_onnx.call_onnx_model(case.model, inputs)
        for actual in function(*inputs), jax.jit(function)(*inputs), *model(parameters, inputs):
            assert actual.dtype == expected.dtype
            assert_close(actual, expected)


def test_gradient_of_a_mean():
    mean = imported("ScatterElements", 29, reduction="mean")
    slopes = jax.grad(lambda *x: mean(x[0], [0, -3, 2], x[1]).sum(), (0, 1))(*jnp.ones((2, 3)))
    assert_close(slopes, [[1 / 3, 1, 1 / 2], [1 / 3, 1 / 3, 1 / 2]])


@pytest.mark.parametrize(
    ("op_type", "opset", "attributes", "message"),
    [
        ("ScatterND", 15, {"reduction": "add"}, "only 'none'. It needs opset 16"),
        ("ScatterElements", 17, {"reduction": "max"}, "needs opset 18"),
        ("ScatterElements", 28, {"reduction": "mean"}, "needs opset 29"),
        ("ScatterND", 29, {"reduction": "sub"}, "reduction='sub', but opset 29 has only"),
        ("Scatter", 10, {"reduction": "add"}, "no attribute 'reduction'"),
        ("Scatter", 11, {}, "ScatterElements replaces it"),
        ("GatherND", 11, {"batch_dims": 1}, "no attribute 'batch_dims' in opset 11"),
        ("TensorScatter", 23, {}, "opsets 24 to 29"),
        ("TensorScatter", 24, {"mode": "ring"}, "only 'linear', 'circular'"),
        ("Gather", 30, {}, "opsets 1 to 29"),
        ("Gather", 13, {"domain": "com.example"}, "com.example.Gather"),
        ("Add", 13, {}, "must be one of Gather"),
    ],
)
def test_what_an_opset_lacks_raises(op_type, opset, attributes, message):
    with pytest.raises(ValueError, match=message):
        imported(op_type, opset, **attributes)


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="is a ModelProto"):
        import_node(CASES[0].model, 18)
    with pytest.raises(TypeError, match="opset must be a Python integer"):
        import_node(CASES[0].model.graph.node[0], CASES[0].model.opset_import[0])


def test_an_index_out_of_range_shows():
    gather, data = imported("Gather", 13), np.ones(3, "f")
    with pytest.raises(IndexError, match="holds 3"):
        gather(data, [3])
    assert np.isnan(jax.vmap(gather, (None, 0))(data, np.array([[3]])))


@pytest.mark.parametrize(
    ("mode", "axis", "starts"),
    [
        ("linear", 1, np.array([3, 0])),
        ("linear", -1, None),
        ("circular", -2, np.array([2**31 - 1, 4])),
        ("circular", 3, np.array([255, 3], np.uint8)),
    ],
)
def test_tensor_scatter(mode, axis, starts):
    random = np.random.default_rng(0)
    cache = random.random((2, 5, 5, 5), "f")
    update = random.random(cache.shape, "f").take(range(2), axis)
    expected = cache.copy()
    for sample, start in enumerate([0, 0] if starts is None else starts.tolist()):
        for step in range(2):
            place = np.moveaxis(expected, axis, 1)[sample, (start + step) % 5]
            place[...] = np.moveaxis(update, axis, 1)[sample, step]
    write = imported("TensorScatter", 24, mode=mode, axis=axis)
    assert_close(write(cache, update, starts), expected)
    assert_close(jax.jit(write)(cache, update, starts), expected)
    kept = jax.grad(lambda cache: write(cache, update, starts).sum())(cache)
    assert_close(kept, expected == cache)


def test_tensor_scatter_moves_whole_rows():
    cache, update = jnp.zeros((2, 3, 8, 16)), jnp.ones((2, 3, 1, 16))
    with target.CHOICES.recorded() as choices:
        jax.jit(imported("TensorScatter", 24)).lower(cache, update, jnp.zeros(2, int))
    assert {layout.indices[-1] for _, layout, _ in choices} == {1}


@pytest.mark.parametrize(
    ("update", "starts", "axis", "error", "message"),
    [
        ((2, 2, 3), [3, 0], 1, IndexError, r"write_indices holds 3 for sample 0, .* \[0, 2\]"),
        ((2, 2, 3), [-1, 0], 1, IndexError, "holds -1"),
        ((2, 2, 3), [0], 1, ValueError, "one index for each sample"),
        ((2, 2, 3), [0.0, 1.0], 1, TypeError, "write_indices must be integers"),
        ((2, 5, 3), None, 1, ValueError, "may be shorter on axis 1"),
        ((2, 2, 1), None, 1, ValueError, "update has shape"),
        ((1, 4, 3), None, -3, ValueError, "which is the batch"),
    ],
)
def test_tensor_scatter_refuses(update, starts, axis, error, message):
    with pytest.raises(error, match=message):
        imported("TensorScatter", 24, axis=axis)(jnp.zeros((2, 4, 3)), jnp.ones(update), starts)


GRAPH_NETWORK = """
<ir_version: 10, opset_import: ["" : 18]>
network (float[4, 2] x, int64[5] sources, int64[5, 1] targets) => (float[4, 2] y)
<float[2, 2] w = {1, -2, 3, 0.5}, int64[1, 2] top = {3, -4}, float[1, 2] floor = {9, -9}>
{
    hidden = MatMul(x, w)
    messages = Gather(hidden, sources)
    summed = ScatterND <reduction = "add"> (hidden, targets, messages)
    raised = ScatterElements <reduction = "max"> (summed, top, floor)
    y = Tanh(raised)
}
"""


def test_whole_model_runs_and_differentiates():
    register_jaxonnxruntime()
    model = onnx.parser.parse_model(GRAPH_NETWORK)
    x = np.random.default_rng(0).normal(0, 0.1, (4, 2)).astype("f")
    edges = {"sources": np.array([0, 1, 1, 3, -2]), "targets": np.array([[1], [1], [0], [2], [-1]])}
    function, parameters = call_onnx.call_onnx_model(model, {"x": x, **edges})

    def expected(x):
        return ReferenceEvaluator(model).run(None, {"x": x, **edges})[0]

    def run(x):
        return function(parameters, {"x": x, **edges})[0]

    assert_close(jax.jit(run)(x), expected(x))
    steps = np.eye(8, dtype="f").reshape(8, 4, 2) * 1e-3
    slopes = [(expected(x + step) - expected(x - step)).sum() / 2e-3 for step in steps]
    assert_close(jax.grad(lambda x: run(x).sum())(x).ravel(), slopes, 2e-3)
    assert str(jax.make_jaxpr(run)(x)).count("jaxscatter_gather") == 1
