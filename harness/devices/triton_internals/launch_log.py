"""A log of the launches that a call makes, on a GPU or in the interpreter."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from triton.runtime.jit import JITFunction

from .building.describing import arguments_of, grid_of
from .interpreting.kernel_trace import Line, users_lines
from .launch_calls import is_kernel
from .patching import wrapped


@dataclass(frozen=True)
class LoggedLaunch:
    """One launch of a Triton kernel.

    Attributes:
        callers: The user's lines that led to the launch, the innermost first.
        constants: Its `tl.constexpr` arguments, and `num_warps`.
        integers: Its other arguments that are integers.
    """

    kernel: str
    callers: tuple[Line, ...]
    grid: tuple[int, ...]
    constants: Mapping[str, Any]
    integers: Mapping[str, int]


def _launching_frame() -> FrameType | None:
    """Return the frame that made the running launch, outside any autotuner or other wrapper."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    inside = [f for f in frames if f.f_code.co_name == "run" and is_kernel(f.f_locals.get("self"))]
    return inside[-1].f_back if inside else frames[0]


@contextlib.contextmanager
def logging_launches() -> Iterator[list[LoggedLaunch]]:
    """Yield a list that gets each launch inside the block, just before the launch is made."""
    launches: list[LoggedLaunch] = []

    def run(original: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Log a launch unless it is a warm-up, and then make it by calling `original`."""
        if not kwargs["warmup"]:
            given = {name: x for name, x in kwargs.items() if name not in ("grid", "warmup")}
            arguments = arguments_of(kernel, args, given)
            named = {p: arguments.get(p.name) for p in kernel.params}
            constants = {p.name: value for p, value in named.items() if p.is_constexpr}
            launches.append(
                LoggedLaunch(
                    kernel.fn.__name__,
                    tuple(users_lines(_launching_frame())),
                    grid_of(kwargs["grid"], arguments),
                    {**constants, "num_warps": arguments.get("num_warps") or 4},
                    {p.name: x for p, x in named.items() if type(x) is int and not p.is_constexpr},
                )
            )
        return original(kernel, *args, **kwargs)

    interpreter = sys.modules.get("triton.runtime.interpreter")
    interpreted = getattr(interpreter, "InterpretedFunction", object)
    kernel_class = interpreted if issubclass(interpreted, JITFunction) else JITFunction
    with wrapped(kernel_class, {"run": run}):
        yield launches
