"""A launch as a compiler needs it, and what the compiler said."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Launch:
    """Two launches are equal if they compile to the same code."""

    kernel: str
    source: str = field(repr=False)  # a module that holds the kernel and all that it calls
    signature: tuple[tuple[str, str], ...]
    constants: tuple[tuple[str, str], ...]  # as Python source
    divisible: tuple[str, ...]  # the arguments that 16 divides
    warps: int
    stages: int | None
    architecture: str

    def __str__(self) -> str:
        constants = [f"{name}={value}" for name, value in self.constants if name.isupper()]
        types = [kind for _, kind in self.signature if kind.startswith("*")]
        return f"{self.kernel}({', '.join([*types, *constants, f'num_warps={self.warps}'])})"


@dataclass(frozen=True)
class Recorded:
    launch: Launch
    programs: int
    limit: str = ""  # the one that it passes, if any


@dataclass(frozen=True)
class Built:
    error: str = ""
    figures: dict[str, Any] = field(default_factory=dict)  # fields of a compile record
    at: tuple[str, int] | None = None  # the function that is refused, and which of its statements
    unasked: str = ""  # why the launch did not get as far as the compiler
