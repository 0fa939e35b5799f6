"""A lock on a card's memory, which the workers of a check share."""

import contextlib
import threading
from collections.abc import Iterator


class MemoryLock:
    def __init__(self) -> None:
        self._huge = threading.Lock()
        self._entry = threading.Lock()
        self._emptied = threading.Condition()
        self._inside = 0

    @contextlib.contextmanager
    def shared(self, huge: bool) -> Iterator[None]:
        """Beside any number of cases, of which at most one is huge."""
        with self._huge if huge else contextlib.nullcontext():
            with self._entry, self._emptied:
                self._inside += 1
            try:
                yield
            finally:
                with self._emptied:
                    self._inside -= 1
                    self._emptied.notify_all()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with self._entry:
            with self._emptied:
                self._emptied.wait_for(lambda: not self._inside)
            yield
