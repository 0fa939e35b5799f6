"""A note of whether every interpreted launch was also checked by Triton's compiler.

The interpreter accepts code that the compiler's front end (its type and shape checks) refuses, so a
passing result must say if a launch missed that check.
"""

from typing import ClassVar

from .scoped import Scoped


class CompilerLog(Scoped):
    """Records whether a launch ran although the front end could not be asked about it.

    Inside a `with` block, the log is `current`, which is the one that the interpreter updates.
    """

    current: ClassVar["CompilerLog"]

    missed_a_launch = False


CompilerLog.current = CompilerLog()
