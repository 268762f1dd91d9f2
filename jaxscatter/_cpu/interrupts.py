"""Holds Ctrl-C back from code that would be left broken by it."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """A Ctrl-C that arrives meanwhile takes effect at the end."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield  # Python runs no handler here
        return
    arrivals: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: arrivals.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrivals:
            handler(signal.SIGINT, arrivals[0])
