"""Running a launch in the interpreter, within a vendor's limits.

The interpreter accepts code that the compiler refuses, and fails on some that it accepts. So the
compiler's front end (its type and shape checks) decides whether a launch is valid.

Callers control a launch through the `current` instance of these classes, set by a `with` block.
`ProgramBudget` limits how many programs run, and `ProgramChoice` picks which. `Overrides` holds
trial edits of the kernel. `KernelTrace` records each operation, and `Recording` keeps the memory
that is needed to run the launch again.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import make_backend
from triton.runtime import JITFunction, interpreter
from triton.runtime.errors import InterpreterError

from ....model.errors import root_cause
from ...vendors import limits
from ...vendors.facts import Vendor
from ..building.describing import ArgumentTypeError, arguments_of, describe, grid_of
from ..building.processes import FrontEnd
from ..building.source import bundle_of
from ..patching import patch
from ..stand_in import CompiledKernel
from . import scalars
from .budget import ProgramBudget
from .compiler_log import CompilerLog
from .errors import CompilationError, NeedsGpuError, StrayWriteError
from .kernel_trace import KernelTrace
from .overrides import Overrides
from .program_choice import EndProgram, ProgramChoice
from .progress import InterpreterProgress
from .replaying import Recording, span_of
from .running_launch import RunningLaunch


class _StopLaunchError(BaseException):
    """Ends a launch that has run as many programs as the budget gives to one launch."""


def _tensors_in(values: Any) -> list[Any]:
    """Return the tensors among a launch's arguments, also those inside tuples and descriptors."""
    tensors = []
    for value in values:
        if isinstance(value, tuple):
            tensors += _tensors_in(value)
        elif hasattr(value := getattr(value, "base", value), "untyped_storage"):
            tensors.append(value)
    return tensors


def _rewritten(kernel: Any) -> Any:
    """Return the Python function that the interpreter runs for `kernel`."""
    try:
        return kernel.rewrite()
    except ValueError as error:  # syntax that the interpreter lacks
        raise InterpreterError(repr(error)) from error


def _run_chosen(
    choice: ProgramChoice, kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]
) -> None:
    """Run only the programs that `choice` picks from a launch.

    Each runs as a launch of one program, but sees the full grid and its own index in that grid.
    """
    one_program = interpreter.GridExecutor(_rewritten(kernel), kernel.arg_names, (1,))
    tensors = {name: x for name, value in arguments.items() for x in _tensors_in([value])}
    grid = (*grid, 1, 1)[:3]
    for index in choice.programs(grid, tensors):
        ProgramBudget.current.spend_programs(1)
        RunningLaunch.current.chosen = grid, index
        with contextlib.suppress(EndProgram):
            one_program(**arguments)


class Launcher:
    """Runs every launch of this process, as the GPU of `vendor` would."""

    def __init__(self, vendor: Vendor) -> None:
        self._vendor = vendor
        self._front_end = FrontEnd(vendor, lambda: InterpreterProgress.current.compiling())
        # If the front end is not like the vendor's, it is asked only after the interpreter fails.
        self._compiles_first = self._front_end.speaks_for_vendor
        # The front end's answer for each launch.
        self._answer = functools.cache(self._front_end.answer)
        # The keywords that a launch takes. This stays empty for a fork, which has unknown ones.
        self._options: set[str] = set()
        # A target is Triton's backend, architecture and warp size.
        if vendor.target[0] in ("cuda", "hip"):
            self._options = set(vars(make_backend(GPUTarget(*vendor.target)).parse_options({})))

        def set_grid_idx(builder: Any, *index: int) -> None:
            """Start the next program: report progress, count it, and give it its index."""
            InterpreterProgress.current.on_step()
            races = RunningLaunch.current.races
            # The search for data races numbers a launch's programs, and the budget uses that count.
            races.program += 1
            if races.program > ProgramBudget.current.programs_per_launch:
                raise _StopLaunchError
            next_program(builder, *index)
            if RunningLaunch.current.chosen:
                builder.grid_dim, builder.grid_idx = RunningLaunch.current.chosen

        def inline_asm(*_: Any) -> None:
            limits.check_assembly(vendor)
            raise NeedsGpuError("the interpreter cannot run inline assembly")

        next_program = patch(interpreter.InterpreterBuilder, "set_grid_idx", set_grid_idx, *"xyz")
        patch(interpreter.InterpreterBuilder, "create_inline_asm", inline_asm)
        # The interpreter would copy the arguments to the host. They are there already, and as on a
        # GPU they may be any objects with a `data_ptr`.
        patch(interpreter.GridExecutor, "_init_args_hst", lambda _, args, kwargs: (args, kwargs))
        # Nor are they copied back afterwards, which would count as a write to every input.
        patch(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)

    def run(self, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        """Interpret one launch, in place of `JITFunction.run`. A warm-up runs nothing.

        Return a stand-in for the compiled kernel, which host code may inspect or launch again.
        """
        arguments = arguments_of(kernel, args, kwargs)
        # The search for a faulty line may be trying another value for one of the arguments.
        for (kernel_name, parameter), value in Overrides.current.constants.items():
            if kernel_name == kernel.__name__:
                arguments[parameter] = value
        if warmup:
            return CompiledKernel(kernel, arguments)
        grid = grid_of(grid, arguments)
        if KernelTrace.current:
            KernelTrace.current.note_launch(kernel.__name__, grid, arguments)
        storages = [tensor.untyped_storage() for tensor in _tensors_in(arguments.values())]
        recording, choice = Recording.current, ProgramChoice.current
        # The search for races copies what a launch writes. A `ProgramChoice` may run on huge
        # tensors, so the search is then turned off by claiming one program.
        racing_programs = 1 if choice else math.prod(grid)
        with (
            RunningLaunch(
                arguments.get("num_warps") or 4, [*map(span_of, storages)], racing_programs
            ),
            recording.launching(grid, storages) if recording else contextlib.nullcontext(),
            contextlib.suppress(_StopLaunchError),
            self._explaining_errors(kernel, grid, arguments),
        ):
            self._check_launch(kernel, grid, arguments)
            for hook in kernel.pre_run_hooks:
                hook(*args, **kwargs)
            typed_arguments = arguments | scalars.annotated(kernel.fn, arguments)
            if choice:
                _run_chosen(choice, kernel, grid, typed_arguments)
            else:
                executor = interpreter.GridExecutor(_rewritten(kernel), kernel.arg_names, grid)
                executor(**typed_arguments)
        return CompiledKernel(kernel, arguments)

    def _check_launch(self, kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
        """Raise if the vendor or its compiler refuses the launch, or if it cannot run here.

        The compiler is not asked about an edited kernel, or when only chosen programs run. The
        launch's programs are charged to the budget, unless `_run_chosen` will charge them singly.
        """
        limits.check_launch(self._vendor, grid, RunningLaunch.current.warps)
        for tensor in _tensors_in(arguments.values()):
            limits.check_dtype(self._vendor, str(tensor.dtype).removeprefix("torch."))
        if self._options and (unknown := set(arguments) - self._options - set(kernel.arg_names)):
            raise KeyError(f"{kernel.__name__} is launched with the unknown keyword {min(unknown)}")
        warps = arguments.get("num_warps")
        if self._options and warps is not None and (warps < 1 or warps & (warps - 1)):
            raise AssertionError(f"num_warps must be a power of 2, not {warps}")  # as Triton does
        if self._compiles_first and not (Overrides.current.functions or ProgramChoice.current):
            self._require_compiles(kernel, arguments)
        if arguments.get("launch_cooperative_grid"):
            raise NeedsGpuError("programs that wait for each other cannot run one at a time")
        if not ProgramChoice.current:
            ProgramBudget.current.spend_programs(math.prod(grid))

    def _require_compiles(self, kernel: Any, arguments: dict[str, Any]) -> None:
        """Raise CompilationError if the compiler's front end refuses the launch.

        If the front end cannot be asked, note that in `CompilerLog` and let the launch run.
        """
        try:
            # The architecture is left empty. Multiples of 16 do not decide whether a kernel
            # compiles.
            launch = describe(kernel, arguments, "", divisibility=False)
        except ArgumentTypeError:
            raise
        except Exception:  # it holds something that cannot be sent to the compiler's process
            CompilerLog.current.missed_a_launch = True
            return
        answer = self._answer(launch)
        CompilerLog.current.missed_a_launch |= bool(answer.unasked)
        if answer.error:
            name, statement = answer.statement or ("", 0)
            helpers = [value for value in arguments.values() if isinstance(value, JITFunction)]
            # Find the kernel or helper that the error is in, by the name that the compiler saw.
            function = bundle_of(kernel, *helpers)[1].function_named(name)
            message = f"{answer.error} (in {kernel.__name__})"
            raise CompilationError(message, function, statement, answer.is_static_assert) from None

    @contextlib.contextmanager
    def _explaining_errors(
        self, kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]
    ) -> Iterator[None]:
        """Replace an error of the interpreter inside the block by one that gives its real cause.

        That is LimitError if the launch exceeds a vendor's limit, and CompilationError if the
        compiler refuses the kernel. Otherwise the interpreter lacks something, which is
        NeedsGpuError. A store outside every tensor, a lack of memory, and errors of edited kernels
        pass unchanged.
        """
        is_edited = bool(Overrides.current.functions)
        try:
            yield
            if RunningLaunch.current.gave_libdevice_half_precision and not is_edited:
                self._require_compiles(kernel, arguments)
        except (InterpreterError, limits.LimitError) as error:
            root = root_cause(error)
            if isinstance(root, limits.LimitError):
                shown = [
                    f"{parameter.name}={arguments[parameter.name]}"
                    for parameter in kernel.params
                    if parameter.is_constexpr and type(arguments.get(parameter.name)) is int
                ]
                shown.append(f"num_warps={RunningLaunch.current.warps}")
                launch = f"{kernel.__name__}[{grid}]({', '.join(shown)})"
                raise limits.LimitError(str(root), root.limit, launch, root.excess) from None
            if is_edited or isinstance(root, StrayWriteError | NeedsGpuError | MemoryError):
                raise
            self._require_compiles(kernel, arguments)
            cause = " ".join(f"{type(root).__name__}: {root}".split())[:160]
            raise NeedsGpuError(
                f"the interpreter fails in {kernel.__name__}, and no compiler refuses it ({cause})"
            ) from None
