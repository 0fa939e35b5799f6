"""A call: a tree of arguments, in which each tensor is described and not yet made."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class TensorArg:
    name: str
    shape: tuple[int, ...]
    dtype: str
    layout: str = "contiguous"
    values: str = ""  # how they are made; empty if the op overwrites them unread
    differentiable: bool = True

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        layout = "" if self.layout == "contiguous" else self.layout
        typed = f"{self.dtype}[{', '.join(map(str, self.shape))}]"
        return f"{self.name}: {' '.join(filter(None, (typed, layout, self.values)))}"


@dataclass(frozen=True)
class GeneratorArg:
    """Stands for a `torch.Generator` on the call's device."""

    def __str__(self) -> str:
        return "..."


@dataclass(frozen=True)
class DeviceArg:
    """Stands for the device, in a call that has no tensor to tell it."""

    def __str__(self) -> str:
        return "..."


@dataclass(frozen=True)
class Call:
    """Tensors may lie in lists, tuples and dicts. All else is passed as it is."""

    op: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    scenario: str = ""

    @functools.cached_property
    def tensors(self) -> list[TensorArg]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, TensorArg)]

    @property
    def takes_generator(self) -> bool:
        return GeneratorArg() in leaves((self.args, self.kwargs))

    def bind(
        self, tensors: Sequence[Any], generator: Any = None, device: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        """The positional and keyword arguments, with `tensors` in the order of `self.tensors`."""
        remaining = iter(tensors)

        def made(leaf: Any) -> Any:
            if isinstance(leaf, TensorArg):
                return next(remaining)
            return {GeneratorArg: generator, DeviceArg: device}.get(type(leaf), leaf)

        return map_leaves(made, (self.args, dict(self.kwargs)))


def leaves(tree: Any) -> Iterator[Any]:
    if type(tree) in (list, tuple, dict):
        for branch in tree.values() if type(tree) is dict else tree:
            yield from leaves(branch)
    else:
        yield tree


def map_leaves(function: Any, tree: Any) -> Any:
    if type(tree) is dict:
        return {key: map_leaves(function, branch) for key, branch in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)([map_leaves(function, branch) for branch in tree])
    return function(tree)
