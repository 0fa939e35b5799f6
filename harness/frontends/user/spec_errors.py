"""Reporting what is wrong with a user's spec (a `harness.Op`), with the line to change."""

import contextlib
import traceback
from collections.abc import Iterator
from dataclasses import dataclass

from ...model.errors import BrokenReferenceError, HarnessError


@dataclass(frozen=True)
class Origin:
    """Where an op is defined. `line` is None for an op that is a whole file."""

    op: str
    file: str
    line: int | None = None

    @contextlib.contextmanager
    def naming_the_spec(self) -> Iterator[None]:
        """Begin the message of a HarnessError with the file, the line and the op."""
        try:
            yield
        except (HarnessError, BrokenReferenceError) as error:
            line = f", line {self.line}" if self.line else ""
            raise HarnessError(f"{self.file}{line}: {self.op}: {error}") from error

    @contextlib.contextmanager
    def explaining_errors(self, unexpected: str) -> Iterator[None]:
        """Turn any exception into a HarnessError that names its cause and the user's line.

        `unexpected` begins the message for an exception that is not a HarnessError already.
        """
        try:
            yield
        except HarnessError as error:
            if error.__cause__ is None or isinstance(error.__cause__, HarnessError):
                raise
            raise HarnessError(f"{error} {self._describe(error.__cause__)}") from error
        except Exception as error:
            raise HarnessError(f"{unexpected} {self._describe(error)}") from error

    def _describe(self, error: BaseException) -> str:
        """Return an exception's type and first line, and where the user's file raised it."""
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == self.file]
        first_line = next(iter(str(error).splitlines()), "")
        return f"{type(error).__name__}: {first_line}" + (f" (line {lines[-1]})" if lines else "")
