"""Telling an exception that ends the program, or fails a test, from one that it handles."""

import atexit
import sys

from .recorder import Recorder, text_of

_TEST_RUNNERS = ("_pytest.runner", "_pytest.unittest")


class UncaughtErrors:
    """Logs each exception of a call that nothing but a test runner has caught."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._latest: BaseException | None = None
        atexit.register(self._note_at_exit)

    def follow(self, error: BaseException) -> None:
        """Remember an exception that a call has raised, to see later who catches it."""
        # An exception keeps tensors alive, and a program that ran out of memory may try again.
        self._latest = None if type(error).__name__ == "OutOfMemoryError" else error

    def note_failed_test(self) -> None:
        """Log the latest exception if a test runner has caught it, and then let go of it."""
        error, self._latest = self._latest, None
        catcher = error and error.__traceback__ and error.__traceback__.tb_frame
        if error and catcher and catcher.f_globals.get("__name__") in _TEST_RUNNERS:
            self._recorder.log_once("uncaught", raised=text_of(error))

    def _note_at_exit(self) -> None:
        """Log the exception that has ended the program, and each one that it was raised from."""
        with self._recorder.untraced():
            self.note_failed_test()
            error, seen = getattr(sys, "last_value", None), set[int]()
            while error and id(error) not in seen:
                seen.add(id(error))
                self._recorder.log_once("uncaught", raised=text_of(error))
                error = error.__cause__
