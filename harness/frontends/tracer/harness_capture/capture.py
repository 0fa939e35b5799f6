"""The observer of `harness check`, which picks out the calls that compute something.

An observer is handed each aten call of the program, and makes it. This one passes the calls that
compute values on to `CallCapturer`, which stores a sample of them.
"""

import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch

from .calls import CallCapturer
from .functions import FunctionWrapper
from .host import is_plain
from .launches import LaunchWatcher
from .libraries import LibraryWatcher
from .operators import operator_of
from .recorder import Recorder

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Capture:
    """Captures the calls of this process. `runs/workloads/capture.py` describes the `settings`."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._recorder = recorder = Recorder(settings)
        self._libraries = LibraryWatcher(settings["impl"], settings["device"], settings["root"])
        self._calls = CallCapturer(recorder, self._libraries)
        self._launches = LaunchWatcher(recorder, self._calls.is_running_one)
        self._functions = FunctionWrapper(settings["functions"], self._call_function)

    def call(self, mode: Any, name: str, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Make an aten call, and capture it if it is chosen.

        `mode` is the tracer's dispatch mode, and `types` has the arguments' tensor subclasses.
        """
        if types:  # a subclass such as DTensor then makes calls on plain tensors, which are seen
            return NotImplemented if all(map(_wraps_real_tensors, types)) else op(*args, **kwargs)
        # The Python functions to capture, besides aten's ops, may be defined at any time.
        self._functions.wrap_new_functions()
        self._load_impl()
        operator, device = operator_of(op), _device_of(args, kwargs)
        # A composite op with no kernel of its own is split into the aten ops that define it.
        if operator.is_composite and not (self._libraries.kernel(name) or _has_kernel(op, device)):
            with mode:  # under `inference_mode`, an op such as `linear` arrives here whole
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if operator.computes and device != "meta":
            function = self._libraries.function_for(name, op, device)
            return self._calls.make(name, operator, function, args, kwargs, device)
        result = op(*args, **kwargs)
        if operator.allocates:
            with self._recorder.untraced():
                if is_plain(result):
                    # NaN that this memory happens to hold must not count as a launch's input.
                    self._recorder.unwritten.add(result.untyped_storage())
        elif op.is_view and args[0].requires_grad:
            # Its backward pass may compute, so the site is remembered for that.
            with self._recorder.untraced():
                self._recorder.sites.here()
        return result

    def _call_function(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        return self._calls.make(name, None, function, args, kwargs, _device_of(args, kwargs))

    def _load_impl(self) -> None:
        """Load the kernels of `--impl` if that is still to do, and end the program if it fails."""
        try:
            self._libraries.load_impl()
        except Exception as error:  # to go on would judge other kernels than those asked for
            self._recorder.files.log("fatal", message=str(error))
            sys.stdout.flush()
            os._exit(2)


def _wraps_real_tensors(subclass: type) -> bool:
    """Return whether a tensor subclass holds inner tensors with values, as DTensor does."""
    is_fake = subclass.__module__.startswith("torch._subclasses.")
    return hasattr(subclass, "__tensor_flatten__") and not is_fake


def _device_of(args: Any, kwargs: Any) -> str:
    """Return the type of the device that computes a call."""
    for value in (*args, *kwargs.values()):
        item = value[0] if isinstance(value, list | tuple) and value else value
        device = item.device if isinstance(item, torch.Tensor) else item
        if isinstance(device, torch.device) and str(device) != "cpu":
            return str(device).partition(":")[0]
    return "cpu"


@functools.cache
def _has_kernel(op: Any, device: str) -> bool:
    key = torch._C._dispatch_key_for_device(device)
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
