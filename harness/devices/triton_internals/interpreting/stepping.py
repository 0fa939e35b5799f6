"""Running kernels a statement at a time, so that a run with one edit can skip most of its work.

An edit is a trial change to one statement, made to find the line with a bug. The first run has no
edit, and notes what each statement read and what it gave, as a `Step`. In a later run, a statement
that reads the same values gives the same ones, and so only those that an edit affects are run
again. Values are compared by their digests, which are small keys such as hashes.

The first run is the one in which `KernelTrace.current` is set, which lists every operation that the
interpreter does. A helper is a `@triton.jit` function that a kernel calls.
"""

import ast
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from .kernel_trace import KernelTrace, Operation, TooLongError
from .overrides import Overrides
from .statements import VALUE, Code, Source, Statement

Scope = dict[str, Any]  # variables, by name
Span = tuple[int, int]  # the first and the end address of a storage


class Replacement(NamedTuple):
    """An edit: code to run in place of a statement or, if `is_addition`, after it and its block."""

    statement: Statement
    code: Code
    is_addition: bool = False


class Step(NamedTuple):
    """What one statement did in the first run, for certain values of the variables it reads."""

    values: Scope  # the variables that it assigned
    digests: dict[str, Any]  # the digests of those variables
    loaded: frozenset[Span]  # the storages that it loaded from
    stores: list[Operation]  # its stores, which are repeated when the step is reused
    callees: frozenset[Callable[..., Any]]  # the helpers that it called


Steps = dict[tuple[Any, ...], Step]  # those of one program, by statement and the digests it reads


class RepeatedRunError(BaseException):
    """Ends a run whose edit has given exactly the values that an earlier edit's whole run gave."""


def _is_tensor(value: Any) -> bool:
    return type(getattr(value, "handle", None)).__name__ == "TensorHandle"


def _is_hashed_by_value(value: Any) -> bool:
    """Return whether a value's digest depends only on what it holds."""
    return _is_tensor(value) or type(value) in (int, float, bool, str)


def _digest(value: Any) -> Any:
    """Return a small key that is the same for equal values. Other objects stand for themselves."""
    if _is_tensor(value):
        return hash((value.dtype.name, value.handle.data.shape, value.handle.data.tobytes()))
    if type(value) is tuple:
        return tuple(map(_digest, value))
    return repr(value) if _is_hashed_by_value(value) else id(value)


class Stepper:
    """Runs the functions of `sources` in place of the interpreter's own versions.

    Attributes:
        replacement: The edit to run with, if any.
        steps: The first run's steps in the program that is running.
        storages: The storages of the launch that is running.
        stale_storages: The storages whose contents may not be those that the first run loaded.
        max_steps: A run raises TooLongError after this many statements.
        edit_digests: The digests of the values that the edit has given so far in this run.
        known_edit_digests: The final `edit_digests` of each earlier run that edited the same
            statement.
        statements_run: The first run adds each statement to this set.
        overrides: Puts this class's versions of the functions in place of the interpreter's.
        scopes: For each statement that ran in the first run, the variables as it first saw them.
        scopes_after: For each such statement, the variables after it first ran.
        operations: For each such statement, its operations in the trace, with those of its helpers.
        on_program: The first run calls this with the kernel and its arguments as a program starts.
    """

    def __init__(self, sources: Sequence[Source], replacement: Replacement | None = None) -> None:
        self.replacement = replacement
        self.steps: Steps = {}
        self.storages: Sequence[Span] = ()
        self.stale_storages: Collection[Span] = ()
        self.max_steps = math.inf
        self.steps_taken = 0
        self.edit_digests: tuple[Any, ...] = ()
        self.known_edit_digests: Collection[tuple[Any, ...]] = ()
        self.statements_run: set[Statement] = set()
        self.scopes: dict[Statement, Scope] = {}
        self.scopes_after: dict[Statement, Scope] = {}
        self.operations: dict[Statement, list[Operation]] = {}
        self.on_program: Callable[[Source, Scope], None] = lambda source, arguments: None
        self._calls: list[Callable[..., Any]] = []  # each call of a function in the first run
        self._depth = 0
        functions = {x.function: x.calling(functools.partial(self.call, x)) for x in sources}
        self.overrides = Overrides(functions)

    def call(self, source: Source, arguments: Scope) -> Any:
        """Run one program of a kernel, or one call of a helper."""
        if KernelTrace.current:
            self._calls.append(source.function)
            if not self._depth:
                self.on_program(source, arguments)
        self._depth += 1
        try:
            scope = source.function.__globals__ | arguments
            returned = self._run_block(source.body, scope, dict.fromkeys(arguments))
        finally:
            self._depth -= 1
        return returned[0] if returned else None

    def _run_block(self, block: Sequence[Statement], scope: Scope, digests: Scope) -> Any:
        """Run statements. Return None, or the value in a tuple if one of them is a `return`."""
        for statement in block:
            value, node_type = self._run(statement, scope, digests), type(statement.node)
            returned = None
            if node_type is ast.Return:
                returned = value
            elif node_type is ast.If:
                branch = statement.body if value else statement.orelse
                returned = self._run_block(branch, scope, digests)
            elif node_type is ast.For:
                name = vars(statement.node)["target"].id
                for scope[name] in value:
                    digests[name] = None
                    self._run_block(statement.body, scope, digests)
            elif node_type is ast.While:
                while value:
                    self._run_block(statement.body, scope, digests)
                    value = self._run(statement, scope, digests)
            if returned:
                return returned
            if KernelTrace.current and statement not in self.scopes_after:
                self.scopes_after[statement] = {x: scope[x] for x in digests if x in scope}
            if (
                (edited := self.replacement)
                and edited.statement is statement
                and edited.is_addition
            ):
                self._run_edit(edited.code, scope, digests)
        return None

    def _run(self, statement: Statement, scope: Scope, digests: Scope) -> Any:
        """Run one statement, or reuse its step from the first run if its inputs are the same.

        Return an `if`'s or a `while`'s condition, a `for`'s iterable, a `return`'s value in a
        tuple, and otherwise None. The statement's code leaves that in `scope[VALUE]`. `digests` has
        None for each variable whose digest is not yet computed.
        """
        self.steps_taken += 1
        if self.steps_taken > self.max_steps:
            raise TooLongError
        edited, code = self.replacement, statement.code
        if edited and edited.statement is statement and not edited.is_addition:
            return self._run_edit(edited.code, scope, digests)
        for name in code.reads if self.steps or KernelTrace.current else ():
            if digests.get(name, 0) is None:
                digests[name] = _digest(scope[name])
        key = (id(code), *map(digests.get, code.reads))
        if KernelTrace.current:
            self._run_and_record(statement, key, scope, digests, KernelTrace.current.operations)
        elif (
            (step := self.steps.get(key))
            and step.loaded.isdisjoint(self.stale_storages)
            and not (edited and edited.statement.function in step.callees)
        ):
            scope.update(step.values)
            digests.update(step.digests)
            for store in step.stores:
                store.repeat()
        else:
            exec(code.compiled, scope)
            digests.update(dict.fromkeys(code.writes))
        return scope.pop(VALUE, None)

    def _run_edit(self, code: Code, scope: Scope, digests: Scope) -> Any:
        """Run the edit's code, add its values to `edit_digests`, and return as `_run` does.

        Raise RepeatedRunError if an earlier run gave the same values, since this would end alike.
        """
        exec(code.compiled, scope)
        values = {name: scope[name] for name in code.writes if name in scope}
        new_digests = {name: _digest(value) for name, value in values.items()}
        digests.update(new_digests)
        is_comparable = values and all(map(_is_hashed_by_value, values.values()))
        self.edit_digests += (tuple(new_digests.items()) if is_comparable else object(),)
        if self.edit_digests in self.known_edit_digests:
            raise RepeatedRunError
        return scope.pop(VALUE, None)

    def _run_and_record(
        self, statement: Statement, key: Any, scope: Scope, digests: Scope, traced: list[Operation]
    ) -> None:
        """Run a statement in the first run, and keep what it did as a `Step` in `steps[key]`.

        A step is not kept for an atomic or a `for`, which must run again each time. `traced` is the
        trace's list of operations, which grows while the statement runs.
        """
        self.statements_run.add(statement)
        if statement not in self.scopes:
            self.scopes[statement] = {name: scope[name] for name in digests if name in scope}
        first_operation, first_call = len(traced), len(self._calls)
        exec(statement.code.compiled, scope)
        operations = traced[first_operation:]
        self.operations.setdefault(statement, []).extend(operations)
        values = {name: scope[name] for name in statement.code.writes if name in scope}
        new_digests = {name: _digest(value) for name, value in values.items()}
        digests.update(new_digests)
        is_atomic = any("atomic" in x.name for x in operations)
        if not (is_atomic or isinstance(statement.node, ast.For)):
            stores = [x for x in operations if x.name == "masked_store"]
            loads = [x.inputs[0].data for x in operations if x.name == "masked_load"]
            loaded = frozenset(
                span for addresses in loads for span in self._storages_reached(addresses)
            )
            self.steps[key] = Step(
                values, new_digests, loaded, stores, frozenset(self._calls[first_call:])
            )

    def _storages_reached(self, addresses: np.ndarray) -> list[Span]:
        """Return the storages that overlap the range from the lowest address to the highest."""
        low, high = int(addresses.min()), int(addresses.max())
        return [(first, end) for first, end in self.storages if first <= high and low < end]
