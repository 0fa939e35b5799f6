"""Time limits on users' code that runs in the command's own process."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any


class NoProgressError(BaseException):
    """The time limit has passed. It is no `Exception`, which the user's code might swallow."""


@contextlib.contextmanager
def each_import(note: Callable[[], None]) -> Iterator[None]:
    """A large library takes long to import, but each of its modules is a sign of progress."""
    finder: Any = SimpleNamespace(find_spec=lambda *_: note())
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


@contextlib.contextmanager
def time_limit(timeout_s: float) -> Iterator[None]:
    """Raise NoProgressError after `timeout_s`. The limit starts again with each import."""

    def give_up(*_: object) -> None:
        raise NoProgressError(
            f"no return after {timeout_s:g} s; if it needs longer, raise --timeout"
        )

    def restart() -> None:
        signal.setitimer(signal.ITIMER_REAL, timeout_s)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler, left = signal.signal(signal.SIGALRM, give_up), signal.getitimer(signal.ITIMER_REAL)
    try:
        restart()
        with each_import(restart):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *left)
        signal.signal(signal.SIGALRM, handler)
