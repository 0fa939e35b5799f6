"""The tracer, which Python loads into a traced program at its start.

It shows each aten call to an observer. For `harness trace`, the observer appends a line of JSON to
a log. For `harness check`, it is that of `harness_capture`, which also stores tensors. The tracer
imports nothing of the harness, so the program may run on any Python that has torch. These
environment variables control it:

    HARNESS_TRACE          the path of the log
    HARNESS_TRACE_OPS      patterns for the names of the wanted overloads
    HARNESS_TRACE_INSIDE   overloads whose kernels make wanted calls of their own
    HARNESS_TRACE_FORWARDS if set, the line of a backward op has its forward call too
    HARNESS_CAPTURE        in place of those four, the settings of a capture as JSON
"""

import fnmatch
import functools
import importlib.machinery
import importlib.util
import json
import os
import sys
import threading
from typing import Any

_MAX_STORED_VALUES = 24
_MAX_FORWARD_CALLS = 50_000


def describe(torch: Any, value: Any) -> Any:
    """Return an argument with a dict of facts in place of each tensor."""
    if isinstance(value, list | tuple):
        return [describe(torch, item) for item in value]
    if isinstance(value, torch.UntypedStorage | torch.TypedStorage):  # its text has every byte
        return "a storage"
    if not isinstance(value, torch.Tensor):
        return value
    is_dense = value.layout == torch.strided and not (value.is_meta or value.is_nested)
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or not is_dense:
        return {"shape": [], "dtype": "", "strides": []}
    facts = {
        "shape": list(value.shape),
        "dtype": str(value.dtype),
        "strides": value.stride(),
        "requires_grad": value.requires_grad,
    }
    if value.dtype in (torch.int64, torch.int32):
        facts["max"] = int(value.max()) if value.numel() else 0
        if value.numel() <= _MAX_STORED_VALUES:
            facts["values"] = value.reshape(-1).tolist()
    return facts


@functools.cache
def _is_listed(name: str, variable: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in os.environ[variable].split())


class _Log:
    """The observer that writes a line for each wanted call."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._file = os.open(os.environ["HARNESS_TRACE"], os.O_WRONLY | os.O_APPEND)
        self._forwards: dict[int, Any] = {}  # by the number of their node in autograd's graph
        # Describing an integer tensor waits for the GPU, so it is done only where it is needed.
        self._keeps_forwards = "HARNESS_TRACE_FORWARDS" in os.environ

    def call(self, mode: Any, name: str, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Record a call, and make it. With `mode` entered, the calls inside it are seen too."""
        torch = self._torch
        self._record(name, op, args, kwargs)
        if _is_listed(name, "HARNESS_TRACE_OPS") or types:
            return op(*args, **kwargs)
        # Under `inference_mode`, an op such as `cross_entropy` arrives here whole.
        if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            if torch.is_inference_mode_enabled():
                with mode:
                    return op.decompose(*args, **kwargs)
        elif _is_listed(name, "HARNESS_TRACE_INSIDE"):
            key = torch._C._dispatch_key_for_device(args[0].device.type)
            with mode:
                return op._op_dk(torch._C._dispatch_key_parse(key), *args, **kwargs)
        return op(*args, **kwargs)

    def _record(self, name: str, op: Any, args: Any, kwargs: Any) -> None:
        """Log the call if its op is wanted, linking a backward op to its forward call."""
        torch, is_wanted = self._torch, _is_listed(name, "HARNESS_TRACE_OPS")
        if not (is_wanted or self._keeps_forwards):
            return
        given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
        named = {key: describe(torch, value) for key, value in given.items()}
        entry: dict[str, Any] = {"op": name, "named": named}
        node = torch._C._current_autograd_node()
        if node and "backward" in name:
            entry["forward"] = self._forwards.get(node._sequence_nr())
        elif not node and any(getattr(x, "requires_grad", False) for x in given.values()):
            self._forwards.setdefault(torch.autograd._get_sequence_nr() - 1, entry)
            if len(self._forwards) > _MAX_FORWARD_CALLS:
                del self._forwards[next(iter(self._forwards))]
        if is_wanted:
            os.write(self._file, json.dumps(entry, default=str).encode() + b"\n")


def _start_tracing(torch: Any) -> None:
    """Record the calls of this thread, of each later one, and of their backward passes."""
    if settings := os.environ.get("HARNESS_CAPTURE"):
        observer = importlib.import_module("harness_capture.observer").Capture(json.loads(settings))
    else:
        observer = _Log(torch)
    base = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode

    class Tracer(base):  # type: ignore[misc, valid-type]
        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # otherwise `torch.compile` would run the program's code uncompiled

        def __torch_dispatch__(self, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
            name, kwargs = op.name().removesuffix(".default"), kwargs or {}
            if not name.startswith("aten::"):
                return op(*args, **kwargs)
            return observer.call(self, name, op, types, args, kwargs)

    def enter_in_this_thread(*_: Any) -> None:
        sys.setprofile(None)
        Tracer().__enter__()

    Tracer().__enter__()
    threading.setprofile(enter_in_this_thread)


class _AfterTorch:
    """An import hook that starts tracing as soon as the program has imported torch."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        """Return torch's module spec, changed to start tracing once torch is imported."""
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not cls)
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_hook(module: Any) -> None:
                run(module)
                _start_tracing(module)

            spec.loader.exec_module = run_and_hook
        return spec


def _run_hidden_sitecustomize() -> None:
    """Run the environment's own `sitecustomize`, if it has one."""
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize" and {"HARNESS_TRACE", "HARNESS_CAPTURE"} & os.environ.keys():
    sys.meta_path.insert(0, _AfterTorch)  # type: ignore[arg-type]
    _run_hidden_sitecustomize()
