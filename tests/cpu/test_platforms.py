"""Processors, processes and jaxlibs that are not like the one that the tests run on."""

import ctypes
import functools
import platform
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxscatter as js
from jaxscatter._cpu import halves, linker
from tests.support import ROOT, output_of, start_python

pytestmark = pytest.mark.cpu
on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs x86-64")

HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
CONVERSION = """
define void @convert(ptr %from, ptr %to, i64 %count) {{
start:
  br label %next
next:
  %i = phi i64 [0, %start], [%j, %next]
  %source = getelementptr {source}, ptr %from, i64 %i
  %target = getelementptr {target}, ptr %to, i64 %i
  %x = load {source}, ptr %source
  %y = {operation}
  store {target} %y, ptr %target
  %j = add i64 %i, 1
  %more = icmp ult i64 %j, %count
  br i1 %more, label %next, label %done
done:
  ret void
}}
"""


@pytest.fixture
def without_f16c(monkeypatch):
    """Compiles for the first x86-64 processors, whose code runs on all the later ones."""
    monkeypatch.setattr(linker, "_processor", lambda: ("x86-64", ""))
    for name in "_machine", "build_key":
        monkeypatch.setattr(linker, name, functools.cache(getattr(linker, name).__wrapped__))


def converted(x, dtype):
    names = {2: "half", 4: "float", 8: "double"}
    result = np.empty(x.shape, dtype)
    source, target = names[x.itemsize], names[result.itemsize]
    operation = f"{'fpext' if source == 'half' else 'fptrunc'} {source} %x to {target}"
    text = CONVERSION.format(source=source, target=target, operation=operation)
    address = linker._load(linker._compile([text], "convert"), "convert")
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(address)
    function(x.ctypes.data, result.ctypes.data, x.size)
    return result


def assert_converts_as_numpy(x, dtype):
    """To the bit, except that a NaN always comes out quiet."""
    unsigned = f"u{np.dtype(dtype).itemsize}"
    with np.errstate(all="ignore"):
        expected = x.astype(dtype)
    actual, nan = converted(x, dtype), np.isnan(x)
    np.testing.assert_array_equal(actual[~nan].view(unsigned), expected[~nan].view(unsigned))
    quiet = np.array(np.nan, dtype).view(unsigned)
    assert (actual[nan].view(unsigned) & quiet == quiet).all()
    np.testing.assert_array_equal(np.signbit(actual), np.signbit(x))


@on_x86
@pytest.mark.parametrize("wide", [np.float32, np.float64])
def test_every_half_widens_without_f16c(without_f16c, wide):
    assert_converts_as_numpy(HALVES, wide)


@on_x86
@pytest.mark.parametrize("wide", [np.float32, np.float64])
def test_both_sides_of_every_tie_round_without_f16c(without_f16c, wide):
    steps = np.append(HALVES[:0x7C00].astype(wide), wide(65536))
    points = np.concatenate([steps, (steps[1:] + steps[:-1]) / 2])
    near = [np.nextafter(points, wide(direction)) for direction in (0, np.inf)]
    infinity = np.array([np.inf], wide)
    least_nan = (infinity.view(f"u{infinity.itemsize}") + 1).view(wide)
    noise = np.frombuffer(np.random.default_rng(0).bytes(1 << 20), wide)
    sizes = np.concatenate([points, *near, infinity, least_nan, noise])
    assert_converts_as_numpy(np.concatenate([sizes, -sizes]), np.float16)


@on_x86
def test_kernels_on_halves_without_f16c(without_f16c, monkeypatch, tmp_path):
    monkeypatch.setenv("JAXSCATTER_CACHE_DIR", str(tmp_path))
    for name in "load_kernel", "_load_source":
        monkeypatch.setattr(linker, name, functools.cache(getattr(linker, name).__wrapped__))
    used, source = [], halves.source
    monkeypatch.setattr(halves, "source", lambda: used.append(True) or source())
    jax.clear_caches()
    data = np.stack([HALVES, np.roll(HALVES, 3)], 1).reshape(-1, 2, 8)
    ids = np.arange(len(data)).repeat(2)
    for function, reduce in (js.segment_sum, np.sum), (js.segment_max, np.max):
        with np.errstate(all="ignore"):
            expected = reduce(data.astype(np.float32), 1).astype(np.float16)
        actual = function(data.reshape(-1, 8), ids, implementation="native")
        np.testing.assert_array_equal(actual, expected)
    assert used


@on_x86
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_halves_on_an_emulated_processor_without_f16c():
    """Not a sum, which XLA would round: its own float16 arithmetic fails to link there."""
    code = """
import numpy as np, jaxscatter as js
from jaxscatter._cpu import linker
assert "-f16c" in linker._processor()[1]
print(js.segment_max(np.float16([1.5, 2, 0.25]), [1, 0, 1], implementation="native").tolist())
"""
    command = ["qemu-x86_64", "-cpu", "SandyBridge", sys.executable, "-c", code]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    if "jaxlib was built using" in process.stderr:
        pytest.skip("this jaxlib needs a newer processor")
    assert process.stdout == "[2.0, 1.5]\n", process.stderr


def test_an_unresolved_symbol_is_an_error():
    text = """
    declare i32 @{0}(ptr)
    define i32 @entry(ptr %x) {{
      %y = call i32 @{0}(ptr %x)
      ret i32 %y
    }}"""
    found, missing = (linker._compile([text.format(name)], "entry") for name in ("atoi", "absent"))
    assert ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(linker._load(found, "entry"))(b"7") == 7
    name = "absent" if platform.system() == "Linux" else "a symbol"
    with pytest.raises(RuntimeError, match=f'needs {name}, which .* implementation="xla"'):
        linker._load(missing, "entry")
    with pytest.raises(RuntimeError, match="needs other_entry"):
        linker._load(found, "other_entry")


OTHER_VERSION = """
import sys
import jax, numpy as np, jaxscatter as js
from jaxscatter._cpu import abi

abi.MINOR = int(sys.argv[1])
print(abi.is_compatible(), "numba" in sys.modules or "llvmlite" in sys.modules)
ids = np.arange(100_000) % 7
np.testing.assert_array_equal(js.segment_sum(ids, ids), np.bincount(ids, ids))
try:
    js.segment_sum(ids, ids, implementation="native")
except ValueError as error:
    print(error)
"""


@pytest.mark.parametrize("minor", [0, 999], ids=["too old", "too new"])
@pytest.mark.sample(1)
def test_a_jaxlib_that_rejects_our_minor_version_gets_xla(minor):
    answers, error = output_of(start_python("-c", OTHER_VERSION, str(minor))).splitlines()
    assert answers == "False False"
    assert "rejects the kernels' version of XLA's FFI" in error


INTERRUPTED = """
import signal, sys
import numpy as np, jaxscatter as js

class Keyboard:
    def find_spec(self, name, *_):
        if name == sys.argv[1]:
            sys.meta_path.remove(self)
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
sys.meta_path.insert(0, Keyboard())
for _ in range(2):
    try:
        print(js.segment_sum([1, 2, 4], [1, 0, 1], implementation="native"))
    except KeyboardInterrupt:
        print("interrupted")
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
"""


@pytest.mark.parametrize("module", ["llvmlite.binding.orcjit", "numba.core.decorators"])
@pytest.mark.sample(1)
def test_calls_work_after_ctrl_c_in_an_import(module, tmp_path):
    process = start_python("-c", INTERRUPTED, module, JAXSCATTER_CACHE_DIR=str(tmp_path))
    assert output_of(process).splitlines() == ["interrupted", "[2 5]"]


def test_a_kernel_compiles_off_the_main_thread(tmp_path):
    code = """
import concurrent.futures, jaxscatter as js
with concurrent.futures.ThreadPoolExecutor() as pool:
    print(pool.submit(js.segment_sum, [1, 2, 4], [1, 0, 1], implementation="native").result())
"""
    assert output_of(start_python("-c", code, JAXSCATTER_CACHE_DIR=str(tmp_path))) == "[2 5]\n"
