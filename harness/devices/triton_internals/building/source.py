"""Bundling a kernel and all that it uses into one module that imports nothing but Triton.

Huawei's compiler lives in a venv with no torch, where the kernel's own module cannot be imported.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import triton.language as tl
from triton.runtime import JITFunction

_HEADER = "import collections\nimport triton\nimport triton.language as tl\n"


def _is_tritons(value: Any) -> bool:
    """Return whether a module or a function belongs to Triton or `math`, and so can be imported."""
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(name).split(".")[0] in ("triton", "math")


def _is_python_function(value: Any) -> bool:
    """Return whether this is a plain named function, which a kernel may call at compile time."""
    return inspect.isfunction(value) and value.__name__.isidentifier()


def _decorator_of(function: Any) -> str:
    """Return the decorator line that the function needs in the bundle, or "" if it needs none."""
    if _is_python_function(function):
        return "@tl.core.builtin\n" if tl.core.is_builtin(function) else ""
    return "@triton.jit\n" if isinstance(function, JITFunction) else "@triton.constexpr_function\n"


def _innermost(value: Any) -> Any:
    """Return the JIT function inside any autotuners and heuristics."""
    while not hasattr(value, "src") and hasattr(value, "fn"):
        value = value.fn
    return value


def tuple_literal(like: tuple[Any, ...], items: Iterable[str]) -> str:
    """Return the source of a tuple of `items`. It has the field names of `like`, if any."""
    listed = f"({''.join(f'{item}, ' for item in items)})"
    if fields := getattr(like, "_fields", None):
        return f"collections.namedtuple({type(like).__name__!r}, {fields!r}){listed}"
    return listed


class Bundle:
    """The source of a module, to which each global that a kernel uses is added on demand."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}  # the name in the bundle of each global, by its id
        self._parts: list[str] = []
        self._kept: list[Any] = []  # the globals, kept alive so that their ids stay unique

    @property
    def text(self) -> str:
        return "\n".join([_HEADER, *self._parts])

    def literal(self, value: Any) -> str:
        """Return source code that evaluates to the constant `value`."""
        if isinstance(value, tl.constexpr):
            return self.literal(value.value)
        if isinstance(value, tl.dtype):
            return f"tl.dtype({value.name!r})"
        if isinstance(value, JITFunction) or _is_python_function(value):
            return self.name_of(value, value.__name__)
        if isinstance(value, tuple):
            return tuple_literal(value, map(self.literal, value))
        return f"float('{value}')" if isinstance(value, float) else repr(value)

    def name_of(self, value: Any, wanted_name: str) -> str:
        """Return the bundle's name for a global, and add the global if it is not there yet.

        A new global gets `wanted_name`, with a number after it if that name is taken. A module or a
        function of Triton's is imported, another function is copied, and a constant is assigned.
        """
        if value is tl:
            return "tl"
        if id(value) in self._names:
            return self._names[id(value)]
        self._kept.append(value)
        taken = wanted_name in self._names.values() or wanted_name in ("tl", "collections")
        name = self._names[id(value)] = (
            f"{wanted_name}_{len(self._names)}" if taken else wanted_name
        )
        if isinstance(value, ModuleType):
            self._parts.append(f"import {value.__name__} as {name}\n")
        elif (
            callable(value)
            and not isinstance(value, tl.constexpr | tl.dtype)
            and _is_tritons(value)
        ):
            self._parts.append(f"from {value.__module__} import {value.__name__} as {name}\n")
        elif hasattr(value, "src") or _is_python_function(value):
            self._parts.append(self._function(value, name))
        elif isinstance(value, tl.constexpr | tl.dtype):
            self._parts.append(f"{name} = tl.constexpr({self.literal(value)})\n")
        else:  # a plain global, which the compiler refuses inside a kernel, as on a GPU
            self._parts.append(f"{name} = {self.literal(value)}\n")
        return name

    def function_named(self, name: str) -> Any:
        """Return the user's Python function that the bundle calls `name`, or None."""
        matches = (value for value in self._kept if self._names[id(value)] == name)
        return getattr(next(matches, None), "fn", None)

    def _function(self, function: Any, name: str) -> str:
        """Return a function's source under `name`, and add the globals that it uses."""
        is_plain = _is_python_function(function)
        python = inspect.unwrap(function) if is_plain else function.fn
        tree = ast.parse(textwrap.dedent(inspect.getsource(python)) if is_plain else function.src)
        definition = tree.body[0]
        assert isinstance(definition, ast.FunctionDef)
        code = python.__code__
        scope = {**python.__globals__, **inspect.getclosurevars(python).nonlocals}
        local = {*code.co_varnames, *code.co_cellvars}
        bundle = self

        class Rename(ast.NodeTransformer):
            """Replaces each global in the function by its name in the bundle."""

            def visit_Name(self, node: ast.Name) -> ast.AST:
                if node.id in local or node.id not in scope:
                    return node
                value = _innermost(scope[node.id])
                if "constexpr" in str(scope.get("__annotations__", {}).get(node.id)):
                    value = tl.constexpr(value)  # as older versions of Triton treat it
                return ast.Name(bundle.name_of(value, node.id), node.ctx)

            def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
                """Replace `module.member` of a user's module by the member's bundled name."""
                first, *path = ast.unparse(node).split(".")
                is_dotted_name = all(part.isidentifier() for part in path)
                value = scope.get(first) if is_dotted_name and first not in local else None
                while path and isinstance(value, ModuleType) and not _is_tritons(value):
                    value = getattr(value, last := path.pop(0))
                    if not isinstance(value, ModuleType) or _is_tritons(value):
                        # The compiler takes these for constants when they are read from a module.
                        is_constant = isinstance(value, int | float | str) or (
                            _is_python_function(value) and not _is_tritons(value)
                        )
                        root = bundle.name_of(
                            tl.constexpr(value) if is_constant else _innermost(value), last
                        )
                        return ast.parse(".".join([root, *path]), mode="eval").body
                return self.generic_visit(node)

        definition.name, definition.returns, definition.decorator_list = name, None, []
        return _decorator_of(function) + ast.unparse(Rename().visit(tree)) + "\n"


@functools.cache
def bundle_of(kernel: JITFunction, *functions: JITFunction) -> tuple[str, Bundle]:
    """Return the kernel's name and its bundle, with the `functions` that are its arguments."""
    bundle = Bundle()
    name = bundle.name_of(kernel, kernel.__name__)
    for function in functions:
        bundle.literal(function)
    return name, bundle
