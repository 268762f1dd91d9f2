"""Models exported by jax2onnx, run in onnxruntime and compared with the reference loops."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jaxscatter as js
from jaxscatter.frontends import torch_scatter
from jaxscatter.frontends.onnx import to_onnx
from tests.support import REDUCTIONS, ROOT, assert_close, reference
from tests.support.problems import FORMS, Problem

jax2onnx = pytest.importorskip("jax2onnx")
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

STATISTICS = [name[8:] for name in js.__all__ if name[:8] == "segment_" and name[8:] != "count"]
IDS = np.array([2, 0, 0, -1, 2, 4, 0], np.int32)  # two are padding, and two segments are empty
SOURCES = np.array([0, 1, 1, 2, 4, 0, 3], np.int32)


@pytest.fixture(scope="module", autouse=True)
def restore_cumsum():
    """The first export replaces `jnp.cumsum` for good."""
    cumsum = jnp.cumsum
    yield
    jnp.cumsum = cumsum


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def export(function, *arguments, symbols=None, opset=18, **options):
    """`symbols` names the lengths that are left open."""
    shapes = [[(symbols or {}).get(size, size) for size in x.shape] for x in arguments]
    inputs = [jax.ShapeDtypeStruct(s, x.dtype) for s, x in zip(shapes, arguments, strict=True)]
    model = to_onnx(function, inputs, opset=opset, **options)
    onnx.checker.check_model(model, full_check=True)
    return model


def run(model, *arguments, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {x.name: arguments[int(x.name[3:])] for x in session.get_inputs()})


def check(function, *arguments, expected, tolerance=None, **options):
    actual = run(export(function, *arguments, **options), *arguments)
    expected = expected if isinstance(expected, list | tuple) else [expected]
    for own, wanted in zip(actual, expected, strict=True):
        assert_close(own, wanted, tolerance)


def operators(model, pattern=""):
    return [node.op_type for node in model.graph.node if re.match(pattern, node.op_type)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("operation", ["gather", *REDUCTIONS])
def test_random_calls(form, operation):
    """Any rank, dtype, mode and index dtype, with duplicates, NaN and indices out of range."""
    random = np.random.default_rng(list((form + operation).encode()))
    kind, checked = "gather" if operation == "gather" else "scatter", 0
    while checked < 4:
        problem = Problem.draw(random, form=form, operation=operation, updates=100)
        indices, axes = problem.indices(random), problem.axes
        if problem.dtype.kind not in "biuf" or "float8" in problem.dtype.name:
            continue
        if not problem._is_specified(indices):
            continue
        arguments = [np.asarray(problem.values(random, problem.shape)), indices]
        if kind == "scatter":
            shape, _ = reference.addresses(form, problem.shape, indices, **axes)
            arguments.append(np.asarray(problem.values(random, shape)))
        expected = getattr(reference, kind)(form, *arguments, **axes, **problem.options)
        function = partial(getattr(js, f"{kind}_{form}"), **axes, **problem.options)
        with jax.enable_x64(True):
            check(partial(function, **problem.promises), *arguments, expected=expected)
        checked += 1


@pytest.mark.parametrize("dtype", ["i1", "i2", "u2", "u4", "i8", "u8"])
def test_integers_keep_every_bit(dtype):
    room, random = np.iinfo(dtype), np.random.default_rng(0)
    data, updates = (random.integers(room.min, room.max, (n, 2), dtype) for n in (3, 7))
    calls = [{"reduction": name, "include_self": name == "sub"} for name in ("mean", "sub", "max")]
    arguments = data, IDS, updates
    with jax.enable_x64(room.bits == 64):
        check(
            lambda *x: [js.scatter_slices(*x, **call) for call in calls],
            *arguments,
            expected=[reference.scatter("slices", *arguments, **call) for call in calls],
            symbols={7: "E"},
        )


@pytest.mark.parametrize(
    ("function", "indices", "updates", "operator"),
    [
        (partial(js.gather, axis=1), [[0, -1], [2, 2]], None, "GatherElements"),
        (partial(js.gather_slices, axis=1), [[0, -1]], None, "Gather"),
        (js.gather_nd, [[0, -1], [1, 0]], None, "GatherND"),
        (partial(js.gather_nd, batch_dims=1), [[[0]], [[-1]]], None, "GatherND"),
        (partial(js.scatter_add, axis=1), [[0, 0], [2, -1]], (2, 2), "ScatterElements"),
        (partial(js.scatter_elements, unique_indices=True), [[1, 0]], (1, 2), "ScatterElements"),
        (partial(js.scatter_slices, unique_indices=True), [1], (1, 3), "ScatterND"),
        (partial(js.scatter_nd, unique_indices=True), [[0, 1], [-1, 1]], (2,), "ScatterND"),
    ],
)
def test_simple_cases_are_one_node(function, indices, updates, operator):
    data = floats(2, 3, 4) if getattr(function, "keywords", {}).get("batch_dims") else floats(2, 3)
    indices, updates = np.array(indices), [floats(*updates)] if updates else []
    with jax.enable_x64(True):
        promised = export(partial(function, mode="promise_in_bounds"), data, indices, *updates)
        guarded = export(function, data, indices, *updates)
        expected = function(data, indices, *updates)
    assert (
        operators(promised, "Gather|Scatter") == operators(guarded, "Gather|Scatter") == [operator]
    )
    if getattr(function, "func", None) is not js.scatter_slices:  # whose tuples need an axis
        assert operators(promised) == [operator]
    for model in promised, guarded:
        assert_close(run(model, data, indices, *updates)[0], expected)


@pytest.mark.parametrize(
    ("indices", "mode", "scatters", "guards"),
    [([2, -3], "strict", 1, False), ([2, -1], "strict", 2, True), ([0, 3], "drop", 2, True)],
)
def test_constant_indices_are_examined(indices, mode, scatters, guards):
    data, updates = floats(3, 2), floats(2, 2)
    model = export(lambda x, y: js.scatter_slices(x, indices, y, mode=mode), data, updates)
    assert len(operators(model, "Scatter")) == scatters
    assert bool(operators(model, "Where")) == guards
    expected = reference.scatter("slices", data, np.array(indices), updates, mode=mode)
    assert_close(run(model, data, updates)[0], expected)


def test_one_constant_index_is_clipped():
    clipped = partial(js.gather_slices, indices=np.uint32(9), mode="clip")
    check(clipped, floats(3), expected=floats(3)[2])


def test_the_last_duplicate_wins_in_any_order_of_writing():
    """ONNX forbids two overwrites of one position, so only the spare one may get them."""
    arguments = floats(3), IDS, floats(7)
    model = export(partial(js.scatter_elements, mode="drop"), *arguments)
    *_, overwrite = (node for node in model.graph.node if node.op_type.startswith("Scatter"))
    model.graph.output.add(name=overwrite.input[1])
    assert run(model, *arguments)[1].ravel().tolist() == [-1, -1, -1, -1, 2, -1, 0]


def test_threads_lose_no_row():
    ones, ids = np.ones((200_000, 4), np.int32), np.zeros(200_000, np.int32)
    model = export(partial(js.segment_sum, num_segments=2), ones, ids)
    assert operators(model, "Scatter") == ["ScatterElements"]  # ScatterND races
    assert_close(run(model, ones, ids, threads=4)[0], [[200_000] * 4, [0] * 4])


def test_sums_are_widened():
    def sums(x, ids):
        narrow = js.segment_sum((x[:600] > 0).astype(jnp.bfloat16), ids[:600], 1)
        return js.segment_sum(x, ids, 1), narrow.astype(np.float32)

    arguments = np.full(10**6, 0.1, np.float32), np.zeros(10**6, np.int32)
    check(sums, *arguments, expected=[[1e5], [600]])


def test_bfloat16_with_symbolic_rows():
    def peaks(x, ids):
        return js.segment_max(x.astype(jnp.bfloat16), ids, 4).astype(np.float32)

    data = floats(7, 2).astype(jnp.bfloat16).astype(np.float32)
    check(peaks, data, IDS, expected=reference.segments("max", data, IDS, 4), symbols={2: "F"})


@pytest.mark.parametrize("name", STATISTICS)
def test_segment_statistic(name):
    """Alone, and for a batch whose size and length are both open."""
    function, data = partial(getattr(js, f"segment_{name}"), num_segments=4), floats(7, 2)
    data[3], data[4, 0] = np.nan, -np.inf if "softmax" in name else data[0, 0]
    check(function, data, IDS, expected=reference.segments(name, data, IDS, 4))

    batch = floats(3, 7, 2), np.stack([IDS, IDS[::-1], IDS % 2])
    model = export(jax.vmap(function), *batch, symbols={3: "B", 7: "E"})
    smaller = [x[1:, :5] for x in batch]
    expected = [reference.segments(name, *each, 4) for each in zip(*smaller, strict=True)]
    assert_close(run(model, *smaller)[0], expected)


def test_strict_segments_mark_a_lost_entry():
    sums = jax.vmap(partial(js.segment_sum, num_segments=2, mode="checkify"))
    ids = np.array([[0, 1, 1], [0, 5, 1]], np.int32)
    check(sums, np.ones((2, 3), "f"), ids, expected=np.array([[1, 2], [np.nan, 1]]))


def test_prepared_segments():
    def calls(data, ids, lengths):
        total, prepared = data.shape[0], js.Segments.from_ids(ids, 4)
        return (
            prepared.order,
            js.segment_count(prepared),
            js.segment_sum(data, js.Segments.from_lengths(lengths, total)),
            js.segment_sum(data, js.Segments.from_offsets(lengths, total)),
            js.gather_reduce(data, ids[::-1], prepared),
        )

    data = floats(7)
    expected = (
        [1, 2, 6, 0, 4, 3, 5],
        [3, 0, 2, 0],
        [0, data[:2].sum(), data[2:6].sum()],
        [data[:2].sum(), data[2:4].sum()],
        reference.gather_reduce(data, IDS[::-1], IDS, None, 4),
    )
    lengths = np.array([0, 2, 4], np.int32)
    check(calls, data, IDS, lengths, expected=expected, symbols={7: "E", 3: "S"})


@pytest.mark.parametrize("reduction", ["add", "mean", "min", "max"])
def test_gather_reduce_on_a_graph_of_any_size(reduction):
    def messages(data, sources, ids, weights):
        length = data.shape[0]
        return js.gather_reduce(data, sources, ids, length, weights=weights, reduction=reduction)

    arguments = floats(4, 2, 3), SOURCES, IDS, floats(7, 2)
    expected = reference.gather_reduce(*arguments, 4, reduction)
    check(messages, *arguments, expected=expected, symbols={4: "N", 7: "E"})


def check_gradient(functions, *arrays):
    """Compares the first function's exported gradient with central differences of the second."""
    ours, loops = functions
    result = loops(*arrays)
    weights = floats(*result.shape) * np.isfinite(result)

    def slope(number, place):
        moved = [[x.astype(float) for x in arrays] for _ in range(2)]
        moved[0][number][place] += 1e-6
        moved[1][number][place] -= 1e-6
        ends = [np.nan_to_num(loops(*each), posinf=0, neginf=0) for each in moved]
        return ((ends[0] - ends[1]) * weights).sum() / 2e-6

    expected = [
        np.reshape([slope(number, place) for place in np.ndindex(x.shape)], x.shape)
        for number, x in enumerate(arrays)
    ]
    check(lambda *x: jax.vjp(ours, *x)[1](weights), *arrays, expected=expected, tolerance=1e-4)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_gradient_of_a_scatter(reduction):
    options = {"reduction": reduction, "mode": "drop", "include_self": reduction != "mean"}
    functions = (
        lambda data, updates: js.scatter_slices(data, IDS, updates, **options),
        lambda data, updates: reference.scatter("slices", data, IDS, updates, **options),
    )
    check_gradient(functions, floats(4, 2), floats(7, 2))


@pytest.mark.parametrize("name", [name for name in STATISTICS if not name.startswith("arg")])
def test_gradient_of_a_segment_statistic(name):
    functions = (
        lambda data: getattr(js, f"segment_{name}")(data, IDS, 4),
        lambda data: reference.segments(name, data, IDS, 4),
    )
    check_gradient(functions, floats(7))


@pytest.mark.parametrize("reduction", ["mean", "max"])
def test_gradient_of_gather_reduce(reduction):
    functions = (
        lambda data, w: js.gather_reduce(data, SOURCES, IDS, 4, weights=w, reduction=reduction),
        lambda data, w: reference.gather_reduce(data, SOURCES, IDS, w, 4, reduction),
    )
    check_gradient(functions, floats(4, 2), floats(7))


def test_gradient_of_a_product_with_a_zero_and_an_overflow():
    factors = np.array([4, 0, 6, 2.0**100, 2.0**100, 2.0**-120, 2.0**-100], "f")
    gradient = jax.grad(lambda x: js.segment_prod(x, [0, 0, 0, 1, 1, 1, 1]).sum())
    actual = run(export(gradient, factors), factors)[0]
    assert actual.tolist() == [0, 24, 0, 2.0**-120, 2.0**-120, 2.0**100, 2.0**80]


@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_gradients_of_a_symbolic_batch_of_products(count):
    gradient = jax.vmap(jax.grad(lambda x: js.segment_prod(x, IDS[:count], 4).sum()))
    data = floats(5, count)
    check(gradient, data, expected=gradient(data), symbols={5: "B"})


@pytest.mark.parametrize(
    "function",
    [
        *(
            partial(getattr(js, f"segment_{name}"), num_segments=3)
            for name in STATISTICS
            if not name.startswith("arg")
        ),
        lambda x, ids: js.scatter_elements(x[1:], ids, x, reduction="max"),
        lambda x, ids: torch_scatter.scatter_std(x, ids, out=x[1:] ** 2),
    ],
)
def test_second_derivative(function):
    """Our rules run on jax2onnx's `jnp.where`, which has no derivative beside a Python int."""

    def slope(function):
        return jax.grad(lambda x, ids: lax.sin(function(x, ids)).sum())

    second, arguments = slope(slope(function)), (floats(4), np.int32([2, 0, 1, 0]))
    check(second, *arguments, expected=jax.jit(second)(*arguments), tolerance=1e-4)


@pytest.mark.parametrize("size", [4, 8])
def test_bit_casts_are_exact_without_their_operator(size):
    real, integer = np.dtype(f"f{size}"), np.dtype(f"i{size}")
    info, room = np.finfo(real), np.iinfo(integer)
    powers = np.ldexp(real.type(1), np.arange(info.minexp - info.nmant, info.maxexp))
    edges = np.array([*powers, np.inf], real).view(integer)
    random = np.random.default_rng(0).integers(0, room.max, 1000, integer)
    bits = np.concatenate([edges - 1, edges, edges + 1, random])
    bits = np.concatenate([bits, bits + room.min])
    values = bits.view(real)

    def casts(bits, values):
        return lax.bitcast_convert_type(bits, real), lax.bitcast_convert_type(values, integer)

    with jax.enable_x64(size == 8):
        model = export(casts, bits, values)
    for result in run(model, bits, values):
        assert_close(np.isnan(result.view(real)), np.isnan(values))
        assert_close(result.view(integer)[~np.isnan(values)], bits[~np.isnan(values)])


def test_gradient_of_a_float64_product():
    """It has a branch for each platform."""
    gradient = jax.grad(lambda x: js.segment_prod(x, [0, 0, 0]).sum())
    with jax.enable_x64(True):
        check(
            gradient,
            np.array([2.0**900, 3, 2.0**-900]),
            expected=[[3 * 2.0**-900, 1, 3 * 2.0**900]],
        )


def test_few_writes_to_a_large_table():
    """Duplicates are found by sorting here."""
    arguments = floats(60, 50, 2), np.array([[1, 2], [-1, 4], [1, 2], [60, 0]], "i"), floats(4, 2)
    names = "update", "mean"
    check(
        lambda *x: [js.scatter_nd(*x, reduction=name) for name in names],
        *arguments,
        expected=[reference.scatter("nd", *arguments, name) for name in names],
    )


@pytest.mark.parametrize("mode", ["strict", "drop", "clip", "wrap"])
def test_every_length_may_be_symbolic(mode):
    indices = np.stack([IDS, SOURCES], -1)
    arguments = floats(4, 5, 3), indices, floats(7, 3)
    check(
        lambda *x: (js.scatter_nd(*x, mode=mode), js.gather_nd(*x[:2], mode=mode)),
        *arguments,
        expected=(
            reference.scatter("nd", *arguments, mode=mode),
            reference.gather("nd", *arguments[:2], mode),
        ),
        symbols={4: "N", 5: "M", 3: "F", 7: "E"},
    )


@pytest.mark.parametrize("shape", [(2, 0), (0, 3)])
def test_an_empty_table_and_tuples_of_no_coordinates(shape):
    data = floats(*shape)
    check(js.scatter_nd, data, np.zeros((2, 0), "i"), floats(2, *shape), expected=data)


def test_a_symbolic_length_may_be_zero():
    def calls(data, ids):
        read = js.gather_slices(data, ids, axis=1)
        return read, js.scatter_slices(data, ids, read, 1), js.segment_mean(read, ids, 3, axis=1)

    data = floats(2, 3)
    actual = run(export(calls, data, IDS, symbols={7: "E"}), data, IDS[:0])
    for own, expected in zip(actual, (data[:, :0], data, 0 * data), strict=True):
        assert_close(own, expected)


def test_a_result_broadcasts_to_a_symbolic_batch():
    def calls(data, ids, batch):
        sums = js.segment_sum(data, ids, 4)
        overwrite = jax.vmap(partial(js.scatter_slices, sums, ids, mode="drop"))
        return jnp.broadcast_to(sums, (batch.shape[0], 4)), overwrite(batch)

    data, batch = floats(7), floats(3, 7)
    sums = reference.segments("sum", data, IDS, 4)
    expected = [sums] * 3, [reference.scatter("slices", sums, IDS, x, mode="drop") for x in batch]
    check(calls, data, IDS, batch, expected=expected, symbols={3: "B"})


def test_a_symbolic_batch_of_symbolic_rows():
    data = floats(3, 7, 2)
    sums = jax.vmap(partial(js.segment_sum, num_segments=4), (0, None))
    expected = np.stack([reference.segments("sum", x, IDS, 4) for x in data])
    check(sums, data, IDS, expected=expected, symbols={3: "B", 2: "F"})


@pytest.mark.parametrize("fill", [0.0, -0.0, 7.0])
def test_a_gather_keeps_the_sign_of_zero(fill):
    arguments = np.float32([-0.0, 0.0]), np.int32([0, 1, 5])
    read = partial(js.gather, mode="drop", fill_value=fill)
    (actual,) = run(export(read, *arguments), *arguments)
    assert_close(np.signbit(actual), np.signbit([-0.0, 0.0, fill]))


def test_a_large_segment_id_is_marked():
    total = partial(js.segment_sum, num_segments=2)
    check(total, np.ones(3, "f4"), np.int32([1, 2, 3]), expected=np.array([np.nan, 1]))


def test_a_hot_position_and_a_large_mean():
    values, ids = np.full(200_000, 0.1, "f4"), np.zeros(200_000, "i4")
    check(
        partial(js.segment_sum, num_segments=9000),
        values,
        ids,
        expected=np.eye(1, 9000)[0] * 20_000,
    )
    large = np.float32([3e38, 3e38, 1e38, 3e38])
    for function, expected in ((js.segment_mean, [3e38, 2e38]), (js.segment_std, [0, 1e38])):
        check(
            partial(function, num_segments=2),
            large,
            np.int32([0, 0, 1, 1]),
            expected=np.array(expected),
        )


def test_edges_along_two_symbolic_axes():
    arguments = floats(4, 5), SOURCES[:6].reshape(2, 3), IDS[:6].reshape(2, 3)
    check(
        partial(js.gather_reduce, num_segments=4),
        *arguments,
        expected=reference.gather_reduce(*arguments, None, 4),
        symbols={2: "B", 3: "T"},
    )


def test_leading_lanes_are_marked():
    arguments = floats(3, 4), np.array([[1, 9], [0, 0]], "i"), floats(2, 2)
    expected = reference.scatter("elements", *arguments, "add")
    check(js.scatter_add, *arguments, expected=expected, symbols={3: "N"})


def test_a_symbolic_batch_needs_no_float64():
    model = export(
        jax.vmap(js.scatter_add),
        floats(2, 3),
        IDS[:6].reshape(2, 3),
        floats(2, 3),
        symbols={2: "B"},
    )
    types = {value.type.tensor_type.elem_type for value in model.graph.value_info}
    assert onnx.TensorProto.FLOAT in types and onnx.TensorProto.DOUBLE not in types


def test_inside_a_loop():
    def decode(cache, places, rows):
        return lax.scan(lambda c, x: (js.scatter_slices(c, *x), None), cache, (places, rows))[0]

    arguments = floats(5, 2), IDS, floats(7, 2)
    check(decode, *arguments, expected=reference.scatter("slices", *arguments))


@pytest.mark.parametrize(
    "around",
    [
        jax.jit,
        jax.checkpoint,
        jax.custom_jvp,
        lambda f: lambda x, ids: lax.cond(ids[0] > 0, f, lambda x, _: x, x, ids),
        lambda f: lambda x, ids: lax.fori_loop(0, 1, lambda _, x: f(x, np.int32([2, 7, 2])), x),
        lambda f: (
            lambda x, ids: lax.while_loop(
                lambda c: c[0] < 1, lambda c: (c[0] + 1, f(*c[1:]), c[2]), (0, x, ids)
            )[1]
        ),
    ],
)
def test_inside_other_primitives(around):
    def spread(x, ids):
        return js.scatter_add(x, ids, x, mode="wrap")

    inner, arguments = around(spread), (floats(3), np.int32([2, 7, 2]))
    if isinstance(inner, jax.custom_jvp):
        inner.defjvp(partial(jax.jvp, spread))
    expected = spread(spread(*arguments), arguments[1])
    check(lambda x, ids: inner(inner(x, ids), ids), *arguments, expected=expected)


@pytest.mark.filterwarnings("ignore:'.value' access")  # by jax2onnx
def test_a_flax_model_keeps_its_layers_and_state():
    nnx = pytest.importorskip("flax.nnx")

    class Network(nnx.Module):
        def __init__(self, rngs):
            self.linear, self.norm = nnx.Linear(2, 3, rngs=rngs), nnx.LayerNorm(3, rngs=rngs)

        def __call__(self, x, ids, *, segments):
            return self.norm(js.segment_mean(self.linear(x), ids, segments))

    network, arguments = Network(nnx.Rngs(0)), (floats(7, 2), IDS)
    options = {
        "symbols": {7: "E"},
        "input_params": {"segments": 4},
        "normalization_mode": "prefer_native",
        "state": [jax2onnx.StateInput(network.linear.kernel.get_value(), "kernel")],
    }
    model = export(network, *arguments, **options)
    assert operators(model, "Gemm|LayerNorm") == ["Gemm", "LayerNormalization"]
    assert "kernel" in [x.name for x in model.graph.input]
    assert_close(run(model, *arguments)[0], network(*arguments, segments=4), 1e-4)


def test_an_onnx_function_is_inlined_only_if_it_calls_jaxscatter():
    @jax2onnx.onnx_function
    class Scale:
        def __call__(self, x):
            return x * floats(1, 2)

    @jax2onnx.onnx_function
    class Lookup:
        def __call__(self, x, ids):
            return scale(js.gather_slices(x, ids, mode="wrap"))

    @jax2onnx.onnx_function
    class Twice:
        def __call__(self, x, ids):
            return lookup(lookup(x, ids), ids)

    scale, lookup, twice, arguments = Scale(), Lookup(), Twice(), (floats(3, 2), IDS)
    model = export(twice, *arguments, symbols={7: "E"})
    assert [function.name for function in model.functions] == ["Scale"]
    assert_close(run(model, *arguments)[0], twice(*arguments))


def test_what_cannot_be_expressed_raises():
    with pytest.raises(NotImplementedError, match="complex64 cannot be exported"):
        export(js.gather, floats(3).astype("c8"), IDS)
    with pytest.raises(NotImplementedError, match="cannot be exported at opset 17"):
        export(partial(js.segment_max, num_segments=3), floats(7), IDS, opset=17)
    gradient = jax.grad(lambda x, ids: js.segment_prod(x, ids, 3).sum())
    with pytest.raises(NotImplementedError, match="Give that axis a fixed length"):
        export(gradient, floats(7), IDS, symbols={7: "E"})


def test_checkify_still_reports_after_an_export():
    function = partial(js.gather, mode="checkify")
    export(function, floats(3), IDS)
    error, _ = checkify.checkify(jax.jit(function))(floats(3), IDS)
    assert "out of range" in error.get()


def test_manual():
    pytest.importorskip("jaxonnxruntime")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "onnx.md").read_text(), re.S)
    assert blocks
    for block in blocks:
        exec(block, {})
