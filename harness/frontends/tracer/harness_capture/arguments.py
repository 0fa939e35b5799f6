"""A call's arguments and results as plain data, which can be read back without running any code."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from .host import is_plain

_NAMED_CONSTANTS = (torch.dtype, torch.memory_format, torch.layout)
_NOT_PLAIN = "a tensor is complex, sparse, quantised, of a rare dtype or of a subclass"


class NotCapturableError(Exception):
    """The call cannot be stored. Calls are grouped by the message, so it quotes no detail."""


class Arguments:
    """The arguments of one call.

    `parameters` names the positional arguments. With `notes_repeats`, a tensor that is passed a
    second time is encoded as `{"same": index}`.

    Attributes:
        tree: `[args, kwargs]` as JSON. A tensor is `{"tensor": index}`.
        tensors: The tensors, in order.
        names: For each tensor, the name of the argument that holds it.
        named: The arguments themselves, by name.
        why_not_storable: Why an argument cannot be stored, or "" if all can.
        key: What similar calls share: shapes, strides, dtypes and options. It leaves out the
            values of floats, since a learning rate, for one, changes at every step.
    """

    def __init__(
        self, args: Any, kwargs: Any, parameters: tuple[str, ...], notes_repeats: bool = False
    ) -> None:
        self.tensors: list[torch.Tensor] = []
        self.names: list[str] = []
        self.key: list[Any] = [len(args), *kwargs]
        self.why_not_storable = ""
        self._notes_repeats = notes_repeats
        names = [*parameters, *[""] * len(args)]
        self.named = dict(zip(names, args, strict=False)) | kwargs
        self.tree = [
            [self._encoded(name, value) for name, value in zip(names, args, strict=False)],
            {name: self._encoded(name, value) for name, value in kwargs.items()},
        ]

    def _encoded(self, name: str, value: Any) -> Any:
        """Return an argument in JSON form, and add what identifies it to the call's key."""
        if isinstance(value, torch.Tensor):
            return self._encoded_tensor(name, value)
        if type(value) in (list, tuple, torch.Size):
            self.key.append(len(value))
            items = [self._encoded(name, item) for item in value]
            return items if type(value) is list else {"tuple": items}
        if type(value) is dict and all(type(key) is str for key in value):
            self.key += value
            return {"dict": {key: self._encoded(name, item) for key, item in value.items()}}
        if isinstance(value, float):
            self.key.append(float)
            return float(value)
        if value is None or type(value) in (bool, int, str):
            self.key.append((type(value), value))
            return False if name == "pin_memory" and value else value  # pinning needs a GPU
        self.key.append(str(value) if isinstance(value, _NAMED_CONSTANTS) else type(value))
        if isinstance(value, _NAMED_CONSTANTS):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device | torch.Generator):
            return {"object": "device" if isinstance(value, torch.device) else "generator"}
        self.why_not_storable = f"an argument of the type {type(value).__name__} cannot be stored"
        return None

    def _encoded_tensor(self, name: str, tensor: torch.Tensor) -> Any:
        """Register a tensor and return its JSON reference, or None if it is not stored.

        A *plain* tensor has a common dtype, and its elements lie in memory just as its strides say.
        """
        if tensor.dtype == torch.uint64 and "philox" in name:  # the state of attention's dropout
            return None
        if not is_plain(tensor):
            self.why_not_storable = _NOT_PLAIN
            return None
        for index, earlier in enumerate(self.tensors if self._notes_repeats else ()):
            if earlier is tensor:
                self.key.append(index)
                return {"same": index}
        self.key.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.device.type))
        self.tensors.append(tensor)
        self.names.append(name)
        return {"tensor": len(self.tensors) - 1}


def results_in(returned: Any, name: str = "result") -> dict[str, torch.Tensor]:
    """Return the tensors and numbers that a call returned, under names such as `result[0]`."""
    if isinstance(returned, torch.Tensor):
        # Attention returns the seed of its dropout as uint64, which is left out.
        if not is_plain(returned) and returned.dtype != torch.uint64:
            raise NotCapturableError(_NOT_PLAIN)
        return {name: returned} if is_plain(returned) else {}
    if isinstance(returned, int | float):
        dtype = torch.float64 if isinstance(returned, float) else torch.int64
        return {name: torch.tensor(returned, dtype=dtype, device="cpu")}
    if dataclasses.is_dataclass(returned):
        returned = {f.name: getattr(returned, f.name) for f in dataclasses.fields(returned)}
    items: Any = enumerate(returned) if isinstance(returned, tuple | list) else ()
    items = returned.items() if isinstance(returned, Mapping) else items
    return {n: x for key, item in items for n, x in results_in(item, f"{name}[{key!r}]").items()}


def items_of(args: Any, kwargs: Any) -> list[tuple[Any, Any]]:
    """Split a call on lists of tensors into calls on lists of one tensor each."""
    # The first argument may be a number, as in `_foreach_pow(beta, steps)`.
    count = next(len(x) for x in args if isinstance(x, list | tuple))

    def item(value: Any, index: int) -> Any:
        is_per_item = isinstance(value, list | tuple) and len(value) == count
        return [value[index]] if is_per_item else value

    return [
        ([item(x, index) for x in args], {name: item(x, index) for name, x in kwargs.items()})
        for index in range(count)
    ]
