"""A user's example call, as a flat list of named leaves (the values in its pytree of arguments)."""

import inspect
import itertools
import string
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ...inputs.call import named_leaves
from ...inputs.parameters import Choice
from ...model.errors import HarnessError


def examples_in(given: Any) -> list[Any]:
    """Return `example=` as a list of examples. Only a list of tuples or dicts holds several."""
    if isinstance(given, list) and given and all(type(each) in (tuple, dict) for each in given):
        return given
    return [given]


def parameters_of(function: Any) -> tuple[list[str], dict[str, Any]]:
    """Return the names of a function's positional parameters, and its default values.

    Both are empty for torch's own functions, which have no signature.
    """
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return [], {}
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return positional, {p.name: p.default for p in parameters if p.default is not p.empty}


class Example:
    """The arguments of one example call.

    For example, `f([x, y], eps=0.1)` with the parameter `parts` has the leaves x, y and 0.1, which
    are named `parts[0]`, `parts[1]` and `eps`.

    Attributes:
        leaves: Its tensors, moved to the CPU, and its other values. An argument that is listed in
            the op's `arguments=` is a `Choice` here, which holds the values to try.
        names: The name of each leaf.
        structure: The pytree structure of `(args, kwargs)`.
        positional: The names of its positional arguments.
        tensor_indices: The indices of the leaves that are tensors.
        input_indices: Those of them that are not a module's parameters or buffers.
    """

    def __init__(
        self,
        given: Any,
        parameter_names: Sequence[str],
        state: Mapping[str, torch.Tensor],
        choices: Sequence[Choice],
    ) -> None:
        """Flatten an example. `state` has a module's parameters and buffers, which go last.

        `given` is a dict of keyword arguments, a tuple or list of positional ones, or one argument.
        Positional arguments beyond `parameter_names` are named with letters.
        """
        args, kwargs = ((), given) if isinstance(given, dict) else (given, {})
        if not isinstance(args, tuple | list) or _is_one_argument(args, parameter_names):
            args = [args]
        letters = (name for name in string.ascii_lowercase if name not in parameter_names)
        names = itertools.chain(parameter_names, letters)
        by_position = {**dict(zip(names, args, strict=False)), **state}
        kwargs = dict(kwargs)
        for choice in choices:
            (by_position if choice.name in by_position else kwargs)[choice.name] = choice
        self.positional = list(by_position)
        paths, self.structure = named_leaves((tuple(by_position.values()), kwargs))
        self.names = [self._name_of(path) for path, _ in paths]
        self.leaves = [_on_the_cpu(leaf) for _, leaf in paths]
        self.tensor_indices = [i for i, leaf in enumerate(self.leaves) if torch.is_tensor(leaf)]
        self.input_indices = [i for i in self.tensor_indices if self.names[i] not in state]
        if not self.tensor_indices:
            raise HarnessError("the example has no tensor")
        for index in self.tensor_indices:
            if self.leaves[index].is_complex() or self.leaves[index].layout != torch.strided:
                raise HarnessError(f"{self.names[index]} is complex or sparse; neither is judged")

    def _name_of(self, path: pytree.KeyPath) -> str:
        """Return the name of the leaf at this path in `(args, kwargs)`, such as `parts[0]`."""
        _, argument, *inner = path
        is_keyword = isinstance(argument, pytree.MappingKey)
        name = argument.key if is_keyword else self.positional[argument.idx]
        keys = (f"[{k.key}]" if isinstance(k, pytree.MappingKey) else str(k) for k in inner)
        return name + "".join(keys)


def _is_one_argument(given: Sequence[Any], parameter_names: Sequence[str]) -> bool:
    """Return whether this is a named tuple that a reference with one parameter takes whole."""
    return hasattr(given, "_fields") and len(parameter_names) == 1 < len(given)


def _on_the_cpu(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor) and not leaf.is_meta:
        return leaf.detach().cpu().requires_grad_(leaf.requires_grad)
    return leaf
