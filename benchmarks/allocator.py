"""The flag that chooses how `malloc` behaves, for all the contestants alike."""

import os
import platform
import sys

from absl import app, flags

# Large blocks come from one heap that never shrinks, so a freed buffer's pages are used again.
_REUSED = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.arena_max=1"

_ALLOCATOR = flags.DEFINE_enum(
    "allocator", "default", ["default", "reused"], "Whether glibc's malloc keeps freed pages."
)


def select() -> None:
    """Starts the process again if it must, since glibc reads its tunables only at the start."""
    tunables = [x for x in os.environ.get("GLIBC_TUNABLES", "").split(":") if x]
    given = ":".join(x for x in tunables if x.startswith("glibc.malloc."))
    if given == (_REUSED if _ALLOCATOR.value == "reused" else ""):
        return
    if given:
        raise app.UsageError(
            f"GLIBC_TUNABLES sets {given}, which is not the {name()}. "
            "Unset it, and choose with --allocator."
        )
    if platform.libc_ver()[0] != "glibc":
        raise app.UsageError("--allocator reused needs glibc.")
    environment = os.environ | {"GLIBC_TUNABLES": ":".join([*tunables, _REUSED])}
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def name() -> str:
    return f"{_ALLOCATOR.value} allocator"


def file_name(stem: str, extension: str) -> str:
    """Differs between the allocators, so that one run does not overwrite the other's report."""
    suffix = "" if _ALLOCATOR.value == "default" else f"-{_ALLOCATOR.value}"
    return f"{stem}{suffix}.{extension}"
