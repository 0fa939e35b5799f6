"""A launch as a compiler needs it, and the compiler's answer."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Launch:
    """One specialisation of a kernel. Two launches are equal if they compile to the same code."""

    kernel: str
    source: str = field(repr=False)  # a module that holds the kernel and all that it calls
    # Each argument's type, as in ("x_ptr", "*fp32"). A tuple's type is Python source.
    signature: tuple[tuple[str, str], ...]
    constants: tuple[tuple[str, str], ...]  # each as Python source, as in ("BLOCK", "1024")
    divisible: tuple[str, ...]  # the arguments that 16 divides
    warps: int
    stages: int | None
    architecture: str

    def __str__(self) -> str:
        constants = [f"{name}={value}" for name, value in self.constants if name.isupper()]
        types = [arg_type for _, arg_type in self.signature if arg_type.startswith("*")]
        return f"{self.kernel}({', '.join([*types, *constants, f'num_warps={self.warps}'])})"


@dataclass(frozen=True)
class Recorded:
    """A launch that an implementation asked for under `harness compile`, where nothing is run."""

    launch: Launch
    programs: int  # the size of its grid
    limit: str = ""  # describes the vendor's limit that it exceeds, if there is one


@dataclass(frozen=True)
class Built:
    """A compiler's answer about one launch. With no `error` and no `unasked`, it compiles."""

    error: str = ""
    # What the kernel uses, such as "registers" and "shared_bytes".
    figures: dict[str, Any] = field(default_factory=dict)
    statement: tuple[str, int] | None = None  # a function, and its refused statement's index
    is_static_assert: bool = False  # the error is a failed `tl.static_assert`
    is_missing_name: bool = False  # the error is a name that one of Triton's modules lacks
    compiler_died: bool = False
    unasked: str = ""  # why the launch did not get as far as the compiler
