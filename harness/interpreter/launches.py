"""Launches in the interpreter: held to a vendor's limits, and autotuned without a clock."""

import inspect
import math
import zlib
from typing import Any

from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner

from ..vendors import limits
from ..vendors.facts import Vendor
from .state import STATE, NeedsCardError


def tensors_in(values: Any) -> list[Any]:
    """The tensors among a launch's arguments, with those inside tuples and descriptors."""
    found = []
    for value in values:
        if isinstance(value, tuple):
            found += tensors_in(value)
        elif hasattr(value := getattr(value, "base", value), "untyped_storage"):
            found.append(value)
    return found


def grid_of(grid: Any, names: list[str], args: Any, kwargs: dict[str, Any]) -> tuple[int, ...]:
    sizes = grid({**dict(zip(names, args, strict=False)), **kwargs}) if callable(grid) else grid
    return tuple(int(size) for size in sizes)


def install(vendor: Vendor) -> None:
    function, builder = interpreter.InterpretedFunction, interpreter.InterpreterBuilder
    run, next_program = function.run, builder.set_grid_idx

    def checked_run(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup:
            return None
        parameters = list(inspect.signature(self.fn).parameters.values())[len(args) :]
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        grid = grid_of(grid, self.arg_names, args, {**defaults, **kwargs})
        STATE.warps = kwargs.get("num_warps") or 4
        limits.check_launch(vendor, grid, STATE.warps)
        tensors = tensors_in([*args, *kwargs.values()])
        for tensor in tensors:
            limits.check_dtype(vendor, str(tensor.dtype).removeprefix("torch."))
        if kwargs.get("launch_cooperative_grid"):
            raise NeedsCardError("programs that wait for each other cannot run one at a time")
        STATE.programs_left -= math.prod(grid)
        if STATE.programs_left < 0:
            raise NeedsCardError("the call launches more programs than the interpreter can bear")
        storages = [tensor.untyped_storage() for tensor in tensors]
        STATE.storages = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
        return run(self, *args, grid=grid, warmup=warmup, **kwargs)

    def set_grid_idx(self: Any, *index: int) -> None:
        STATE.on_progress()
        next_program(self, *index)

    def inline_asm(self: Any, *_: Any) -> None:
        limits.check_assembly(vendor)
        raise NeedsCardError("the interpreter cannot run inline assembly")

    def bench(self: Any, *args: Any, config: Any, **_: Any) -> list[float]:
        """A score that varies with the problem, so that the cases visit every configuration."""
        problem = [getattr(arg, "shape", arg) for arg in args]
        refused = config.num_warps > (vendor.limits.warps or math.inf)
        return [math.inf if refused else zlib.crc32(f"{problem} {config}".encode())] * 3

    function.run, builder.set_grid_idx = checked_run, set_grid_idx
    builder.create_inline_asm, Autotuner._bench = inline_asm, bench
    # A card's memory is not copied back after a launch, so this must not count as a write.
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
