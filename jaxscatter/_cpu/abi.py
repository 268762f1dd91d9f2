"""The parts of XLA's `xla/ffi/api/c_api.h` that the driver uses.

Each struct maps its field names to their offsets in 8-byte words. Nested structs are flattened, and
fields after the last one in use are left out. A test compares these with the installed header.
"""

import collections
import ctypes
import functools
import pathlib
from typing import Any

import jax

from jaxscatter._cpu import interrupts

MAJOR, MINOR = 0, 3  # every supported jaxlib accepts this version, and none accepts a newer one
METADATA_EXTENSION = 1
RESOURCE_EXHAUSTED, OUT_OF_RANGE = 8, 11


def words(name: str, fields: str) -> Any:
    """A named tuple of consecutive offsets, which Numba treats as constants."""
    names = fields.split()
    return collections.namedtuple(name, names)(*range(len(names)))  # type: ignore[call-arg]


def _struct(name: str, fields: str) -> Any:
    return words(name, f"struct_size extension_start {fields}")


def _nested(name: str, fields: str) -> str:
    return " ".join(f"{name}_{field}" for field in f"struct_size extension_start {fields}".split())


# The two 32-bit halves of the version share a word.
_VERSION = _nested("api_version", "major_version")

FRAME = _struct(
    "CallFrame",
    f"api ctx stage {_nested('args', 'size types args')} {_nested('rets', 'size types rets')} "
    f"{_nested('attrs', 'size types names attrs')} future",
)
API = _struct(
    "Api",
    f"{_VERSION} internal_api Error_Create Error_GetMessage Error_Destroy Handler_Register "
    "Stream_Get Type_Register ExecutionContext_Get State_Set State_Get DeviceMemory_Allocate "
    "DeviceMemory_Free ThreadPool_Schedule ThreadPool_NumThreads Future_Create Future_SetAvailable",
)
BUFFER = _struct("Buffer", "dtype data")
EXTENSION = words(
    "Metadata_Extension",
    "extension_base_struct_size extension_base_type extension_base_next metadata",
)
METADATA = words("Metadata", f"struct_size {_VERSION} traits state_type_id_type_id")
# What each of our handlers answers when XLA asks for its metadata, as offsets and values.
HANDLER_METADATA = (
    (METADATA.api_version_struct_size, 24),
    (METADATA.api_version_extension_start, 0),
    (METADATA.api_version_major_version, MAJOR | MINOR << 32),
    (METADATA.traits, 0),
    (METADATA.state_type_id_type_id, 0),
)

# The argument structs of the API's functions. `intrinsics.call_api` fills them in this order.
ERROR_CREATE = _struct("Error_Create_Args", "message errc")
ERROR_DESTROY = _struct("Error_Destroy_Args", "error")
NUM_THREADS = _struct("ThreadPool_NumThreads_Args", "ctx num_threads")
SCHEDULE = _struct("ThreadPool_Schedule_Args", "ctx task data")
FUTURE_CREATE = _struct("Future_Create_Args", "future")
SET_AVAILABLE = _struct("Future_SetAvailable_Args", "future")


def header() -> str:
    return pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")


def _word(address: int, offset: int) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(address + 8 * offset)


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
def _state_version(frame: int) -> int:
    """A handler that only answers the question that XLA asks on registering it."""
    metadata = _word(_word(frame, FRAME.extension_start).value, EXTENSION.metadata).value
    _word(metadata, METADATA.api_version_major_version).value = MAJOR | MINOR << 32
    return 0


@functools.cache
def is_compatible() -> bool:
    """Whether XLA accepts our version. No header gives the oldest minor, so XLA is asked."""
    if f"#define XLA_FFI_API_MAJOR {MAJOR}" not in header().splitlines():
        return False  # the structs may differ, so even asking is unsafe
    name, handler = f"jaxscatter_version_{MAJOR}_{MINOR}", jax.ffi.pycapsule(_state_version)
    try:
        jax.devices("cpu")  # until the backend starts, JAX only queues a registration
        with interrupts.deferred():  # ctypes would swallow it, and return garbage
            jax.ffi.register_ffi_target(name, handler, platform="cpu")
    except RuntimeError:
        return False
    return True
