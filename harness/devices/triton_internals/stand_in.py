"""What a launch gives back where nothing is compiled."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any


class CompiledKernel:
    """Enough for host code that sizes its grid by occupancy, or launches the kernel again."""

    n_regs, n_spills = 32, 0

    def __init__(self, kernel: Any, arguments: Mapping[str, Any]) -> None:
        self._kernel, self.name = kernel, kernel.__name__
        self._varying = [p.name for p in kernel.params if not p.is_constexpr]
        self._built_in = {n: value for n, value in arguments.items() if n not in self._varying}
        self.metadata = SimpleNamespace(shared=1024, num_warps=arguments.get("num_warps") or 4)

    def _init_handles(self) -> None:
        pass

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, stream: Any = None) -> Any:
            # Before Triton 3.3, and so in most forks, it is not given its constants again.
            names = self._varying if len(args) == len(self._varying) else self._kernel.arg_names
            named = dict(zip(names, args, strict=True)) | self._built_in
            return self._kernel.run(grid=grid, warmup=False, **named)

        return launch
