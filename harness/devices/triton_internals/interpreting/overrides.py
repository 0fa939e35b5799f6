"""Edits to a user's kernels, which the harness tries in order to find the line with a bug."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from .scoped import Scoped


@dataclass
class Overrides(Scoped):
    """What the interpreter runs in place of the user's code, inside a `with` block on this.

    Parameters:
        functions: The edited version of each kernel or helper, by its original Python function.
        constants: Values that replace a launch's arguments, by kernel and parameter, as in
            `{("softmax", "BLOCK"): 512}`.
    """

    current: ClassVar["Overrides"]

    functions: dict[Callable[..., Any], Callable[..., Any]] = field(default_factory=dict)
    constants: dict[tuple[str, str], int] = field(default_factory=dict)


Overrides.current = Overrides()
