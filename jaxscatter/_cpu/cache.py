"""The disk cache of compiled code.

Numba's own cache does not serve here: it needs Numba imported to be read, notices changes in one
file only, and trusts what it reads. An entry here is named by a hash of all that it was built from,
carries a checksum, and appears by an atomic rename.
"""

import contextlib
import hashlib
import os
import pathlib
import tempfile
from collections.abc import Callable

_CHECKSUM_BYTES = 32


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def directory() -> pathlib.Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return pathlib.Path(os.environ.get("JAXSCATTER_CACHE_DIR") or pathlib.Path(home, "jaxscatter"))


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """The entry for `key`, built and stored if it is missing or damaged."""
    path = directory() / key
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == _checksum(key, content):
            return content

    content = build()
    with contextlib.suppress(OSError):  # a read-only or full disk only costs a compilation
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            draft = pathlib.Path(staging, key)
            draft.write_bytes(_checksum(key, content) + content)
            draft.replace(path)
    return content
