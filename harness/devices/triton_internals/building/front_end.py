"""Putting a launch through Triton's front end, which checks types and shapes, on Triton 3.0 on.

A process that interprets kernels can no longer compile them. So this file is also run as a script,
by this Python or by that of Huawei's venv, and then answers one launch a line. For that reason it
imports nothing from the harness.

A launch arrives as a dict of the fields of `launch.Launch`. Its source is a bundle: one module that
holds the kernel and its helpers, the `@triton.jit` functions that it calls. The answer is a dict of
the fields of `launch.Built`. It is empty if the launch compiles, has `error` if the compiler
refuses it, and has `unasked` if something else failed first.
"""

import ast
import functools
import gc
import hashlib
import inspect
import json
import linecache
import os
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.code_generator import CodeGenerator
from triton.compiler.compiler import ASTSource, make_backend
from triton.compiler.errors import CompilationError
from triton.runtime import JITFunction

_INVALID = "its operations do not fit their operands, as when a block is the condition of an `if`"


@functools.cache
def _load(source: str) -> dict[str, Any]:
    """Execute the source of a bundle as a new module, and return its globals."""
    name = f"kernels_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    module = sys.modules[name] = ModuleType(name)
    file = module.__file__ = f"{name}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)  # Triton reads it
    exec(compile(source, file, "exec"), vars(module))
    return vars(module)


def _move_constants_out(arg_type: Any, path: tuple[int, ...], constants: dict[Any, Any]) -> Any:
    """Return a tuple's type with "constexpr" for each constant, which is added to `constants`.

    Its key there is its `path`: the parameter's index, and then its index in each nested tuple.
    """
    if isinstance(arg_type, str):
        return arg_type
    if not isinstance(arg_type, tuple):
        constants[path] = arg_type.value
        return "constexpr"
    items = [_move_constants_out(item, (*path, n), constants) for n, item in enumerate(arg_type)]
    return getattr(arg_type, "_make", tuple)(items)  # a named tuple keeps its fields


def compiler_input_for(launch: dict[str, Any]) -> ASTSource:
    """Return the input of Triton's compiler for the fields of a `Launch`."""
    scope = _load(launch["source"])
    kernel, types = scope[launch["kernel"]], dict(launch["signature"])
    constants = {name: eval(text, scope) for name, text in launch["constants"]}
    if "constexprs" not in inspect.signature(ASTSource).parameters:  # before Triton 3.3
        return ASTSource(kernel, {n: re.sub("u1$", "i1", t) for n, t in types.items()}, constants)
    signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
    for index, (name, arg_type) in enumerate(signature.items()):
        if arg_type.endswith(")"):  # the source of a tuple
            signature[name] = _move_constants_out(eval(arg_type, scope), (index,), constants)
    # `divisible` names the arguments that Triton would specialise as multiples of 16.
    attrs = {(kernel.arg_names.index(n),): [["tt.divisibility", 16]] for n in launch["divisible"]}
    return ASTSource(kernel, signature, constants, attrs)


def _call_with_accepted(function: Callable[..., Any], **offered: Any) -> Any:
    """Call `function` with those of the `offered` arguments that this Triton's version takes."""
    return function(*(offered[name] for name in inspect.signature(function).parameters))


def to_ir(source: ASTSource, target: GPUTarget, backend: Any, options: Any, context: Any) -> Any:
    """Run the front end, and return the module of Triton IR."""
    ir.load_dialects(context)
    backend.load_dialects(context)
    hooks = _call_with_accepted(backend.get_codegen_implementation, options=options)
    modules = backend.get_module_map() if hasattr(backend, "get_module_map") else {}
    parts = {"codegen_fns": hooks, "module_map": modules, "context": context}
    return _call_with_accepted(source.make_ir, target=target, options=options, **parts)


def _root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _is_static_assert(error: BaseException) -> bool:
    return type(_root_cause(error)).__name__ == "CompileTimeAssertionFailure"


def cause_of(error: BaseException) -> str:
    """Return the root cause of a compiler's error on one line, without the kernel's source."""
    root = _root_cause(error)
    message = getattr(root, "error_message", None)
    if _is_static_assert(error):
        message = f"static_assert fails: {message or ''}"
    return " ".join((message or f"{type(root).__name__}: {root}").split())[:300]


def _statement_of(error: BaseException, bundle: str) -> tuple[str, int] | None:
    """Return the function and the index of the innermost refused statement, or None if unknown.

    The index counts statements in the order of `ast.walk`. It is used because the bundle's line
    numbers differ from those of the user's file.
    """
    inner = error.__cause__ and _statement_of(error.__cause__, bundle)
    source, line = getattr(error, "src", None), getattr(getattr(error, "node", None), "lineno", 0)
    if inner or not (source and line and source in bundle):
        return inner or None
    statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    enclosing = [
        index for index, n in enumerate(statements) if n.lineno <= line <= (n.end_lineno or 0)
    ]
    return (getattr(statements[0], "name", ""), enclosing[-1]) if enclosing else None


@functools.cache
def _backend_of(target: GPUTarget, warps: int) -> tuple[Any, Any]:
    backend = make_backend(target)
    # Overflow checks are a tenth of the work, and report only in debug mode.
    return backend, backend.parse_options({"num_warps": warps, "sanitize_overflow": False})


def _speed_up_front_end() -> None:
    """Parse each helper's source only once, and collect garbage less often."""
    parse = JITFunction.parse

    def parse_once(self: Any) -> Any:
        if "_tree" not in vars(self):
            self._tree = parse(self)
        return self._tree

    JITFunction.parse = parse_once
    gc.freeze()
    gc.set_threshold(200_000)


class _AcceptedHelpers:
    """Patches Triton to skip the body of a helper that has compiled for the same argument types.

    Helpers are most of the front end's work, and a kernel's launches have most of them in common.
    """

    def __init__(self) -> None:
        self._accepted: dict[str, Any] = {}  # what each returns, by its name and argument types
        self._new: dict[str, Any] = {}
        define = CodeGenerator.visit_FunctionDef

        def define_or_declare(generator: Any, node: ast.FunctionDef) -> None:
            """Compile a helper's body, or only declare it if it has compiled for these types."""
            prototype, builder = generator.prototype, generator.builder
            if generator.is_kernel or not hasattr(prototype, "serialize"):  # before Triton 3.3
                return define(generator, node)
            key = f"{generator.function_name}{[str(arg_type) for arg_type in prototype.arg_types]}"
            # `generator.fn` is set for a nested `def`, which Triton must see in order to refuse.
            if key not in self._accepted or generator.fn:
                define(generator, node)
                self._new[key] = generator.ret_type, prototype.ret_types
                return None
            generator.ret_type, prototype.ret_types = self._accepted[key]
            signature = (generator.function_name, prototype.serialize(builder), "private", False)
            declared = builder.get_or_insert_function(generator.module, *signature)
            return generator.module.push_back(declared)

        CodeGenerator.visit_FunctionDef = define_or_declare

    def refusal(self, launch: dict[str, Any]) -> dict[str, Any]:
        """Return the answer for a launch, which is empty if it compiles.

        If it fails while helpers are being skipped, it is tried again with every helper compiled.
        """
        self._new.clear()
        if not (refusal := _refusal(launch)):
            self._accepted |= self._new
        elif self._accepted:
            self._accepted.clear()
            return self.refusal(launch)
        return refusal


def _refusal(launch: dict[str, Any]) -> dict[str, Any]:
    """Run the front end on a launch, and return the answer, which is empty if it compiles.

    Only the compiler's own errors count as `error`. Any other exception is given as `unasked`.
    """
    try:
        target = GPUTarget(*launch["target"])
        backend, options = _backend_of(target, launch["warps"])
        source = compiler_input_for(launch)
    except Exception as error:
        return {"unasked": cause_of(error)}
    try:
        module = to_ir(source, target, backend, options, ir.context())
        is_valid = module.verify() if hasattr(module, "verify") else True
    except CompilationError as error:
        cause = cause_of(error)
        return {
            "error": cause,
            "statement": _statement_of(error, launch["source"]),
            "is_static_assert": _is_static_assert(error),
            # Triton may keep only the text of the original error.
            "is_missing_name": cause.startswith("AttributeError") and "module" in cause,
        }
    except Exception as error:
        if "error encountered during parsing" not in str(error):  # how Triton says "not valid"
            return {"unasked": cause_of(error)}
        is_valid = False
    return {} if is_valid else {"error": _INVALID}


def serve(answer: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Read one launch as JSON from each line of the input, and print `answer(launch)` for it."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the compiler prints must not mix with the answers
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    _speed_up_front_end()
    serve(_AcceptedHelpers().refusal)
