"""The specs and implementations that a worker has imported, and the function for each op.

An implementation may offer an op in four ways. The first that applies is used:

1. as an aten kernel, which it registers or lists (see `binding.py`);
2. through the spec's `function=`;
3. as a function of its module, under the name that the settings map the op to, the op's own name,
   or an alias;
4. for an op whose calls were captured from a user's program, as whatever that program called.
"""

import contextlib
import dataclasses
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..devices.emulation.gaps import is_gap_in_the_fake_device
from ..devices.vendors.adapters import Adapter
from ..frontends.captured.folder import with_captured_calls
from ..frontends.captured.function import CapturedSpec
from ..frontends.loading import load_specs, specs_in
from ..judging.checks.calls import FunctionUnderTest
from ..judging.oracles.oracle import Tolerance
from ..model.case import ATEN
from ..model.errors import HarnessError
from ..model.settings import DEFAULT_IMPL
from ..project import implementations
from ..project.implementations import COMPILED_ATEN, Implementation
from ..workers.events import Event
from ..workers.serving import describe_with_line
from ..workers.setup import Setup
from . import binding
from .imports import unloading_users_modules
from .requests import Offer


class LoadedCode:
    """Imports the specs and the implementations of `setup`. `impl` is an implementation's name.

    Parameters:
        watched: Returns the context in which to run an implementation's code, so that a hang is
            blamed on it. It is passed `Event.IMPORTING` for an import, and nothing for a call.

    Attributes:
        specs: Each op's spec, by the op's name.
        modules: Each implementation's module, by the implementation's name.
        aten_kernels: The implementations' aten kernels by overload, if the user chose aten ops.
    """

    def __init__(
        self,
        setup: Setup,
        adapter: Adapter,
        watched: Callable[..., contextlib.AbstractContextManager[None]],
    ) -> None:
        self._setup, self._adapter, self._watched = setup, adapter, watched
        self.aten_kernels: binding.Kernels = {}
        if setup.catalogue:
            self.aten_kernels = binding.intercept_registrations(adapter.device.type)
        # The base is the older version, with `--against` or in a bisection.
        has_base_version = any(impl.is_base for impl in setup.implementations)
        with unloading_users_modules() if has_base_version else contextlib.nullcontext():
            self.specs = load_specs(setup.spec_files)
        if setup.captured:
            self.specs = with_captured_calls(
                self.specs, Path(setup.captured), setup.most_elements, setup.shares_tensors
            )
        for op, signatures in setup.inferred.items():  # the command's process has inferred them
            self.specs[op].adopt(signatures)
        self.modules: dict[str, Any] = {}
        self._functions: dict[tuple[str, str], Callable[..., Any]] = {}
        # With `--impl aten`, the reference is itself the implementation.
        self._reference_impls = {impl.name for impl in setup.implementations if impl.is_aten}
        for implementation in setup.implementations:
            self._load(implementation)

    def _load(self, implementation: Implementation) -> None:
        """Import an implementation, and collect the aten kernels that it registers."""
        name = implementation.name
        try:
            with self._watched(Event.IMPORTING):
                module = self.modules[name] = implementations.load(implementation)
                if self._setup.catalogue:
                    self.aten_kernels |= binding.kernels_offered(implementation, module)
        except HarnessError as error:
            raise HarnessError(f"{name}: {error}") from error
        except BaseException as error:
            message = f"cannot import {name}: {describe_with_line(error)}"
            if not self._adapter.on_gpu and is_gap_in_the_fake_device(error):
                message += ". That is a limit of the fake device; check it on a GPU"
            raise HarnessError(message) from error

    def offer(self, impl: str) -> Offer:
        """Return the ops that an implementation provides, and the support that it declares."""
        ops = (*self.specs, *self._setup.catalogue)
        provided = [op for op in ops if self.function_name(impl, op)]
        for op in provided:  # so that a wrong name is reported once, and before any case
            if op in self.specs and self.specs[op].function:
                self._import_function(op, self._spec_function(impl, op))
        # The names that the settings map ops to are meant for the user's own implementation.
        is_built_in = impl in (DEFAULT_IMPL, COMPILED_ATEN, *self._reference_impls)
        mapped_names = {} if is_built_in or self._setup.captured else self._setup.names
        # These ops are mapped to a function that the module lacks.
        absent = [op for op, name in mapped_names.items() if self.function_name(impl, op) != name]
        module = self.modules[impl]
        functions = [name for name, member in vars(module).items() if callable(member)]
        supports = getattr(module, "SUPPORTS", {})
        return Offer(provided, absent, supports, functions, sorted(self.aten_kernels))

    def under_test(
        self, impl: str, op: str, tolerance: Tolerance = Tolerance()
    ) -> FunctionUnderTest:
        """Return the function of `impl` for `op`, with all that is needed to call and judge it."""
        tolerance = dataclasses.replace(tolerance, is_reference=impl in self._reference_impls)
        return FunctionUnderTest(
            self.specs[op],
            self._function(impl, op),
            self._adapter,
            tolerance,
            self._watched,
            # 1 makes each autotuner use its first config, and 0 leaves the choice to it.
            default_config=1 if op in self._setup.one_config_ops else 0,
        )

    def function_name(self, impl: str, op: str) -> str | None:
        """Return the name under which `impl` provides `op`, or None if it does not.

        That is the op's own name unless the function is found in the module under another.
        """
        if impl == COMPILED_ATEN or impl in self._reference_impls or op in self.aten_kernels:
            return op
        if self._spec_function(impl, op):
            return op
        mapped_name = self._setup.names.get(op) if impl != DEFAULT_IMPL else None
        for name in filter(None, [mapped_name, op, *self.specs[op].aliases]):
            if callable(getattr(self.modules[impl], name, None)):
                return name
        if isinstance(self.specs[op], CapturedSpec):  # see `_function_used_by_program`
            return mapped_name or op
        return None

    def _function(self, impl: str, op: str) -> Callable[..., Any]:
        """Return the function of `impl` for `op`, adapted to take the spec's arguments."""
        spec = self.specs[op]
        if impl == COMPILED_ATEN:
            # Past a few shapes torch.compile quietly runs eager code, so each case starts afresh.
            torch._dynamo.reset_code_caches()
            return torch.compile(spec.for_compiler(), dynamic=False)
        if impl in self._reference_impls:
            # A captured aten op's reference may be a stand-in. `for_compiler` gives the op itself.
            is_captured_aten_op = isinstance(spec, CapturedSpec) and op.startswith(ATEN)
            return spec.for_compiler() if is_captured_aten_op else spec.reference
        if (impl, op) not in self._functions:
            offered = (
                self.aten_kernels.get(op)
                or self._import_function(op, self._spec_function(impl, op))
                or getattr(self.modules[impl], self.function_name(impl, op) or op, None)
                or self._function_used_by_program(op)
            )
            try:
                self._functions[impl, op] = spec.adapt(offered)
            except HarnessError:
                raise
            except Exception as error:
                raise HarnessError(
                    f"cannot build {op} of {impl}: {describe_with_line(error)}"
                ) from error
        return self._functions[impl, op]

    def _function_used_by_program(self, op: str) -> Any:
        """Return the function for a captured op that the implementation does not itself offer.

        A library may have registered it in some way of its own. The capture has then seen its name,
        as "module:function". Any other op is computed by its spec's function, or else by aten.
        """
        spec, captured_name = self.specs[op], self._setup.names.get(op, "")
        function = captured_name if ":" in captured_name else spec.function
        return self._import_function(op, function) if function else spec.for_compiler()

    def _spec_function(self, impl: str, op: str) -> Any:
        """Return the spec's `function=`, which is a callable or a dotted name, if `impl` has it.

        `impl` has it if it is the spec's own file, or the package that the name starts with.
        Otherwise return None.
        """
        if not (function := self.specs[op].function):
            return None
        module = self.modules[impl]
        in_own_file = next((spec.function for spec in specs_in(module) if spec.name == op), None)
        is_inside = isinstance(function, str) and function.startswith(f"{module.__name__}.")
        return in_own_file or (function if is_inside else None)

    def _import_function(self, op: str, function: Any) -> Any:
        """Import `function` if it is a dotted name. A callable or None is returned as it is."""
        if not isinstance(function, str):
            return function
        try:
            with self._watched(Event.IMPORTING):
                return pkgutil.resolve_name(function)
        except (Exception, SystemExit) as error:
            cause = describe_with_line(error)
            raise HarnessError(
                f"cannot import {function}, the function of {op}: {cause}"
            ) from error
