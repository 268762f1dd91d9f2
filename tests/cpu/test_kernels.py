"""The CPU kernels: memory safety, threads, in-place updates and XLA's interface."""

import concurrent.futures
import ctypes
import math
import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jaxscatter as js
from jaxscatter._cpu import abi, nests, schedule
from jaxscatter._lowering.backends import native
from tests import fuzz
from tests.support import (
    assert_close,
    fake_xla,
    lowered_text,
    output_of,
    reference,
    start_python,
    uses_kernel,
)

pytestmark = [pytest.mark.cpu, pytest.mark.sample(2)]

add_rows = partial(js.scatter_slices, reduction="add")


def rows_problem(count, length, *row):
    random = np.random.default_rng(0)
    data, updates = (random.standard_normal((n, *row), np.float32) for n in (length, count))
    return data, random.integers(0, length, count, np.int32), updates


def added(data, indices, updates):
    total = data.astype(float)
    np.add.at(total, indices, updates)
    return total


def _work(plan):
    """Ranks a call's main plan first, and of two such the one that runs on ascending ids."""
    indexed = [nest for nest in plan.nests if nest.addressing.indices]
    values = max((math.prod(axis.size for axis in nest.axes) for nest in indexed), default=0)
    return values, any(nest.loop == "bounds" for nest in plan.nests)


class MemorySafetyTest(parameterized.TestCase):
    def test_a_few_fuzzed_calls(self):
        self.assertContainsSubset(["one task", "many tasks"], fuzz.run(range(175, 185), inputs=6))

    @pytest.mark.exhaustive
    @pytest.mark.unoptimised
    def test_fuzzed_calls_reach_every_schedule(self):
        reached = fuzz.run(range(70), inputs=6)
        kinds = ["copies", "owners", "tiles", "rows", "ranges", "held rows", "prefetching"]
        self.assertContainsSubset([*kinds, "past the cache", "one task"], reached)

    @parameterized.parameters("prod", "std", "argmax", "softmax")
    @pytest.mark.sample(1)
    def test_fused_kernels(self, name):
        for seed, shape in enumerate([(90,), (40, 19), (2, 60, 3), (70, 80)]):
            random, axis = np.random.default_rng(seed), len(shape) // 3
            data, ids = random.uniform(0.5, 1.5, shape), random.integers(-1, 6, shape[axis])
            function = partial(getattr(js, f"segment_{name}"), num_segments=5, axis=axis)
            with fake_xla.small_machine(random), fake_xla.Runtime(3, at_end=seed % 2).installed():
                actual = jax.jit(partial(function, implementation="native"))(data, ids)
            assert_close(actual, reference.segments(name, data, ids, 5, axis), 1e-5)

    def test_the_guards_catch_an_overrun(self):
        program = """if True:
            import numpy as np, jaxscatter as js
            from jaxscatter._cpu import nests
            from tests.support import fake_xla
            step = nests.Buffer.step
            nests.Buffer.step = lambda self, axis: 2 * step(self, axis)
            with fake_xla.Runtime().installed():
                print(js.gather(np.ones(4), np.arange(4), implementation="native"))
        """
        process = start_python("-c", program)
        process.communicate(timeout=300)
        self.assertIn(process.returncode, (-11, -10))

    def test_a_failed_allocation_is_an_error(self):
        with mock.patch.object(nests, "_align", lambda _: 1 << 58):
            run = jax.jit(partial(js.gather, implementation="native"))
            with self.assertRaisesRegex(jax.errors.JaxRuntimeError, "out of memory"):
                run(jnp.ones(4), jnp.arange(4)).block_until_ready()


class ScheduleTest(parameterized.TestCase):
    @parameterized.parameters(
        (9000, 5000, 16),
        (90_000, 5000, 3),
        (70_000, 9),
        (200_000, 140_000),
        (40, 7, 5000),
        (32_767, 100),
        (32_768, 100),
    )
    def test_same_bits_for_any_threads(self, *sizes):
        arguments = rows_problem(*sizes)
        expected = np.asarray(jax.jit(partial(add_rows, implementation="native"))(*arguments))
        assert_close(expected, added(*arguments), 1e-4)
        assert_close(add_rows(*arguments), expected, 1e-4)
        runtimes = [
            (1, fake_xla.Runtime(0)),
            (5, fake_xla.Runtime(1)),
            (3, fake_xla.Runtime(7, late=True)),
            (64, fake_xla.Runtime(9)),
            (2, fake_xla.Runtime(4, refuses=["schedule"])),
        ]
        for cores, runtime in runtimes:
            with (
                mock.patch.object(schedule, "thread_count", return_value=cores),
                runtime.installed(),
            ):
                actual = jax.jit(partial(add_rows, implementation="native"))(*arguments)
            self.assertEqual(np.asarray(actual).tobytes(), expected.tobytes())
            self.assertNotEmpty(runtime.plans)

    @parameterized.product(shape=((700, 333), (2, 130, 1100), (2100, 70), (300, 9)), axis=(-2, -1))
    def test_large_elements(self, shape, axis):
        random = np.random.default_rng(0)
        data, updates = random.integers(0, 9, (2, *shape)).astype(np.float32)
        indices = random.integers(-shape[axis], shape[axis], shape)
        grid = list(np.indices(shape, sparse=True))
        grid[axis] = indices
        read, total = data[tuple(grid)], added(data, tuple(grid), updates)
        total[tuple(0 if a == axis % len(shape) else -1 for a in range(len(shape)))] = np.nan
        lost = (-1,) * len(shape)
        grid = [np.broadcast_to(g, shape)[lost] for g in grid]
        total[tuple(grid)] -= updates[lost]
        read[lost], indices[lost] = np.nan, shape[axis]

        options = {"axis": axis, "implementation": "native", "mode": "checkify"}
        assert_close(jax.jit(partial(js.gather, **options))(data, indices), read)
        for donated in ((), 0):
            scatter = jax.jit(partial(js.scatter_add, **options), donate_argnums=donated)
            assert_close(scatter(jnp.array(data), indices, updates), total)

    @parameterized.parameters(
        *(
            ("segment_sum", shape, length, ascending)
            for shape, length in [
                ((10**6, 64), 10**5),
                ((200_000, 128), 10**4),
                ((4 * 10**6,), 10**7),
            ]
            for ascending in (False, True)
        ),
        ("segment_sum", (4 * 10**6,), 256, False),
        ("segment_sum", (40_960, 128), 399, False),
        ("segment_argmax", (10**6, 64), 10**5, False),
        ("scatter_add", (2048, 2048), 0, False),
        ("scatter_add", (2048, 2048), 1, False),
        ("gather", (64, 128, 512), 1, False),
    )
    @pytest.mark.sample(None)
    def test_work_and_scratch_on_64_cores(self, name, shape, length_or_axis, ascending):
        data, function = jax.ShapeDtypeStruct(shape, np.float32), getattr(js, name)
        indices = jax.ShapeDtypeStruct(shape[:1] if "segment" in name else shape, np.int32)
        arguments = (data, indices, data)[: 2 + (name == "scatter_add")]
        with (
            mock.patch.object(schedule, "thread_count", return_value=64),
            mock.patch.object(native, "launch", wraps=native.launch) as launch,
        ):
            if ascending:
                arguments = data, js.Segments(indices, length_or_axis, None, None)
            jax.jit(lambda *xs: function(*xs, length_or_axis)).lower(*arguments)
        plans = [call.args[0] for call in launch.call_args_list]
        plan, size = max(plans, key=_work), 4 * math.prod(shape)
        self.assertBetween(plan.tasks // plan.grain, 16, size >> 14)
        self.assertLessEqual(plan.tile_bytes, 2 << 20)
        # Owners each read all the indices, and each copy of the table is cleared and merged.
        self.assertLessEqual(plan.nests[0].owners * indices.size * 4, 16 * size)
        if len(plan.results[0].shape) > len(shape):
            self.assertLess(plan.results[0].nbytes, size // 4)

    def test_every_thread_treats_subnormals_alike(self):
        tiny, indices = np.full((64, 16384), 1e-40, np.float32), np.zeros((64, 16384), np.int32)
        results = [np.asarray(js.scatter_add(0 * tiny, indices, tiny, axis=1)) for _ in range(20)]
        self.assertLen(np.unique([result[:, 0].view(np.uint32) for result in results]), 1)


class ConcurrencyTest(parameterized.TestCase):
    def test_many_python_threads(self):
        def work(number):
            arguments = rows_problem(9000, 3000, 21 + number % 4)  # they race to compile, too
            results = [np.asarray(add_rows(*arguments)) for _ in range(15)]
            assert_close(results[0], added(*arguments), 1e-4)
            return len({result.tobytes() for result in results})

        with concurrent.futures.ThreadPoolExecutor(12) as pool:
            self.assertEqual(set(pool.map(work, range(24), timeout=300)), {1})

    def test_many_independent_scatters_in_one_program(self):
        data, indices, updates = rows_problem(20_000, 6000, 16)
        program = jax.jit(lambda d, i, u: [add_rows(d, (i + k) % 6000, u) for k in range(32)])
        expected = [added(data, (indices + k) % 6000, updates) for k in range(32)]
        for _ in range(5):
            assert_close(np.stack(program(data, indices, updates)), expected, 1e-4)

    @pytest.mark.skipif("sys.platform != 'linux'")
    def test_one_core_and_flat_memory(self):
        program = """if True:
            import os, resource
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            import jax, jax.numpy as jnp, jaxscatter as js
            ids = jnp.arange(200_000) % 1000
            assert (js.segment_sum(jnp.ones((200_000, 16)), ids) == 200).all()
            step = jax.jit(lambda x, i: js.scatter_add(x, i, 1, implementation="native"))
            x, i = jnp.zeros(8), jnp.arange(8)
            for calls in (10_000, 100_000):
                for _ in range(calls):
                    x = step(x, i).block_until_ready()
                print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
            assert (x == 110_000).all()
        """
        before, after = map(int, output_of(start_python("-c", program)).split())
        self.assertLess(after - before, 2048)  # KiB


class InPlaceTest(parameterized.TestCase):
    @parameterized.product(
        dtype=(np.float32, jnp.bfloat16, np.float16, np.int8, jnp.float8_e4m3fn),
        reduction=("update", "add", "mean", "max"),
    )
    def test_carried_data_is_never_copied(self, dtype, reduction):
        def write_all(cache, ids, rows):
            def write(cache, step):
                return js.scatter_slices(cache, *step, reduction=reduction), None

            return jax.lax.scan(write, cache, (ids, rows))[0]

        cache, ids = jnp.zeros((8192, 64), dtype), jnp.arange(12).reshape(4, 3)
        rows = jnp.full((4, 3, 64), 2, dtype)
        compiled = jax.jit(write_all, donate_argnums=0).lower(cache, ids, rows).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, cache.nbytes // 4)
        address = cache.unsafe_buffer_pointer()
        result = compiled(cache, ids, rows)
        self.assertEqual(result.unsafe_buffer_pointer(), address)
        assert_close(result[11:13, 0], [1 if reduction == "mean" else 2, 0])

    @parameterized.parameters("sum", "max", "mean", "std", "argmax", "logsumexp")
    def test_no_temporary_of_the_updates_size(self, name):
        data, ids = jnp.ones((200_000, 32), jnp.bfloat16), jnp.zeros(200_000, int)
        function = jax.jit(partial(getattr(js, f"segment_{name}"), num_segments=500))
        analysis = function.lower(data, ids).compile().memory_analysis()
        self.assertLess(analysis.temp_size_in_bytes, data.nbytes // 2)


class OriginTest(parameterized.TestCase):
    @parameterized.product(
        reduction=("add", "max", "update"),
        weights_shape=((9000, 1, 1), ()),
    )
    def test_weighted_updates_are_not_materialised(self, reduction, weights_shape):
        data, indices, updates = rows_problem(9000, 4000, 4, 5)
        weights = np.random.default_rng(1).standard_normal(weights_shape, np.float32)
        scatter = partial(js.scatter_slices, data, indices, reduction=reduction)
        fused = jax.jit(lambda w, u: scatter(w * u)).lower(weights, updates).compile()
        self.assertNotRegex(fused.as_text(), r"f32\S* multiply\(")
        assert_close(fused(weights, updates), scatter(weights * updates), 0)

    @parameterized.parameters(
        (np.int8, np.uint32),
        (np.uint8, np.int32),
        (np.int16, np.float32),
        (np.float32, jnp.bfloat16),
        (jnp.bfloat16, np.float16),
        (np.float16, np.float32),
        (np.float32, np.complex64),
    )
    @pytest.mark.sample(None)
    def test_casts_inside_the_program(self, source, target):
        data, updates = (np.array([-3, 100, 7]) + 0.3).astype(np.float32), np.array([5, 0.7, -9])
        data, updates = (
            abs(x).astype(source) if source == np.uint8 else x.astype(source)
            for x in (data, updates)
        )
        indices = np.array([2, -1, 0], np.int8)

        def cast_and_add(data, indices, updates):
            arguments = data.astype(target), indices.astype(int), updates.astype(target)
            return js.scatter_add(*arguments, implementation="native")

        wanted = data.astype(target), indices, updates.astype(target)
        assert_close(
            jax.jit(cast_and_add)(data, indices, updates),
            reference.scatter("elements", *wanted, "add"),
        )


def header_offsets(struct):
    """The byte offset of each field of a struct in XLA's header, and the struct's ctypes twin."""
    header = re.sub(r"//.*", "", abi.header())
    body = re.search(rf"struct {struct} {{(.*?)}}", header, re.DOTALL)[1]
    body = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\)", r"void* \1", body)
    fields, nested = [], {}
    for kind, name in re.findall(r"([\w *]+?) ?(\w+);", body):
        kind, c_type = kind.strip(), ctypes.c_int32  # also for enums
        if "*" in kind or kind in ("size_t", "int64_t"):
            c_type = ctypes.c_int64
        elif f"struct {kind} {{" in header:
            nested[name], c_type = header_offsets(kind)
        fields.append((name, c_type))
    twin = type(struct, (ctypes.Structure,), {"_fields_": fields})
    offsets = {name: getattr(twin, name).offset for name, _ in fields}
    for outer, inner in nested.items():
        offsets |= {f"{outer}_{name}": offsets[outer] + offset for name, offset in inner.items()}
    return offsets, twin


class InterfaceTest(parameterized.TestCase):
    @parameterized.parameters([[x] for x in vars(abi).values() if hasattr(x, "_fields")])
    @pytest.mark.sample(None)
    def test_structs_match_the_header(self, struct):
        offsets, _ = header_offsets(f"XLA_FFI_{type(struct).__name__}")
        renamed = {
            "Error_GetMessage": "Error_GetDetails",
            "ExecutionContext_Get": "InvokeContext_Get",
        }
        for name, word in struct._asdict().items():
            self.assertEqual(offsets[name if name in offsets else renamed[name]], 8 * word, name)

    def test_constants_match_the_header(self):
        self.assertIn(f"Extension_Metadata = {abi.METADATA_EXTENSION},", abi.header())
        self.assertIn(f"OUT_OF_RANGE = {abi.OUT_OF_RANGE},", abi.header())
        self.assertIn(f"RESOURCE_EXHAUSTED = {abi.RESOURCE_EXHAUSTED},", abi.header())

    def test_an_unknown_major_version_gets_xla(self):
        self.addCleanup(abi.is_compatible.cache_clear)
        abi.is_compatible.cache_clear()
        with mock.patch.object(abi, "MAJOR", abi.MAJOR + 1):
            self.assertFalse(uses_kernel(lowered_text(add_rows, *rows_problem(50_001, 9))))
