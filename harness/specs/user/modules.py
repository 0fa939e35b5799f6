"""An `nn.Module` as a function, whose parameters and buffers are arguments after its own."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...errors import HarnessError


def state_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def as_function(module: torch.nn.Module, names: Sequence[str]) -> Callable[..., Any]:
    """Its last positional arguments stand in for the parameters and buffers of these `names`."""

    def function(*args: Any, **kwargs: Any) -> Any:
        own = len(args) - len(names)
        state = dict(zip(names, args[own:], strict=True))
        return torch.func.functional_call(module, state, args[:own], kwargs)

    return function


def adapted(implementation: Any, state: Mapping[str, torch.Tensor], op: str) -> Callable[..., Any]:
    """A module is given the reference's state: by name, or else in order, if the shapes agree."""
    if not isinstance(implementation, torch.nn.Module):
        _require_room(implementation, list(state), op)
        return implementation
    own = state_of(implementation)
    shapes = [[tensor.shape for tensor in side.values()] for side in (own, state)]
    by_name = all(name in own and own[name].shape == state[name].shape for name in state)
    if not by_name and shapes[0] != shapes[1]:
        listed = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in state.items())
        raise HarnessError(
            f"{type(implementation).__name__} must have the parameters and buffers of the "
            f"reference of {op}, by name or in order: {listed}"
        )
    function = as_function(implementation, list(state if by_name else own))
    if len(own) == len(state):
        return function

    def on_the_device(*args: Any, **kwargs: Any) -> Any:  # with what it has besides
        implementation.to(next(arg for arg in args if torch.is_tensor(arg)).device)
        return function(*args, **kwargs)

    return on_the_device


def _require_room(function: Any, names: list[str], op: str) -> None:
    try:
        inspect.signature(function).bind_partial(*[None] * (len(names) + bool(names)))
    except TypeError:
        raise HarnessError(
            f"the reference of {op} is a module, so its implementation is a module too, or a "
            f"function that takes {', '.join(names)} after the inputs"
        ) from None
    except ValueError:
        pass
