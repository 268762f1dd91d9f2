"""Optional dependencies."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs(extra: str, name: str) -> Iterator[None]:
    """Makes an import that fails meanwhile say which extra the function `name` needs."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"{name} needs jaxscatter's '{extra}' extra ({error}). In a clone of jaxscatter, run: "
            f'pip install ".[{extra}]"'
        ) from error
