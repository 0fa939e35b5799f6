"""Launches in the interpreter: held to a vendor's limits, and autotuned without a clock."""

import inspect
import math
import zlib
from typing import Any

from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner

from ..vendors import limits
from ..vendors.facts import Vendor
from . import scalars
from .races import Races
from .stand_in import CompiledKernel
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
    prune, bench = Autotuner.prune_configs, Autotuner._bench

    def checked_run(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup:
            return CompiledKernel(self, kwargs)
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
        STATE.tiles.clear()
        STATE.races = Races(STATE.storages if math.prod(grid) > 1 else ())
        if len(args) > len(self.arg_names) or not set(kwargs).isdisjoint(
            self.arg_names[: len(args)]
        ):
            raise TypeError(f"{self.fn.__name__}() is given too many arguments, or one twice")
        named = {**defaults, **dict(zip(self.arg_names, args, strict=False)), **kwargs}
        try:
            run(self, grid=grid, warmup=warmup, **named | scalars.annotated(self.fn, named))
        finally:
            STATE.races.stop()
        return CompiledKernel(self, kwargs)

    def set_grid_idx(self: Any, *index: int) -> None:
        STATE.on_progress()
        STATE.races.program += 1
        next_program(self, *index)

    def inline_asm(self: Any, *_: Any) -> None:
        limits.check_assembly(vendor)
        raise NeedsCardError("the interpreter cannot run inline assembly")

    def winner_alone(self: Any, kwargs: Any) -> list[Any]:
        """It varies with the problem, so that the cases visit every configuration."""
        problem = [getattr(arg, "shape", arg) for arg in self.nargs.values()]

        def score(config: Any) -> tuple[bool, int]:
            refused = config.num_warps > (vendor.limits.warps or math.inf)
            return refused, zlib.crc32(f"{problem} {config}".encode())

        return sorted(prune(self, kwargs), key=score)[:1]

    def one_trial(self: Any, *args: Any, **kwargs: Any) -> list[float]:
        """A trial leaves its mark on what the kernel adds to, unless the tuner resets that."""
        left, self.do_bench = (STATE.programs_left, STATE.tiles_left), lambda call, **_: call()
        bench(self, *args, **kwargs)
        STATE.programs_left, STATE.tiles_left = left
        return [1.0] * 3

    function.run, builder.set_grid_idx = checked_run, set_grid_idx
    builder.create_inline_asm = inline_asm
    Autotuner.prune_configs, Autotuner._bench = winner_alone, one_trial
    # A card's memory is not copied back after a launch, so this must not count as a write.
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
