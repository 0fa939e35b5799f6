"""The kernel trace: a record of each operation that kernels do in the interpreter, with its line.

`judging.locating` follows a wrong element back through this record to the line that caused it.
"""

import ast
import contextlib
import functools
import inspect
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from .scoped import Scoped

# The float8 dtypes, by Triton's names for them. The interpreter holds their values as bytes.
FLOAT8S = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}

_NOT_USERS = ("triton.", "harness.", "torch.", "contextlib", "functools")
_MAX_OPERATIONS = 300_000
# These call a masked load or store, which is recorded in their place.
_MADE_OF_MASKED_ACCESSES = (
    "create_load",
    "create_store",
    "create_tensor_pointer",
    "create_descriptor",
)


class TooLongError(BaseException):
    """The trace has run out of time, or has reached its largest number of operations."""


class Line(NamedTuple):
    """A line of the user's source."""

    file: str
    line: int
    function: str

    @property
    def position(self) -> tuple[str, int]:
        """Return the file and the line number, which are all that tells two lines apart."""
        return self.file, self.line


@dataclass(eq=False)
class TracedLaunch:
    """One launch of a kernel."""

    kernel: str
    callers: list[Line]  # the user's lines that led to the launch, the innermost first
    grid: tuple[int, ...]
    arguments: dict[str, Any]  # by name, with options such as `num_warps`


@dataclass(eq=False)
class Operation:
    """One step of one program, such as a "fadd" or a "masked_load"."""

    name: str
    line: Line
    launch: TracedLaunch
    program: tuple[int, ...]  # its `tl.program_id` on each axis
    inputs: list[Any]  # a `Value` for each tensor, and others as they are
    repeat: Callable[[], Any]  # does it again, on the same operands
    outputs: list["Value"] = field(default_factory=list)


@dataclass(eq=False)
class Value:
    """A tile or a scalar that an operation took or gave."""

    data: np.ndarray
    dtype: str
    producer: Operation | None = None  # None for an argument or a constant

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        """Return the values as float64."""
        if float8 := FLOAT8S.get(self.dtype):
            return torch.tensor(self.data).view(float8).double().numpy()
        if self.dtype == "bf16":
            return (self.data.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
        return self.data.astype(np.float64)


def is_users(frame: FrameType) -> bool:
    """Return whether `frame` runs the user's code, and not Triton's, torch's or the harness's."""
    return not f"{frame.f_globals.get('__name__')}.".startswith(_NOT_USERS)


def users_lines(frame: FrameType | None) -> Iterator[Line]:
    """Yield the user's lines on the stack that ends in `frame`, the innermost first."""
    while frame:
        if is_users(frame):
            yield Line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        frame = frame.f_back


def syntax_tree_of(function: Callable[..., Any]) -> ast.FunctionDef:
    """Return the syntax tree of `function`, with its file's line numbers and no decorators."""
    lines, first = inspect.getsourcelines(function)
    tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1)
    definition = next(node for node in tree.body if isinstance(node, ast.FunctionDef))
    definition.decorator_list = []
    return definition


class KernelTrace(Scoped):
    """Records what the interpreter does inside `recording()`.

    Parameters:
        deadline: The `time.thread_time()` after which an operation raises TooLongError.
    """

    current: ClassVar["KernelTrace | None"] = None

    def __init__(self, deadline: float) -> None:
        self.operations: list[Operation] = []
        self.launches: list[TracedLaunch] = []
        self.functions: dict[Callable[..., Any], None] = {}  # the user's kernels and helpers
        self.is_cut_short = False  # whether TooLongError has ended the recording
        self._values: dict[int, tuple[Any, Value]] = {}  # by id, with the handle to keep it alive
        self._deadline = deadline
        self._is_inside_an_operation = False

    def note_launch(self, kernel: str, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
        callers = list(users_lines(sys._getframe()))
        self.launches.append(TracedLaunch(kernel, callers, grid, arguments))

    def note_function(self, function: Callable[..., Any]) -> None:
        """Record that a kernel or a `@triton.jit` helper has run, if it is the user's own."""
        if not f"{function.__module__}.".startswith(_NOT_USERS):
            self.functions[function] = None

    def _value(self, operand: Any) -> Any:
        """Return the one `Value` that stands for a tensor. Anything else is returned as it is."""
        handle = getattr(operand, "handle", operand)
        if type(handle).__name__ != "TensorHandle":
            return operand
        if id(handle) not in self._values:
            value = Value(np.asarray(handle.data), str(handle.dtype.scalar))
            self._values[id(handle)] = handle, value
        return self._values[id(handle)][1]

    def record(self, name: str, call: Callable[[], Any], inputs: Any) -> Any:
        """Return `call()`, and add it to the trace as one operation, `name`, on `inputs`.

        Operations inside another one, or before the first launch, are not added. Raise TooLongError
        past the deadline or the limit on operations.
        """
        from triton.runtime.interpreter import interpreter_builder

        if self._is_inside_an_operation or not self.launches:
            return call()
        if time.thread_time() > self._deadline or len(self.operations) > _MAX_OPERATIONS:
            self.is_cut_short = True
            raise TooLongError
        line = next(users_lines(sys._getframe()))
        program = tuple(interpreter_builder.grid_idx or ())
        operands = [self._value(operand) for operand in inputs]
        operation = Operation(name, line, self.launches[-1], program, operands, call)
        self.operations.append(operation)
        self._is_inside_an_operation = True
        try:
            result = call()
        finally:
            self._is_inside_an_operation = False
        results = result if isinstance(result, tuple | list) else [result]
        operation.outputs = [x for x in map(self._value, results) if isinstance(x, Value)]
        for output in operation.outputs:
            if not output.producer and all(output is not operand for operand in operands):
                output.producer = operation
        return result

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record every operation of the interpreter's builder, and every reduction and scan."""
        from triton.runtime import interpreter

        builder = interpreter.interpreter_builder
        methods = [
            name
            for name in dir(builder)
            if name.startswith("create_") and not name.startswith(_MADE_OF_MASKED_ACCESSES)
        ]

        def step(name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return self.record(name, lambda: method(*args, **kwargs), args)

        def record_applications(ops_class: Any, name: str) -> None:
            """Make each `apply` of the interpreter's reduction or scan class one operation."""

            def apply(ops: Any, inputs: Any) -> Any:
                tensors = inputs if isinstance(inputs, tuple) else (inputs,)
                combine = getattr(getattr(ops.combine_fn, "fn", None), "__name__", "")
                return self.record(
                    f"{name} {combine}", lambda: original(ops, inputs), (*tensors, ops.axis)
                )

            original, ops_class.apply = ops_class.apply, apply

        for method in methods:
            name = method.removeprefix("create_")
            setattr(builder, method, functools.partial(step, name, getattr(builder, method)))
        record_applications(interpreter.ReduceOps, "reduce")
        record_applications(interpreter.ScanOps, "scan")
        try:
            with self:
                yield
        finally:
            del interpreter.ReduceOps.apply, interpreter.ScanOps.apply
            for method in methods:
                delattr(builder, method)
