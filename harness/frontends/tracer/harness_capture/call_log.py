"""The observer of `harness trace`, which appends a line of JSON to a log for each wanted call."""

import fnmatch
import functools
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

_MAX_STORED_VALUES = 24  # an integer tensor with no more elements is logged with its values
_MAX_FORWARD_CALLS = 50_000


def describe(value: Any) -> Any:
    """Return an argument with a dict of facts in place of each tensor.

    For an int32 or int64 tensor, the facts include its maximum and, if it is small, its values.
    """
    if isinstance(value, list | tuple):
        return list(map(describe, value))
    if isinstance(value, torch.UntypedStorage | torch.TypedStorage):  # `str` would list every byte
        return "a storage"
    if not isinstance(value, torch.Tensor):
        return value
    is_dense = value.layout == torch.strided and not (value.is_meta or value.is_nested)
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or not is_dense:
        return {"shape": [], "dtype": "", "strides": []}  # with no dtype, it never becomes a case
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


def matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Return a function that says whether an op's name fits one of the patterns."""
    return functools.cache(lambda name: any(fnmatch.fnmatchcase(name, each) for each in patterns))


class CallLog:
    """Writes the log.

    Parameters:
        path: The file to append to.
        ops: Patterns for the names of the wanted overloads.
        callers: The overloads whose kernels make wanted calls of their own.
        keeps_forwards: Whether the line of a backward op has its forward call too. Describing an
            integer tensor waits for the GPU, so this is done only where it is needed.
    """

    def __init__(
        self, path: str, ops: Sequence[str], callers: Sequence[str], keeps_forwards: bool
    ) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND)
        self._is_wanted, self._is_caller = matcher(ops), matcher(callers)
        self._keeps_forwards = keeps_forwards
        self._forwards: dict[int, Any] = {}  # by the number of their node in autograd's graph

    def call(self, mode: Any, name: str, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Log a call if its op is wanted, and make it.

        `mode` is the tracer's dispatch mode, which is entered again to see the calls inside this
        one: those of a composite op, and those of an op in `callers`. `types` has the tensor
        subclasses among the arguments.
        """
        if self._is_wanted(name) or self._keeps_forwards:
            self._log_if_wanted(name, op, args, kwargs)
        if self._is_wanted(name) or types:
            return op(*args, **kwargs)
        # Under `inference_mode`, an op such as `cross_entropy` arrives here whole.
        if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            if torch.is_inference_mode_enabled():
                with mode:
                    return op.decompose(*args, **kwargs)
        elif self._is_caller(name):
            key = torch._C._dispatch_key_for_device(args[0].device.type)
            with mode:
                return op._op_dk(torch._C._dispatch_key_parse(key), *args, **kwargs)
        return op(*args, **kwargs)

    def _log_if_wanted(self, name: str, op: Any, args: Any, kwargs: Any) -> None:
        """Log the call if its op is wanted, linking a backward op to its forward call."""
        given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
        named = {key: describe(value) for key, value in given.items()}
        entry: dict[str, Any] = {"op": name, "named": named}
        node = torch._C._current_autograd_node()
        if node and "backward" in name:
            entry["forward"] = self._forwards.get(node._sequence_nr())
        elif not node and any(getattr(x, "requires_grad", False) for x in given.values()):
            self._forwards.setdefault(torch.autograd._get_sequence_nr() - 1, entry)
            if len(self._forwards) > _MAX_FORWARD_CALLS:
                del self._forwards[next(iter(self._forwards))]
        if self._is_wanted(name):
            os.write(self._file, json.dumps(entry, default=str).encode() + b"\n")
