"""What a launch gives back where nothing is compiled."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any


class CompiledKernel:
    """Enough for host code that sizes its grid by occupancy, or launches the kernel again."""

    n_regs, n_spills = 32, 0

    def __init__(self, kernel: Any, options: Mapping[str, Any]) -> None:
        self._kernel, self._options = kernel, options
        self.metadata = SimpleNamespace(shared=1024, num_warps=options.get("num_warps") or 4)

    def _init_handles(self) -> None:
        pass

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, stream: Any = None) -> Any:
            given = self._kernel.arg_names[: len(args)]
            rest = {name: value for name, value in self._options.items() if name not in given}
            return self._kernel[grid](*args, **rest)

        return launch
