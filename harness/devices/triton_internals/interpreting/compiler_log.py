"""A note of whether the compiler's front end has seen every launch, which a pass must state."""

from typing import ClassVar

from .scoped import Scoped


class CompilerLog(Scoped):
    """Records whether a launch ran although the front end could not be asked about it."""

    current: ClassVar["CompilerLog"]

    missed_a_launch = False


CompilerLog.current = CompilerLog()
