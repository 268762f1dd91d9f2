"""Runs the real kernels under a stand-in for XLA's runtime, which POSIX systems can guard.

Every buffer and every allocation lies flush against pages that cannot be touched, and the inputs
are read-only, so a stray access kills the process. The thread pool can have any size, or be absent.
"""

import contextlib
import ctypes
import mmap
import threading
from unittest import mock

import jax
import numpy as np

from jaxscatter._cpu import abi, linker, schedule
from jaxscatter._cpu.formats import LINKS
from jaxscatter._lowering.backends import native

_WORD = ctypes.c_int64
_FUNCTION = ctypes.CFUNCTYPE(_WORD, _WORD)
_GUARD = 1 << 24
_CANARY = 0xA5
_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def _words(address):
    return ctypes.cast(address, ctypes.POINTER(_WORD))


class Guarded:
    """`size` bytes that end at a guard or start at one. Canaries watch the rest of the page."""

    def __init__(self, size, at_end):
        self._span = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        mapping = mmap.mmap(-1, self._span + 2 * _GUARD)
        whole = np.frombuffer(mapping, np.uint8)
        self._pages = whole[_GUARD:-_GUARD]
        for guard in (whole[:_GUARD], whole[-_GUARD:]):
            assert _libc.mprotect(guard.ctypes.data, _GUARD, 0) == 0
        self._pages[:] = _CANARY
        self._start = self._span - size if at_end else 0
        self.bytes = self._pages[self._start :][:size]
        self.address = self.bytes.ctypes.data

    def freeze(self):
        assert _libc.mprotect(self._pages.ctypes.data, self._span, mmap.PROT_READ) == 0

    def is_intact(self):
        slack = np.append(self._pages[: self._start], self._pages[self._start + len(self.bytes) :])
        return bool((slack == _CANARY).all())


class Runtime:
    """Attributes:
    threads: the pool's size, or 0 for no pool.
    late: whether helpers start only after the handler has returned.
    """

    def __init__(self, threads=2, *, at_end=True, late=False, refuses=()):
        self.threads, self.at_end, self.late, self.refuses = threads, at_end, late, refuses
        self.plans = []

    def run(self, plan, arguments, aliases):
        kernels, words = plan.encode()
        self.plans.append((plan, kernels))
        arrays = [np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in (*arguments, words)]
        inputs = [Guarded(len(x), self.at_end) for x in arrays]
        results = [Guarded(result.nbytes, self.at_end) for result in plan.results]
        for argument, result in aliases.items():
            results[result] = inputs[argument]
        for buffer, array in zip(inputs, arrays, strict=True):
            buffer.bytes[:] = array
            if buffer not in results:
                buffer.freeze()
        self._execute(kernels, inputs, results)
        assert all(result.is_intact() for result in results)
        return [result.bytes.copy() for result in results]

    def _execute(self, kernels, inputs, results):
        alive, helpers, allocations, freed, errors, messages = [], [], {}, [], [], []
        available = threading.Event()

        def struct(fields, **values):
            alive.append((_WORD * len(fields))(*(values.get(name, 0) for name in fields._fields)))
            return ctypes.addressof(alive[-1])

        def array(values):
            alive.append((_WORD * len(values))(*values))
            return ctypes.addressof(alive[-1])

        def function(body):
            alive.append(_FUNCTION(lambda argument: body(argument) or 0))
            return ctypes.cast(alive[-1], ctypes.c_void_p).value

        def fail():
            errors.append(1)
            return 1

        def allocate(size):
            if "allocate" in self.refuses:
                return 0
            block = Guarded(-(-size // 8) * 8, self.at_end)
            allocations[block.address] = block
            return block.address

        def count_threads(args):
            if not self.threads:
                return fail()
            _words(_words(args)[abi.NUM_THREADS.num_threads])[0] = self.threads

        def schedule_task(args):
            if "schedule" in self.refuses:
                return fail()
            task, data = _words(args)[abi.SCHEDULE.task], _words(args)[abi.SCHEDULE.data]
            helpers.append(threading.Thread(target=_FUNCTION(task), args=(data,)))
            if not self.late:
                helpers[-1].start()

        def create_future(args):
            _words(args)[abi.FUTURE_CREATE.future] = 1

        def create_error(args):
            messages.append(ctypes.string_at(_words(args)[abi.ERROR_CREATE.message]).decode())
            return 1

        api = struct(
            abi.API,
            Error_Create=function(create_error),
            Error_Destroy=function(lambda _: errors.pop()),
            ThreadPool_NumThreads=function(count_threads),
            ThreadPool_Schedule=function(schedule_task),
            Future_Create=function(create_future),
            Future_SetAvailable=function(lambda _: available.set()),
        )
        frame = struct(
            abi.FRAME,
            api=api,
            args_size=len(inputs),
            args_args=array([struct(abi.BUFFER, data=x.address) for x in inputs]),
            rets_size=len(results),
            rets_rets=array([struct(abi.BUFFER, data=x.address) for x in results]),
        )
        links = linker.links([linker.load_kernel(kernel)[1] for kernel in kernels])
        links[LINKS.allocate] = function(allocate)
        links[LINKS.release] = function(lambda address: freed.append(allocations.pop(address)))
        alive.append(ctypes.create_string_buffer(b"out of memory"))
        links[LINKS.out_of_memory] = ctypes.addressof(alive[-1])

        execute = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD)(linker.load_driver("execute"))
        if execute(frame, array(links)):
            raise MemoryError(*messages)
        assert not _words(frame)[abi.FRAME.future] or available.wait(60)
        finished = [bytes(result.bytes) for result in results]
        for helper in helpers:
            if self.late:
                helper.start()
            helper.join()
        assert finished == [bytes(x.bytes) for x in results], "a helper wrote after the call ended"
        assert not allocations and not errors and all(block.is_intact() for block in freed)

    @contextlib.contextmanager
    def installed(self):
        """Sends the kernel calls of programs that are compiled meanwhile to this runtime."""

        def launch(plan, arguments, aliases):
            # As bytes, because a callback's arguments are narrowed on threads where x64 is off.
            def run(*arrays):
                return self.run(plan, arrays, aliases)

            raw = [jax.ShapeDtypeStruct((result.nbytes,), np.uint8) for result in plan.results]
            raw = jax.pure_callback(run, raw, *(x.reshape(-1).view(np.uint8) for x in arguments))
            return [
                x.view(y.dtype).reshape(y.shape) for x, y in zip(raw, plan.results, strict=True)
            ]

        with mock.patch.object(native, "launch", launch):
            yield self


@contextlib.contextmanager
def small_machine(random):
    """Shrinks the scheduling thresholds, so that tiny inputs fall on both sides of each."""
    choices = {
        "TASK_BYTES": (4, 64, 1024),
        "CACHED_BYTES": (0, 0, 256),
        "SHARED_CACHE_BYTES": (0, 256, 1 << 20),
        "UNCACHED_BYTES": (0, 0, 1 << 20),
        "SMALLEST_TILED_BYTES": (0, 0, 256),
        "TILE_BYTES": (64, 512),
        "LARGEST_TILE_BYTES": (256, 1 << 20, 1 << 20),
        "LARGEST_COPY_BYTES": (0, 1 << 20),
        "UPDATES_PER_COPY": (1, 2, 8),
        "FEWEST_RANGED_POSITIONS": (2, 2, 1024),
        "ROW_BLOCK_BYTES": (24, 8192),
        "OWNED_BLOCK_BYTES": (1, 16),
        "LINE": (8, 8, 64),
    }
    chosen = {name: int(random.choice(values)) for name, values in choices.items()}
    threads = int(random.choice([1, 2, 3, 8, 64]))
    with mock.patch.multiple(schedule, thread_count=lambda: threads, **chosen):
        yield
