"""The parts of XLA's `xla/ffi/api/c_api.h` that the driver uses.

Each struct maps its field names to their offsets in 8-byte words. Nested structs are flattened, and
fields after the last one in use are left out. A test compares these with the installed header.
"""

import collections
import functools
import pathlib
import re
from typing import Any

import jax

MAJOR, MINOR = 0, 3  # every supported jaxlib accepts this version, and none accepts a newer one
METADATA_EXTENSION = 1
RESOURCE_EXHAUSTED = 8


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

# The argument structs of the API's functions. `intrinsics.call_api` fills them in this order.
ERROR_CREATE = _struct("Error_Create_Args", "message errc")
ERROR_DESTROY = _struct("Error_Destroy_Args", "error")
NUM_THREADS = _struct("ThreadPool_NumThreads_Args", "ctx num_threads")
SCHEDULE = _struct("ThreadPool_Schedule_Args", "ctx task data")
FUTURE_CREATE = _struct("Future_Create_Args", "future")
SET_AVAILABLE = _struct("Future_SetAvailable_Args", "future")


def header() -> str:
    return pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")


@functools.cache
def is_compatible() -> bool:
    return re.search(rf"#define XLA_FFI_API_MAJOR {MAJOR}\s", header()) is not None
