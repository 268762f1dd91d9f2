"""What lowering decides, for `explain` to read."""

import contextlib
import contextvars
from collections.abc import Iterator


class Log[Entry]:
    """Keeps entries only inside `recorded`, and only for that thread."""

    def __init__(self) -> None:
        self._entries = contextvars.ContextVar[list[Entry] | None]("entries", default=None)

    @contextlib.contextmanager
    def recorded(self) -> Iterator[list[Entry]]:
        entries: list[Entry] = []
        token = self._entries.set(entries)
        try:
            yield entries
        finally:
            self._entries.reset(token)

    def add(self, entry: Entry) -> None:
        if (entries := self._entries.get()) is not None:
            entries.append(entry)
