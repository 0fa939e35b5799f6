"""A call whose tensors are described but not yet made.

Arguments are torch pytrees, so a tensor may lie inside a list, a dict, a named tuple or a
dataclass. The harness works on the flat list of leaves, and builds the tree only to make the call.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree


@dataclass(frozen=True, eq=False)
class TensorArg:
    """A tensor argument of a call. It prints as `x: float16[4, 33] transposed normal`."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    layout: str = "contiguous"
    values: str = ""  # its input distribution; empty if the op overwrites it without reading it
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
    """A placeholder for a `torch.Generator` on the call's device."""

    def __str__(self) -> str:
        return "..."


@dataclass(frozen=True)
class DeviceArg:
    """A placeholder for the `device=` argument of a call that has no tensor."""

    def __str__(self) -> str:
        return "..."


@dataclass(frozen=True)
class Call:
    """The arguments of one call.

    For example, `f([x, y], eps=0.1)` has the leaves `TensorArg("x", ...)`, `TensorArg("y", ...)`
    and `0.1`.

    Attributes:
        leaves: The arguments as a flat list, with placeholders for tensors, generators and devices.
        structure: The pytree structure of `(args, kwargs)`.
        keywords: Further plain arguments, which are passed by name.
    """

    leaves: Sequence[Any]
    structure: pytree.TreeSpec
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call":
        return cls(*pytree.tree_flatten((tuple(args), dict(kwargs))))

    @functools.cached_property
    def tensors(self) -> list[TensorArg]:
        return [leaf for leaf in self.leaves if isinstance(leaf, TensorArg)]

    @property
    def takes_generator(self) -> bool:
        return any(isinstance(leaf, GeneratorArg) for leaf in self.leaves)

    @property
    def has_plain_containers(self) -> bool:
        """Return whether every container is a tuple, a list or a dict, which `repr` can print."""
        nodes = [self.structure]
        for node in nodes:
            nodes += [node.child(index) for index in range(node.num_children)]
        return all(node.type in (None, tuple, list, dict) for node in nodes)

    def described(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return `(args, kwargs)` with the placeholders still in them."""
        return pytree.tree_unflatten(self.leaves, self.structure)

    def bind(
        self, tensors: Sequence[Any], generator: Any = None, device: Any = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return `(args, kwargs)` with real objects in place of the placeholders.

        `tensors` are in the order of `self.tensors`.
        """
        remaining = iter(tensors)
        objects = {GeneratorArg: generator, DeviceArg: device}
        leaves = [
            next(remaining) if isinstance(leaf, TensorArg) else objects.get(type(leaf), leaf)
            for leaf in self.leaves
        ]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return args, {**kwargs, **self.keywords}


def named_leaves(tree: Any) -> tuple[list[tuple[pytree.KeyPath, Any]], pytree.TreeSpec]:
    """Flatten a user's arguments into leaves with their paths, and return the structure too.

    A dataclass that holds tensors is opened like any other container. Its class is not registered
    with torch, since that would clash with a library that registers it later.
    """
    return pytree.tree_flatten_with_path(_with_dataclasses_opened(tree))


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """Return the tensors in a pytree, including those inside dataclasses."""
    leaves = pytree.tree_leaves(_with_dataclasses_opened(tree))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


@dataclass(eq=False)
class _OpenedDataclass:
    """A pytree node that flattens to a dataclass's fields, and unflattens to a new instance."""

    original: Any
    fields: dict[str, Any]

    def flatten(self) -> tuple[list[Any], Any]:
        return list(self.fields.values()), self

    def flatten_with_keys(self) -> tuple[list[Any], Any]:
        return [(pytree.GetAttrKey(name), value) for name, value in self.fields.items()], self

    @staticmethod
    def unflatten(values: Any, node: "_OpenedDataclass") -> Any:
        return dataclasses.replace(node.original, **dict(zip(node.fields, values, strict=True)))


pytree.register_pytree_node(
    _OpenedDataclass,
    _OpenedDataclass.flatten,
    _OpenedDataclass.unflatten,
    flatten_with_keys_fn=_OpenedDataclass.flatten_with_keys,
)


def _with_dataclasses_opened(tree: Any) -> Any:
    """Return the pytree with tensor-holding dataclasses as nodes and `torch.Size` as tuples."""

    def opened(leaf: Any) -> Any:
        if isinstance(leaf, torch.Size):
            return tuple(leaf)
        if not dataclasses.is_dataclass(leaf) or isinstance(leaf, type):
            return leaf
        fields = {f.name: getattr(leaf, f.name) for f in dataclasses.fields(leaf) if f.init}
        if not tensors_in(fields):
            return leaf
        return _OpenedDataclass(leaf, _with_dataclasses_opened(fields))

    return pytree.tree_map(opened, tree)
