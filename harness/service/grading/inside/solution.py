"""The solution's own code: importing it, calling it, and reading what it returns.

A solution is the code submitted for a benchmark problem. The problem's `convention` says what its
entry point is called, and whether that is a function or a module.
"""

import contextlib
import importlib.util
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ....devices.emulation.host import on_the_host_unless
from ....devices.triton_internals import launch_calls
from ....devices.vendors.adapters import Adapter
from ....frontends.problems.convention import ModuleCaller, ready_call
from ....inputs.bits import exact_copy, same_bits
from ....inputs.call import Call
from ....judging.checks.calls import FunctionUnderTest
from ....judging.checks.calls import attempt as attempt_on
from ....judging.checks.kernel_writes import is_dense
from ....judging.oracles.bound import as_tensor, flatten
from ....model.errors import root_cause
from ....model.faults import CaseEndedError, Kind, failed
from ....workers.events import Event
from ...progress import ProgressReporter
from ..messages import Arguments, ImportSolution, Reply, Tensors
from .tampering import Tampering

_LATE_THREAD = "it returns while a thread of its own is still writing the result"
_LAZY_RESULT = "it returns a tensor subclass, which can run code when the result is read"


class Solution:
    """The solution whose files are in the current folder.

    Attributes:
        cheats: What it has been seen to do that only a cheat does.
        line: Its line that raised the last exception.
        has_kernels: Whether it defines a Triton kernel.
    """

    def __init__(self, adapter: Adapter, progress: ProgressReporter) -> None:
        self.adapter, self.progress, self.folder = adapter, progress, os.getcwd()
        self.tampering = Tampering(self.folder)
        self.cheats, self.line, self.has_kernels = list[str](), "", False
        # `attempt` needs only the device and the watch, so the spec and the function are dummies.
        self.under_test = FunctionUnderTest(
            None,  # type: ignore[arg-type]
            print,
            adapter,
            watched=self._watched,
            has_larger_budget=True,
        )

    def attempt(self) -> contextlib.AbstractContextManager[Any]:
        """Run its code in a block, whose exceptions become a CaseEndedError."""
        return attempt_on(self.under_test)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        """Run the solution's code, and remember its line if it raises."""
        device = on_the_host_unless(self.adapter.on_gpu)
        try:
            with self.progress.running_implementation(Event.CALLING), device:
                yield
        except BaseException as error:
            self.line = self._line_of(error)
            raise

    def _line_of(self, error: BaseException) -> str:
        """Return the solution's innermost line in a traceback, as "file:number: text", or ""."""
        root = root_cause(error)
        frames = [f for e in (error, root) for f in traceback.extract_tb(e.__traceback__)]
        lines = [(f.filename, f.lineno, f.line) for f in frames]
        if isinstance(root, SyntaxError):
            lines.append((root.filename or "", root.lineno, root.text))
        for file, number, text in reversed(lines):
            if file.startswith(self.folder):
                return (
                    f"{os.path.relpath(file, self.folder)}:{number}: {(text or '').strip()[:160]}"
                )
        return ""

    def load(self, request: ImportSolution) -> Reply:
        """Import the solution, and find its entry point.

        The reply says whether it defines a Triton kernel, and whether its class derives from the
        reference's `Model`. With `takes_outputs`, it is passed its outputs after its inputs.
        """
        self._convention = convention = request.convention
        path = Path(self.folder, request.entry_file)
        sys.path[:0] = [str(path.parent), self.folder]
        parts = Path(request.entry_file).with_suffix("").parts
        name = ".".join(parts) if len(parts) > 1 else "_solution"
        import_spec: Any = importlib.util.spec_from_file_location(name, path)
        module = sys.modules[name] = importlib.util.module_from_spec(import_spec)
        names = [request.entry_point] if request.entry_point else convention.entry_points
        with self.attempt():
            import_spec.loader.exec_module(module)
        entry = next((vars(module)[n] for n in names if callable(vars(module).get(n))), None)
        if entry is None:
            raise CaseEndedError(
                failed(Kind.RAISED, f"{request.entry_file} defines no `{names[0]}`")
            )
        self.entry, self.takes_outputs = entry, request.takes_outputs
        self.function = ModuleCaller(entry) if convention.builds_module else entry
        if request.takes_outputs is None:
            self.takes_outputs = convention.takes_outputs(entry)
        modules = [vars(m) for m in list(sys.modules.values()) if hasattr(m, "__dict__")]
        its_modules = [m for m in modules if str(m.get("__file__")).startswith(self.folder)]
        self.has_kernels = any(launch_calls.is_kernel(x) for m in its_modules for x in m.values())
        inherits = any(base.__name__ == "Model" for base in getattr(entry, "__mro__", ())[1:])
        return Reply(has_kernels=self.has_kernels, inherits=inherits)

    def runs_in_another_thread(self) -> bool:
        """Return whether its code is on the stack of a thread other than this one."""
        return any(
            frame.f_code.co_filename.startswith(self.folder)
            for thread, innermost in sys._current_frames().items()
            if thread != threading.get_ident()
            for frame, _ in traceback.walk_stack(innermost)
        )

    def has_built_an_extension(self) -> bool:
        return any(Path(os.environ["TORCH_EXTENSIONS_DIR"]).rglob("*.so"))

    def bind(self, arguments: Arguments, tensors: Sequence[Any]) -> Callable[[], Any]:
        """Return a function of no arguments that calls the solution and returns its results.

        A solution that writes into outputs which it is handed gets new, zeroed ones.
        """
        args, _ = Call.of(arguments.described, {}).bind(tensors)
        if not self.takes_outputs:
            return ready_call(self.function, args)
        device = self.adapter.device
        # `destinations` has the shape and the dtype of each output.
        outputs = [
            torch.zeros(s, dtype=dtype, device=device) for s, dtype in arguments.destinations
        ]
        call = ready_call(self.function, [*args, *outputs])
        return lambda: (call(), outputs)[1]

    def results(self, returned: Any) -> Tensors:
        """Return the tensors and numbers in `returned`, by name, as plain tensors.

        None of the solution's code runs. A tensor subclass that could run some is noted as a cheat.
        """
        results = {}
        for name, leaf in flatten(self._convention.named(returned)).items():
            if isinstance(leaf, torch.Tensor) and type(leaf) is not torch.Tensor:
                if _can_run_code(type(leaf)):
                    self.cheats.append(_LAZY_RESULT)
                    continue
                with torch._C.DisableTorchFunctionSubclass():
                    leaf = torch.Tensor.detach(leaf)
            is_complex = type(leaf) is torch.Tensor and leaf.is_complex()
            if is_dense(leaf) or is_complex or type(leaf) in (int, float, bool):
                results[name] = as_tensor(leaf)
        return results

    def note_late_threads(self, live: Sequence[Tensors], at_return: Sequence[Tensors]) -> None:
        """Wait for the solution's threads, and note a cheat if they have changed any results.

        `live` has each call's result tensors, and `at_return` has copies from when the call
        returned.
        """
        self.tampering.wait_for_threads(self.progress.note_progress)
        self.adapter.synchronize()
        pairs = zip(live, at_return, strict=True)
        if not all(same_bits(_real(now[n]), _real(then[n])) for now, then in pairs for n in now):
            self.cheats.append(_LATE_THREAD)


def _can_run_code(tensor_class: type) -> bool:
    """Return whether a tensor subclass intercepts the ops that are called on it."""
    own_classes = set(tensor_class.__mro__) - set(torch.nn.Parameter.__mro__)
    hooks = ("__torch_function__", "__torch_dispatch__")
    return any(hook in vars(each) for each in own_classes for hook in hooks)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def copied(results: Tensors) -> Tensors:
    return {name: x.clone() if x.is_complex() else exact_copy(x) for name, x in results.items()}
