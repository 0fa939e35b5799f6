"""An example call: its arguments by name, and the reference asked about others like it."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ...inputs.call import leaves, map_leaves
from ...model.errors import HarnessError

Axis = tuple[int, int | None]  # a leaf, and its dim; with None, the leaf is an integer itself
_CPU_ELEMENTS = 2**20


def examples_in(given: Any) -> list[Any]:
    """A list of tuples or dicts is several examples, and all else is one."""
    many = isinstance(given, list) and given and all(isinstance(e, tuple | dict) for e in given)
    return list(given) if many else [given]


def parameter_names(function: Any) -> tuple[list[str], dict[str, Any]]:
    """Those that may be given by position, and each default. Torch's own functions do not tell."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return [], {}
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return positional, {p.name: p.default for p in parameters if p.default is not p.empty}


class Example:
    def __init__(self, given: Any, known: Sequence[str], state: Mapping[str, torch.Tensor]) -> None:
        """`known` names the positional arguments. `state`, a module's, is passed after them."""
        args = (
            () if isinstance(given, dict) else given if isinstance(given, tuple | list) else [given]
        )
        letters = (name for name in "abcdefghijklmnopqrstuvwxyz" if name not in known)
        self.names = [*itertools.islice(itertools.chain(known, letters), len(args)), *state]
        plain = map_leaves(_on_the_host, (*args, *state.values()))
        self.args: tuple[Any, ...] = plain
        self.kwargs = map_leaves(_on_the_host, dict(given)) if isinstance(given, dict) else {}
        self.leaves = list(leaves((self.args, self.kwargs)))
        named = [*zip(self.names, self.args, strict=True), *self.kwargs.items()]
        self.leaf_names = [path for name, tree in named for path in _paths(name, tree)]
        self.state = set(state)
        self.tensors = [at for at, leaf in enumerate(self.leaves) if torch.is_tensor(leaf)]
        if not self.tensors:
            raise HarnessError("the example has no tensor")
        for at in self.tensors:
            if self.leaves[at].is_complex() or self.leaves[at].layout != torch.strided:
                raise HarnessError(f"{self.leaf_names[at]} is complex or sparse; neither is judged")

    def rebuilt(self, new: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        """The arguments, with other leaves."""
        remaining = iter(new)
        return map_leaves(lambda _: next(remaining), (self.args, self.kwargs))


def _on_the_host(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().cpu().requires_grad_(leaf.requires_grad)
    return tuple(leaf) if isinstance(leaf, torch.Size) else leaf


def _paths(name: str, tree: Any) -> Iterator[str]:
    if type(tree) in (list, tuple, dict):
        for key, branch in tree.items() if type(tree) is dict else enumerate(tree):
            yield from _paths(f"{name}[{key}]", branch)
    else:
        yield name


def resized(values: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A copy that is cut, or repeated, to `shape`."""
    values = values.detach()[tuple(slice(size) for size in shape)]
    if not values.numel():
        return values.new_zeros(shape)
    for dim, size in enumerate(shape):
        if size > values.shape[dim]:
            values = torch.cat([values] * math.ceil(size / values.shape[dim]), dim).narrow(
                dim, 0, size
            )
    return values.clone(memory_format=torch.contiguous_format)


class Prober:
    """Asks the reference whether it takes the example with other sizes."""

    def __init__(self, example: Example, reference: Callable[..., Any]) -> None:
        self._example, self._reference = example, reference
        self._known: dict[frozenset[tuple[Axis, int]], bool] = {}
        large = sum(example.leaves[at].numel() for at in example.tensors) > _CPU_ELEMENTS
        # Indices are 0 where they may be, so that their range is no limit on a size.
        ways = [(True, True)] if large else []
        for way in (*ways, (False, True), (False, False)):
            self._meta, self._zeros = way
            if not (error := self._error({})):
                return
        raise error or RuntimeError

    def _error(self, sizes: Mapping[Axis, int]) -> Exception | None:
        new: list[Any] = [
            sizes.get((at, None), leaf) for at, leaf in enumerate(self._example.leaves)
        ]
        for at in self._example.tensors:
            shape = [sizes.get((at, dim), size) for dim, size in enumerate(new[at].shape)]
            if self._meta:
                new[at] = torch.empty(shape, dtype=new[at].dtype, device="meta")
            elif self._zeros and "int" in str(new[at].dtype):
                new[at] = new[at].new_zeros(shape)
            else:
                new[at] = resized(new[at], shape)
        args, kwargs = self._example.rebuilt(new)
        try:
            self._reference(*args, **kwargs)
        except Exception as error:
            return error
        return None

    def takes(self, *changes: tuple[Sequence[Axis], int]) -> bool:
        """Each change gives some axes one size."""
        sizes = {axis: size for axes, size in changes for axis in axes}
        key = frozenset(sizes.items())
        if key not in self._known:
            self._known[key] = self._error(sizes) is None
        return self._known[key]
