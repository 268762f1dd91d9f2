"""Values, gradients and collectives on four CPU devices."""

import functools
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxscatter as js
from tests.support import (
    ROOT,
    assert_close,
    assert_trees_close,
    cpu_mesh,
    on_both,
    output_of,
    placed,
    reference,
    start_python,
    uses_kernel,
)
from tests.support.calls import CALLS, MAIN, SIZES
from tests.support.problems import Edges, Problem

pytestmark = [pytest.mark.cpu, pytest.mark.sample(1), pytest.mark.unoptimised]

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
KINDS = (AUTO, EXPLICIT)
WITH_TABLE = [name for name in MAIN if "n" in "".join(CALLS[name].floats)]
SUMS, RING = {"all-reduce"}, {"all-reduce", "collective-permute"}


def collectives(compiled):
    pattern = r" (all-\w+|all-to-all|reduce-scatter|collective-\w+)(?:-start)?\("
    return set(re.findall(pattern, compiled.as_text()))


@functools.cache
def on_one_device(name):
    call = CALLS[name]
    return call.marked(*call.arguments(padded=True))


def run_sharded(name, kinds, along, **options):
    """Checks a call and its gradients with axes sharded as in `along`, and gives the program."""
    call, mesh, expected = CALLS[name], cpu_mesh((2, 2), *kinds), on_one_device(name)
    pairs = zip(call.arguments(padded=True), call.axes, strict=True)
    with jax.set_mesh(mesh):
        arguments = [placed(mesh, x, *map(along.get, axes)) for x, axes in pairs]
        compiled = jax.jit(partial(call.with_gradients, **options)).lower(*arguments).compile()
        assert_trees_close(compiled(*arguments), expected, 1e-5)
    return compiled


class CollectivesTest(parameterized.TestCase):
    @parameterized.product(name=MAIN, kind=KINDS)
    @pytest.mark.sample(2)
    def test_sharded_lanes_need_none(self, name, kind):
        # A weight's gradient is a sum over its row.
        along = {"b": "x"} if name.startswith("gather_reduce") else {"b": "x", "f": "y"}
        self.assertEmpty(collectives(run_sharded(name, [kind] * 2, along)))

    @parameterized.product(name=MAIN, kind=KINDS)
    @pytest.mark.sample(2)
    def test_sharded_updates_are_reduced_and_not_gathered(self, name, kind):
        compiled = run_sharded(name, [kind] * 2, {"e": ("x", "y")})
        self.assertEqual(collectives(compiled), RING if name.endswith(("mul", "prod")) else SUMS)

    @parameterized.product(name=WITH_TABLE, kind=KINDS)
    @pytest.mark.sample(2)
    def test_sharded_table_is_not_gathered(self, name, kind):
        self.assertEqual(collectives(run_sharded(name, [kind] * 2, {"n": "x", "f": "y"})), SUMS)

    @parameterized.parameters(WITH_TABLE)
    def test_one_mesh_axis_for_table_and_updates(self, name):
        compiled = run_sharded(name, [EXPLICIT] * 2, {"n": "x", "e": ("x", "y")})
        self.assertEqual(collectives(compiled), RING)

    @parameterized.parameters(({"n": "x", "e": "y"}, SUMS), ({"n": "x", "e": "x", "f": "y"}, RING))
    def test_explicit_beside_automatic_axes(self, along, expected):
        compiled = run_sharded("scatter_slices update", (EXPLICIT, AUTO), along)
        self.assertEqual(collectives(compiled), expected)

    @parameterized.product(name=("segment_sum", "gather_slices", "gather_reduce add"), kind=KINDS)
    def test_each_shard_sorts_its_own(self, name, kind):
        options = {"deterministic": True, "implementation": "xla"}
        compiled = run_sharded(name, [kind] * 2, {"e": ("x", "y")}, **options)
        self.assertEqual(collectives(compiled), SUMS)

    @parameterized.parameters("scatter_slices update", "segment_softmax", "gather_reduce max")
    def test_kernels_run_on_each_shard(self, name):
        for along in ({"b": "x"}, {"e": "y"}):
            compiled = run_sharded(name, [EXPLICIT] * 2, along, implementation="native")
            self.assertIn('custom_call_target="jaxscatter_', compiled.as_text())
            self.assertNotRegex(compiled.as_text(), r" scatter\(")

    @parameterized.parameters((AUTO, False), (EXPLICIT, True))
    @pytest.mark.sample(None)
    def test_default_choice(self, kind, expected):
        mesh = cpu_mesh((4,), kind)
        x = placed(mesh, np.zeros((4, 1 << 18), np.int32), "x")
        self.assertEqual(
            uses_kernel(jax.jit(partial(js.gather, axis=1)).lower(x, x).as_text()), expected
        )

    @parameterized.product(kind=KINDS, in_axes=((0, 0, 0), (None, 0, None), (None, None, 0)))
    def test_sharded_vmap(self, kind, in_axes):
        def step(table, updates, ids):
            written = js.scatter_slices(table, ids, js.segment_softmax(updates, ids, 5))
            return (
                js.gather_reduce(written, ids, ids, 5, reduction="max", fill_value=0) ** 2
            ).sum()

        mesh, random = cpu_mesh((4,), kind), np.random.default_rng(0)
        whole = (
            *(random.normal(size=(4, n, 3)).astype("f4") for n in (5, 9)),
            random.integers(0, 5, (4, 9)),
        )
        arguments = [x if axis == 0 else x[0] for x, axis in zip(whole, in_axes, strict=True)]
        run = jax.jit(jax.vmap(jax.value_and_grad(step, (0, 1)), in_axes))
        expected = run(*arguments)
        with jax.set_mesh(mesh):
            arguments = [
                placed(mesh, x, *["x"][: axis == 0])
                for x, axis in zip(arguments, in_axes, strict=True)
            ]
            compiled = run.lower(*arguments).compile()
            assert_trees_close(compiled(*arguments), expected, 1e-5)
        self.assertEmpty(collectives(compiled))

    def test_a_ring_holds_no_whole_table(self):
        mesh, rows = cpu_mesh((4,), EXPLICIT), 1 << 16
        table, ids = placed(mesh, np.zeros((rows, 16), "f4"), "x"), placed(mesh, np.arange(64), "x")

        def step(table, ids):
            return js.scatter_slices(table, ids, js.gather_slices(table, ids), reduction="add")

        memory = jax.jit(step, donate_argnums=0).lower(table, ids).compile().memory_analysis()
        self.assertLess(memory.temp_size_in_bytes, table.nbytes // 100)


def at_random(seed, mesh):
    """Shards arguments in any way that their shapes allow, whether it suits the call or not."""

    def place(arrays):
        random = np.random.default_rng(seed)
        for x in arrays:
            spec = [()] * x.ndim
            for name in random.permutation(mesh.axis_names).tolist():
                room = [
                    n for n in range(x.ndim) if x.size and x.shape[n] % (2 << len(spec[n])) == 0
                ]
                if room and random.random() < 0.7:
                    spec[random.choice(room)] += (name,)
            sharding = NamedSharding(mesh, P(*(names or None for names in spec)))
            explicit = mesh.explicit_axes
            yield (jax.sharding.reshard if explicit else jax.lax.with_sharding_constraint)(
                x, sharding
            )

    return place


def check_random_call(seed):
    random, mesh = np.random.default_rng(seed), cpu_mesh((2, 2), *[KINDS[seed % 3 > 0]] * 2)
    with jax.enable_x64(True), jax.set_mesh(mesh):
        if seed % 5:
            problem = Problem.draw(random, lengths=(1, 2, 2, 4, 4, 6, 8, 20, 64))
            check = problem.checker(random, [None], at_random(seed, mesh))
        else:
            check = Edges.draw(random).checker(random, ["xla", None], at_random(seed, mesh))
        for _ in range(4):
            check()


class ValuesTest(parameterized.TestCase):
    @parameterized.parameters(range(15))
    @pytest.mark.sample(4)
    def test_any_sharding(self, seed):
        check_random_call(seed)

    @parameterized.product(kind=KINDS, reduction=("min", "max"))
    def test_nan_wins_from_any_shard(self, kind, reduction):
        mesh, ids = cpu_mesh((4,), kind), np.arange(16) % 4
        x = np.where(np.arange(16) % 5, 1, np.nan).astype(np.float32)
        edges = placed(mesh, np.arange(16), "x"), placed(mesh, ids, "x")
        assert_close(js.gather_reduce(x, *edges, reduction=reduction), [np.nan] * 4)
        assert_close(
            getattr(js, f"segment_{reduction}")(placed(mesh, x, "x"), edges[1]), [np.nan] * 4
        )

    @parameterized.product(kind=KINDS)
    def test_moves_keep_every_bit(self, kind):
        mesh, order = cpu_mesh((4,), kind), np.array([3, 2, 1, 0])
        bits = np.array([0x80000000, 1, 0x7FC00123, 0xFF800000], np.uint32)
        updates, ids = placed(mesh, bits.view(np.float32), "x"), placed(mesh, order, "x")
        written = js.scatter_elements(placed(mesh, np.ones(4, np.float32)), ids, updates)
        assert_close(np.asarray(written).view(np.uint32), bits[order])
        if kind == EXPLICIT:
            assert_close(np.asarray(js.gather(updates, order)).view(np.uint32), bits[order])

    @parameterized.product(kind=KINDS)
    def test_narrow_floats_round_once(self, kind):
        mesh, x = cpu_mesh((4,), kind), np.full(4 * 257, 1, jnp.bfloat16)
        x[-257:] = -3  # no shard's sum fits
        x[0] = 2
        assert_close(
            js.segment_sum(placed(mesh, x, "x"), placed(mesh, np.zeros(len(x), int), "x"), 9)[0], 1
        )

    @parameterized.parameters(8, 4000)
    def test_conflicting_shardings_keep_the_table(self, length):
        mesh, random = cpu_mesh((2, 2), AUTO, AUTO), np.random.default_rng(0)
        data, ids, updates = (random.integers(1, 8, (n, 4, 4), np.int32) for n in (length, 8, 8))
        sharded = (
            placed(mesh, data, None, "x", "y"),
            *(placed(mesh, x, "y", "x") for x in (ids, updates)),
        )
        expected = reference.scatter("elements", data, ids, updates, "add")
        assert_close(js.scatter_add(*sharded), expected)

    def test_gradient_of_sharded_overwrites_of_a_large_table(self):
        mesh = cpu_mesh((2,), EXPLICIT)
        gradient = jax.grad(lambda u, i: js.scatter_elements(jnp.zeros(9000), i, u).sum())
        with jax.set_mesh(mesh):
            arguments = (placed(mesh, x, "x") for x in (np.ones(4), np.array([5, 7, 5, 1])))
            assert_close(jax.jit(gradient)(*arguments), [0, 1, 1, 1])

    @parameterized.parameters("segment_prod", "segment_max", "segment_softmax", "segment_std")
    def test_second_derivatives(self, name):
        call, mesh = CALLS[name], cpu_mesh((2, 2), EXPLICIT, EXPLICIT)

        @jax.jit
        def curvature(x, ids):
            slope = jax.grad(lambda x: jnp.sin(call.function(x, ids).clip(-9, 9)).sum())
            return jax.grad(lambda x: (slope(x) ** 2).sum())(x)

        x, ids = call.arguments(e=8)
        expected = curvature(x, ids)
        with jax.set_mesh(mesh):
            actual = curvature(placed(mesh, x, "y", "x"), placed(mesh, ids, "x"))
        assert_close(actual, expected, 1e-4)

    @parameterized.parameters(*MAIN)
    def test_only_the_indices_are_on_the_mesh(self, name):
        call, mesh = CALLS[name], cpu_mesh((4,), EXPLICIT)
        pairs = zip(call.arguments(), call.axes, strict=True)
        arguments = [
            x if x.dtype == np.float32 else placed(mesh, x, *map({"e": "x"}.get, axes))
            for x, axes in pairs
        ]
        with jax.set_mesh(mesh):
            results = jax.eval_shape(call.with_gradients, *arguments)
        self.assertEqual(
            *(
                [x.shape for x in jax.tree.leaves(y)]
                for y in (results, jax.eval_shape(call.with_gradients, *call.arguments()))
            )
        )

    @parameterized.parameters("min", "max", "argmax")
    def test_an_export_keeps_nan_on_sharded_arguments(self, name):
        mesh, ids = cpu_mesh((4,), AUTO), np.arange(16, dtype=np.int32) % 4
        x = np.where(np.arange(16) % 5, 1, np.nan).astype(np.float32)
        function = jax.jit(partial(getattr(js, f"segment_{name}"), num_segments=4))
        call = jax.jit(jax.export.export(function, platforms=["cpu"])(x, ids).call)
        assert_close(
            call(placed(mesh, x, "x"), placed(mesh, ids, "x")), reference.segments(name, x, ids, 4)
        )

    def test_segments_on_a_mesh(self):
        mesh, (x, ids) = cpu_mesh((4,), EXPLICIT), CALLS["segment_sum"].arguments(padded=True)
        expected = reference.segments("sum", x[0], ids, SIZES["n"])
        with jax.set_mesh(mesh):
            segments = js.Segments.from_ids(placed(mesh, ids, "x"), SIZES["n"], mode="drop")
            run = jax.jit(js.gather_reduce).lower(x[0], np.arange(len(ids)), segments).compile()
            assert_close(run(x[0], np.arange(len(ids)), segments), expected)
        self.assertEqual(collectives(run), SUMS)


class OutShardingTest(parameterized.TestCase):
    @parameterized.parameters(
        "gather_slices", "scatter_slices max", "segment_mean", "gather_reduce add"
    )
    def test_result_is_placed(self, name):
        spec = P("y", None, "x")
        compiled = run_sharded(name, [EXPLICIT] * 2, {"e": "x"}, out_sharding=spec)
        self.assertEqual(compiled.output_shardings[0].spec, spec)

    def test_settles_a_conflict_without_moving_the_table(self):
        mesh = cpu_mesh((4,), EXPLICIT)
        table, ids = (
            placed(mesh, np.ones((50, 8), "f4"), None, "x"),
            placed(mesh, np.arange(12), "x"),
        )
        self.assertEqual(jax.typeof(js.gather_slices(table, ids)).sharding.spec, P("x", None))
        read = jax.jit(partial(js.gather_slices, out_sharding=NamedSharding(mesh, P(None, "x"))))
        self.assertNotRegex(read.lower(table, ids).compile().as_text(), r"f32\S* all-")

    def test_a_scatter_keeps_the_sharding_of_data(self):
        mesh = cpu_mesh((4,), EXPLICIT)
        result = js.scatter_slices(np.zeros((3, 4)), [1], placed(mesh, np.ones((1, 4)), None, "x"))
        self.assertEqual(jax.typeof(result).sharding.spec, P(None, None))

    def test_reduced_table_has_an_unreduced_gradient(self):
        mesh = cpu_mesh((4,), EXPLICIT)
        with jax.set_mesh(mesh):
            table = jax.device_put(np.ones(3, "f4"), P(reduced={"x"}))
            ids = placed(mesh, np.array([0, 2, 2, 2]), "x")
            gradient = jax.jit(jax.grad(lambda x: js.gather(x, ids).sum()))(table)
            self.assertEqual(jax.typeof(gradient).sharding.spec.unreduced, {"x"})
            assert_close(jax.sharding.reshard(gradient, P()), [1, 0, 3])

    def test_unreduced_sum(self):
        mesh = cpu_mesh((4,), EXPLICIT)
        with jax.set_mesh(mesh):
            ids = placed(mesh, np.array([0, 2, 2, 2]), "x")
            total = js.segment_sum(ids.astype("f4") + 1, ids, 3, out_sharding=P(unreduced={"x"}))
            assert_close(jax.sharding.reshard(total, P()), [1, 0, 9])

    def test_must_be_a_sharding(self):
        with self.assertRaisesRegex(TypeError, "gather_elements: out_sharding must be"):
            js.gather([1.0], [0], out_sharding="x")


class ShardMapTest(parameterized.TestCase):
    @on_both(name=("gather", "sum", "max", "prod", "logsumexp", "var"))
    def test_only_the_indices_vary(self, implementation, name):
        x, ids = jnp.arange(1.0, 5), jnp.array([0, 1, 1, 0, 1, 1, 0, 1])
        function = (
            js.gather
            if name == "gather"
            else partial(getattr(js, f"segment_{name}"), num_segments=2)
        )

        def local(x, ids):
            return jnp.sin(function(x, ids, implementation=implementation))

        mapped = jax.shard_map(
            local, mesh=cpu_mesh((2,), AUTO), in_specs=(P(), P("x")), out_specs=P("x")
        )
        actual = jax.jit(jax.grad(lambda x: mapped(x, ids).sum()))(x)
        expected = jax.jit(jax.grad(lambda x: (local(x, ids[:4]) + local(x, ids[4:])).sum()))(x)
        assert_close(actual, expected)

    @parameterized.parameters("scatter_slices update", "segment_softmax", "segment_prod")
    def test_manual_beside_explicit_axes(self, name):
        call, mesh = CALLS[name], cpu_mesh((2, 2), EXPLICIT, EXPLICIT)
        along = {"b": "x", "e": "y"}
        pairs = zip(call.arguments(padded=True), call.axes, strict=True)
        function = jax.shard_map(
            partial(call.function, implementation="native"), out_specs=P("x"), axis_names={"x"}
        )
        with jax.set_mesh(mesh):
            arguments = [placed(mesh, x, *map(along.get, axes)) for x, axes in pairs]
            actual = jax.jit(partial(call.with_gradients, function=function))(*arguments)
        assert_trees_close(actual, on_one_device(name), 1e-5)


def test_conflicting_shardings_on_three_automatic_axes():
    program = """if True:
        import jax, numpy as np, jaxscatter as js
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        jax.config.update("jax_num_cpu_devices", 8)
        mesh = jax.make_mesh((2, 2, 2), ("x", "y", "z"), (AxisType.Auto,) * 3)
        random = np.random.default_rng(0)

        @jax.jit
        @jax.grad
        def gradient(floats, sources, ids):
            x, w = floats
            return js.gather_reduce(x, sources, ids, 8, weights=w, reduction="max").clip(0).sum()

        for weights, specs in (
            ((16,), (P("x", "y"), P("y"), P("y"), P(("x", "z")))),
            ((16, 8), (P(None, "y"), P(("y", "z"), "x"), P(("x", "z")), P("z"))),
        ):
            whole = [random.random(shape, "f4") for shape in ((8, 8), weights)]
            whole += list(random.integers(0, 9, (2, 16)))
            parts = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(whole, specs)]
            actual, expected = (gradient(xs[:2], *xs[2:]) for xs in (parts, whole))
            print(all(map(np.allclose, actual, expected)))
    """
    assert output_of(start_python("-c", program, JAX_PLATFORMS="cpu")).split() == ["True"] * 2


@pytest.mark.exhaustive
def test_two_processes_match_one():
    environment = {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    output = output_of(start_python("examples/distributed.py", "--steps=40", **environment))
    (devices, two), (_, one) = re.findall(r"on (\d) .*loss ([\d.]+)", output)
    assert devices == "2" and abs(float(one) - float(two)) < 1e-5 and float(two) < 2
    assert "all-reduce" in output and "all-gather" not in output
