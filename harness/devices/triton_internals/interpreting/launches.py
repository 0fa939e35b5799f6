"""A launch in the interpreter: held to a vendor's limits, with its compiler as the arbiter."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import make_backend
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError

from ....model.errors import root_cause
from ...vendors import limits
from ...vendors.facts import Vendor
from ..building.describing import arguments_of, describe, grid_of
from ..building.launch import Built, Launch
from ..building.processes import FrontEnd
from ..building.source import source_of
from ..patching import patch
from ..stand_in import CompiledKernel
from . import scalars
from .races import Races
from .state import STATE, CompilationError, NeedsGpuError, StrayWriteError, TooManyProgramsError

_TRIAL_PROGRAMS = 4  # enough to leave a mark


class _EnoughError(BaseException):
    """Ends an autotuner's trial early."""


def _tensors_in(values: Any) -> list[Any]:
    """The tensors among a launch's arguments, with those inside tuples and descriptors."""
    found = []
    for value in values:
        if isinstance(value, tuple):
            found += _tensors_in(value)
        elif hasattr(value := getattr(value, "base", value), "untyped_storage"):
            found.append(value)
    return found


def _rewritten(kernel: Any) -> Any:
    try:
        return kernel.rewrite()
    except ValueError as error:  # syntax that the interpreter lacks
        raise InterpreterError(repr(error)) from error


class Launcher:
    def __init__(self, vendor: Vendor) -> None:
        self._vendor, self._front_end = vendor, FrontEnd(vendor)
        self._compiles_first = self._front_end.speaks_for_vendor
        self._answer = functools.cache(self._ask_front_end)
        self._options: set[str] = set()  # of a launch; a fork has more, which are not known
        if vendor.target[0] in ("cuda", "hip"):
            self._options = set(vars(make_backend(GPUTarget(*vendor.target)).parse_options({})))

        def set_grid_idx(builder: Any, *index: int) -> None:
            STATE.on_progress()
            STATE.races.program += 1
            if STATE.in_trial and STATE.races.program > _TRIAL_PROGRAMS:
                raise _EnoughError
            next_program(builder, *index)

        def inline_asm(*_: Any) -> None:
            limits.check_assembly(vendor)
            raise NeedsGpuError("the interpreter cannot run inline assembly")

        next_program = patch(interpreter.InterpreterBuilder, "set_grid_idx", set_grid_idx, *"xyz")
        patch(interpreter.InterpreterBuilder, "create_inline_asm", inline_asm)
        # The arguments are on the host already, and a card takes any that has a `data_ptr`.
        patch(interpreter.GridExecutor, "_init_args_hst", lambda _, args, kwargs: (args, kwargs))
        # A card's memory is not copied back after a launch, so this must not count as a write.
        patch(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)

    def run(self, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        named = arguments_of(kernel, args, kwargs)
        named |= {name: n for (own, name), n in STATE.constants.items() if own == kernel.__name__}
        if not warmup:
            grid, STATE.warps = grid_of(grid, named), named.get("num_warps") or 4
            if STATE.tape:
                STATE.tape.note_launch(kernel.__name__, grid, named)
            with contextlib.suppress(_EnoughError), self._explained(kernel, grid, named):
                self._admit(kernel, grid, named)
                for hook in kernel.pre_run_hooks:
                    hook(*args, **kwargs)
                executor = interpreter.GridExecutor(_rewritten(kernel), kernel.arg_names, grid)
                executor(**named | scalars.annotated(kernel.fn, named))
        return CompiledKernel(kernel, named)

    def _admit(self, kernel: Any, grid: tuple[int, ...], named: dict[str, Any]) -> None:
        limits.check_launch(self._vendor, grid, STATE.warps)
        tensors = _tensors_in(named.values())
        for tensor in tensors:
            limits.check_dtype(self._vendor, str(tensor.dtype).removeprefix("torch."))
        if self._options and (unknown := set(named) - self._options - set(kernel.arg_names)):
            raise KeyError(f"{kernel.__name__} is launched with the unknown keyword {min(unknown)}")
        if self._compiles_first and not STATE.edited:
            self._require_compiler(kernel, named)
        if named.get("launch_cooperative_grid"):
            raise NeedsGpuError("programs that wait for each other cannot run one at a time")
        STATE.programs_left -= math.prod(grid)
        if STATE.programs_left < 0:
            raise TooManyProgramsError(
                "the call launches more programs than the interpreter can bear"
            )
        storages = [tensor.untyped_storage() for tensor in tensors]
        STATE.storages = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
        STATE.tiles.clear()
        STATE.races = Races(STATE.storages if math.prod(grid) > 1 else ())

    def _ask_front_end(self, launch: Launch) -> Built:
        with STATE.compiling():
            return self._front_end.answer(launch)

    def _require_compiler(self, kernel: Any, named: dict[str, Any]) -> None:
        try:
            launch = describe(kernel, named, "", divisibility=False)
        except Exception:  # it holds what cannot be sent to the compiler's process
            STATE.not_compiled = True
            return
        refusal = self._answer(launch)
        STATE.not_compiled |= bool(refusal.unasked)
        if refusal.error:
            name, statement = refusal.at or ("", 0)
            function = source_of(kernel)[1].function_named(name)
            said = f"{refusal.error} (in {kernel.__name__})"
            raise CompilationError(said, function, statement) from None

    @contextlib.contextmanager
    def _explained(self, kernel: Any, grid: Any, named: dict[str, Any]) -> Iterator[None]:
        STATE.doubted = False
        try:
            yield
            if STATE.doubted and not STATE.edited:
                self._require_compiler(kernel, named)
        except (InterpreterError, limits.LimitError) as error:
            root = root_cause(error)
            if isinstance(root, limits.LimitError):
                tiles = [p.name for p in kernel.params if p.is_constexpr and p.name in named]
                shown = [f"{name}={named[name]}" for name in tiles if type(named[name]) is int]
                launch = (
                    f"{kernel.__name__}[{grid}]({', '.join([*shown, ''])}num_warps={STATE.warps})"
                )
                raise limits.LimitError(f"{root}; the launch is {launch}") from None
            if isinstance(root, StrayWriteError | NeedsGpuError | MemoryError):
                raise
            if STATE.edited:
                raise
            self._require_compiler(kernel, named)
            said = " ".join(f"{type(root).__name__}: {root}".split())[:160]
            raise NeedsGpuError(
                f"the interpreter fails in {kernel.__name__}, and no compiler refuses it ({said})"
            ) from None
        finally:
            STATE.races.stop()
