"""A stand-in for the compiled kernel that a launch returns."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any


class CompiledKernel:
    """Offers enough for host code that sizes its grid by occupancy, or relaunches the kernel."""

    n_regs, n_spills = 32, 0

    def __init__(self, kernel: Any, arguments: Mapping[str, Any]) -> None:
        self._kernel, self.name = kernel, kernel.__name__
        self._runtime_parameters = [p.name for p in kernel.params if not p.is_constexpr]
        self._compiled_in = {
            n: value for n, value in arguments.items() if n not in self._runtime_parameters
        }
        self.metadata = SimpleNamespace(shared=1024, num_warps=arguments.get("num_warps") or 4)

    def _init_handles(self) -> None:
        pass

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        """Return a function that launches the kernel again on `grid`."""

        def launch(*args: Any, stream: Any = None) -> Any:
            # Before Triton 3.3, and so in most forks, `args` leaves out the constexpr arguments.
            names = (
                self._runtime_parameters
                if len(args) == len(self._runtime_parameters)
                else self._kernel.arg_names
            )
            arguments = dict(zip(names, args, strict=True)) | self._compiled_in
            return self._kernel.run(grid=grid, warmup=False, **arguments)

        return launch
