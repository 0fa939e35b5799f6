"""A record of all that kernels do in the interpreter, each operation with its line of source."""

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
from typing import Any, NamedTuple

import numpy as np

from .state import STATE

_NOT_USERS = ("triton.", "harness.", "torch.", "contextlib", "functools")
_MOST_OPERATIONS = 300_000


class TooLongError(BaseException):
    """The time, or the room, for a tape has run out."""


class Line(NamedTuple):
    file: str
    line: int
    function: str


@dataclass(eq=False)
class Launched:
    kernel: str
    callers: list[Line]  # the innermost first
    grid: tuple[int, ...]
    named: dict[str, Any]


@dataclass(eq=False)
class Operation:
    name: str
    at: Line
    launch: Launched
    program: tuple[int, ...]
    inputs: list[Any]  # a `Value` for each tensor, and others as they are
    outputs: list["Value"] = field(default_factory=list)


@dataclass(eq=False)
class Value:
    data: np.ndarray
    dtype: str
    maker: Operation | None = None

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        if self.dtype == "bf16":
            return (self.data.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
        return self.data.astype(np.float64)


def is_users(frame: FrameType) -> bool:
    return not f"{frame.f_globals.get('__name__')}.".startswith(_NOT_USERS)


def users_lines(frame: FrameType | None) -> Iterator[Line]:
    while frame:
        if is_users(frame):
            yield Line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        frame = frame.f_back


def source_of(function: Callable[..., Any]) -> ast.FunctionDef:
    """With its file's line numbers."""
    lines, first = inspect.getsourcelines(function)
    tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1)
    definition = next(node for node in tree.body if isinstance(node, ast.FunctionDef))
    definition.decorator_list = []
    return definition


def compiled(function: Callable[..., Any], definition: ast.FunctionDef) -> Callable[..., Any]:
    """For the interpreter, which has run `function` itself before."""
    from triton.runtime.interpreter import ASTTransformer

    module, made = ast.Module([ASTTransformer().visit(definition)], []), dict[str, Any]()
    code = compile(ast.fix_missing_locations(module), function.__code__.co_filename, "exec")
    exec(code, function.__globals__, made)
    return made[definition.name]


class Tape:
    def __init__(self, deadline: float) -> None:
        self.operations: list[Operation] = []
        self.launches: list[Launched] = []
        self.functions: dict[Callable[..., Any], None] = {}  # the user's that ran as kernels
        self._values: dict[int, tuple[Any, Value]] = {}
        self._deadline, self._depth, self.is_cut_short = deadline, 0, False

    def note_launch(self, kernel: str, grid: tuple[int, ...], named: dict[str, Any]) -> None:
        self.launches.append(Launched(kernel, list(users_lines(sys._getframe())), grid, named))

    def note_function(self, function: Callable[..., Any]) -> None:
        if not f"{function.__module__}.".startswith(_NOT_USERS):
            self.functions[function] = None

    def _value(self, thing: Any) -> Any:
        handle = getattr(thing, "handle", thing)
        if type(handle).__name__ != "TensorHandle":
            return thing
        if id(handle) not in self._values:
            self._values[id(handle)] = (
                handle,
                Value(np.asarray(handle.data), str(handle.dtype.scalar)),
            )
        return self._values[id(handle)][1]

    def recorded(self, name: str, call: Callable[[], Any], inputs: Any, inner: bool = False) -> Any:
        """If `inner`, what `call` does in turn is recorded in its place."""
        from triton.runtime.interpreter import interpreter_builder

        if self._depth or inner or not self.launches:
            return call()
        if time.monotonic() > self._deadline or len(self.operations) > _MOST_OPERATIONS:
            self.is_cut_short = True
            raise TooLongError
        at, program = next(users_lines(sys._getframe())), tuple(interpreter_builder.grid_idx or ())
        made = Operation(name, at, self.launches[-1], program, list(map(self._value, inputs)))
        self.operations.append(made)
        self._depth += 1
        try:
            result = call()
        finally:
            self._depth -= 1
        results = result if isinstance(result, tuple | list) else [result]
        made.outputs = [each for each in map(self._value, results) if isinstance(each, Value)]
        for output in made.outputs:
            if not output.maker and all(output is not each for each in made.inputs):
                output.maker = made
        return result

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        from triton.runtime import interpreter

        builder = interpreter.interpreter_builder
        names = [name for name in dir(builder) if name.startswith("create_")]

        def step(name: str, method: Callable[..., Any], *args: Any, **named: Any) -> Any:
            inner = name in ("load", "store") or name.startswith(("tensor_pointer", "descriptor"))
            return self.recorded(name, lambda: method(*args, **named), args, inner)

        def combining(kind: Any, name: str) -> None:
            def apply(own: Any, given: Any) -> Any:
                tensors = given if isinstance(given, tuple) else (given,)
                called = f"{name} {getattr(getattr(own.combine_fn, 'fn', None), '__name__', '')}"
                return self.recorded(called, lambda: plain(own, given), (*tensors, own.axis))

            plain, kind.apply = kind.apply, apply

        vars(builder).update(
            {n: functools.partial(step, n[7:], getattr(builder, n)) for n in names}
        )
        combining(interpreter.ReduceOps, "reduce")
        combining(interpreter.ScanOps, "scan")
        STATE.tape = self
        try:
            yield
        finally:
            STATE.tape = None
            del interpreter.ReduceOps.apply, interpreter.ScanOps.apply
            for name in names:
                delattr(builder, name)
