"""How a format calls its solutions. This holds no reference, so a solution's process may use it.

A format is a benchmark's way of writing problems, such as KernelBench's, and a solution is the code
that is submitted for one.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ...inputs.call import tensors_in

_WEIGHTS_SEED = 42
_KEPT_MODULES = 3  # the earlier modules that stay cached beside the newest


@dataclass(frozen=True)
class Constructor:
    """The arguments of an `nn.Module`'s `__init__`. They are passed ahead of its inputs."""

    args: Any

    def __repr__(self) -> str:
        return repr(self.args)


class ModuleCaller:
    """Calls an `nn.Module`'s class as a function whose first argument is a `Constructor`.

    As in KernelBench, the reference and the solution get equal weights by being built from the
    same seed.
    """

    def __init__(self, module_class: Any) -> None:
        self._class, self._built = module_class, dict[tuple[str, str], Any]()

    def built(self, constructor: Constructor, *args: Any) -> torch.nn.Module:
        """Return the module for these arguments, on the device of their tensors."""
        device = next((x.device for x in tensors_in(args)), torch.device("cpu"))
        if (key := (repr(constructor), device.type)) not in self._built:
            given, where = constructor.args, "meta" if device.type == "meta" else "cpu"
            gpus = [] if device.type == where else [device]
            keeping_seeds = torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda")
            with _disable_current_modes(), keeping_seeds, torch.device(where):
                torch.manual_seed(_WEIGHTS_SEED)
                module = self._class(**given) if isinstance(given, dict) else self._class(*given)
                self._built = dict(list(self._built.items())[-_KEPT_MODULES:])
                self._built[key] = module.to(device).requires_grad_(False)
        return self._built[key]

    def __call__(self, constructor: Constructor, *args: Any) -> Any:
        return self.built(constructor, *args)(*args)


def ready_call(function: Callable[..., Any], args: Sequence[Any]) -> Callable[[], Any]:
    """Return the call with its module already built, so that timing it times nothing else."""
    if isinstance(function, ModuleCaller):
        return functools.partial(function.built(*args), *args[1:])
    return functools.partial(function, *args)


@dataclass(frozen=True)
class Convention:
    """The names under which a solution is found, and the form of its call.

    Attributes:
        entry_points: The names to look for in a solution's module, the usual one first.
        outputs: The names of the results, if the format has them.
        input_count: The number of inputs, if outputs may be passed after them.
        builds_module: Whether the entry point is a class, which is built before it is called.
    """

    entry_points: tuple[str, ...]
    outputs: tuple[str, ...] = ()
    input_count: int = 0
    builds_module: bool = False

    def takes_outputs(self, function: Callable[..., Any]) -> bool:
        """Return whether a function expects output tensors to be passed after its inputs.

        It does if the format has outputs, and the function cannot be called with the inputs alone.
        """
        try:
            inspect.signature(function).bind(*[None] * self.input_count)
        except TypeError:
            return bool(self.outputs)
        except ValueError:  # a function in C may have no signature
            pass
        return False

    def named(self, returned: Any) -> Any:
        """Return one result as it is, and several as a dict by the names of the outputs."""
        if isinstance(returned, Mapping) and set(returned) == set(self.outputs):
            returned = [returned[name] for name in self.outputs]
        if isinstance(returned, tuple | list) and len(returned) == len(self.outputs) > 0:
            by_name = dict(zip(self.outputs, returned, strict=True))
            return by_name if len(by_name) > 1 else returned[0]
        return returned
