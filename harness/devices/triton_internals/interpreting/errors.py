"""The exceptions that end a call in Triton's interpreter, or on the harness's emulated GPU."""

from collections.abc import Callable
from typing import Any


class StrayWriteError(Exception):
    """A store lands outside every tensor of the launch. It is stopped before it can do harm."""


class NeedsGpuError(Exception):
    """The call cannot run without a GPU, through no fault of the kernel's."""


class TooManyProgramsError(NeedsGpuError):
    """The call would take the interpreter too long."""


class CompilationError(Exception):
    """The compiler refuses the launch, as it would on a GPU.

    Parameters:
        message: The compiler's reason.
        function: The Python function that it refuses, if that is known.
        statement: The index of the refused statement in `function`, in the order of `ast.walk`.
        is_static_assert: Whether a `tl.static_assert` failed, which makes an autotuner go on to
            its next config.
    """

    def __init__(
        self,
        message: str,
        function: Callable[..., Any] | None = None,
        statement: int = 0,
        is_static_assert: bool = False,
    ) -> None:
        super().__init__(message)
        self.function, self.statement = function, statement
        self.is_static_assert = is_static_assert
