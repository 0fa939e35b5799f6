"""Loaded into a traced program at its start: appends a line for each call of one of the ops.

It imports nothing of the harness, so the program may run on any Python that has torch.
"""

import fnmatch
import functools
import importlib.machinery
import importlib.util
import json
import os
import sys
import threading
import warnings
from typing import Any

_OPS = {
    "_log_softmax": "log_softmax",
    "_log_softmax_backward_data": "log_softmax_backward",
    "_safe_softmax": "safe_softmax",
    "logsumexp": "logsumexp",
    "prod": "prod",
    "prod.dim_int": "prod_dim",
    "exponential_": "exponential_",
}
_MOST_LISTED, _MOST_FORWARDS = 24, 50_000
_kept: list[Any] = []


def _recorder(torch: Any, name: str, log: int) -> Any:
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    names = [argument.name for argument in op._schema.arguments]

    def record(args: Any, kwargs: Any) -> None:
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        tensors = [value for value in given.values() if isinstance(value, torch.Tensor)]
        call = {k: v for k, v in given.items() if isinstance(v, int | float | list | torch.dtype)}
        first = {"op": _OPS[name], "shape": tensors[0].shape, "dtype": tensors[0].dtype}
        entry = {**first, "strides": [tensor.stride() for tensor in tensors], "arguments": call}
        os.write(log, json.dumps(entry, default=str).encode() + b"\n")

    return op, record


def _watch(record: Any) -> None:
    """Each call that the program's threads and their backward passes make, but none inside one."""

    class Mode(importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
            record(op, args, kwargs or {})
            return op(*args, **(kwargs or {}))

    def enter(*_: Any) -> None:
        sys.setprofile(None)
        _kept.append(Mode().__enter__())

    _kept.append(Mode().__enter__())
    threading.setprofile(enter)


def _catalogue_recorder(torch: Any, patterns: list[str], log: int) -> Any:
    forwards: dict[int, Any] = {}  # by the number of their node in autograd's graph

    @functools.cache
    def wanted(name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

    def described(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return list(map(described, x))
        if isinstance(x, torch.UntypedStorage | torch.TypedStorage):  # its text has every byte
            return "a storage"
        if not isinstance(x, torch.Tensor):
            return x
        if (
            type(x) not in (torch.Tensor, torch.nn.Parameter)
            or x.layout != torch.strided
            or x.is_meta
            or x.is_nested
        ):
            return {"shape": [], "dtype": "", "strides": []}
        facts = {"shape": x.shape, "dtype": x.dtype, "strides": x.stride(), "grad": x.requires_grad}
        if x.dtype in (torch.int64, torch.int32):
            facts["most"] = int(x.max()) if x.numel() else 0
            facts |= {"values": x.reshape(-1).tolist()} if x.numel() <= _MOST_LISTED else {}
        return facts

    def record(op: Any, args: Any, kwargs: Any) -> None:
        name, node = op.name().removesuffix(".default"), torch._C._current_autograd_node()
        if not name.startswith("aten::"):
            return
        given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
        entry = {"op": name, "named": {key: described(x) for key, x in given.items()}}
        if node and "backward" in name:
            entry = {"op": name, "forward": forwards.get(node._sequence_nr())}
        elif not node and any(getattr(x, "requires_grad", False) for x in given.values()):
            forwards.setdefault(torch.autograd._get_sequence_nr() - 1, entry)
            if len(forwards) > _MOST_FORWARDS:
                del forwards[next(iter(forwards))]
        if wanted(name):
            os.write(log, json.dumps(entry, default=str).encode() + b"\n")

    return record


def _hook(torch: Any) -> None:
    log = os.open(os.environ["HARNESS_TRACE"], os.O_WRONLY | os.O_APPEND)
    if patterns := os.environ["HARNESS_TRACE_OPS"].split():
        return _watch(_catalogue_recorder(torch, patterns, log))
    recorders = dict(_recorder(torch, name, log) for name in _OPS)
    if not hasattr(torch.library, "get_kernel"):  # before torch 2.9
        return _watch(lambda op, *call: recorders.get(op, lambda *_: None)(*call))

    def wrap(kernel: Any, record: Any) -> Any:
        def call(keys: Any, *args: Any, **kwargs: Any) -> Any:
            record(args, kwargs)
            return kernel.call_boxed(keys, *args, **kwargs)

        return call

    # Under the devices' keys, to see every thread, and the calls inside aten's own kernels.
    _kept.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for key in ("CPU", "CUDA", "PrivateUse1"):
            for op, record in recorders.items():
                try:
                    kernel = torch.library.get_kernel(op, key)
                except RuntimeError:  # this build has no such device
                    continue
                library.impl(op, wrap(kernel, record), key, with_keyset=True)


class _AfterTorch:
    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not cls)
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_hook(module: Any) -> None:
                run(module)
                _hook(module)

            spec.loader.exec_module = run_and_hook
        return spec


def _run_the_one_this_hides() -> None:
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if "HARNESS_TRACE" in os.environ:
    sys.meta_path.insert(0, _AfterTorch)  # type: ignore[arg-type]
    _run_the_one_this_hides()
