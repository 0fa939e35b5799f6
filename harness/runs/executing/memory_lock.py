"""A lock on a GPU's memory, which the workers of a check share.

A case that ran out of memory beside other cases is tried again alone, before it is called a fault.
"""

import contextlib
import threading
from collections.abc import Iterator


class MemoryLock:
    """A readers-writer lock: cases normally share the GPU, but one may ask to run alone."""

    def __init__(self) -> None:
        self._huge = threading.Lock()  # held by the one huge case that is running
        self._entry = threading.Lock()  # held to start a case, and throughout `exclusive`
        self._emptied = threading.Condition()  # notified whenever a case ends
        self._running = 0

    @contextlib.contextmanager
    def shared(self, huge: bool) -> Iterator[None]:
        """Run beside any number of other cases, of which at most one is huge."""
        with self._huge if huge else contextlib.nullcontext():
            with self._entry, self._emptied:
                self._running += 1
            try:
                yield
            finally:
                with self._emptied:
                    self._running -= 1
                    self._emptied.notify_all()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Wait until the running cases end, and let no other begin."""
        with self._entry:
            with self._emptied:
                self._emptied.wait_for(lambda: not self._running)
            yield
