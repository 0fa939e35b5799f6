"""An `nn.Module` as a function, whose parameters and buffers are arguments after its own."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...judging.contract import shares_storage
from ...model.errors import HarnessError


def state_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def as_function(module: torch.nn.Module, names: Sequence[str]) -> Callable[..., Any]:
    """Its last positional arguments stand in for the parameters and buffers of these `names`.

    Assigning to a buffer, as in `self.mean = ...`, becomes a change of that argument. If the new
    tensor has another shape or dtype, it is returned beside the result instead.
    """
    buffer_names = [name for name, _ in module.named_buffers() if name in names]

    def function(*args: Any, **kwargs: Any) -> Any:
        input_count = len(args) - len(names)
        given = dict(zip(names, args[input_count:], strict=True))
        state, reshaped = dict(given), {}
        has_backward = any(torch.is_tensor(arg) and arg.requires_grad for arg in args)
        with _saving_copies_of([given[name] for name in buffer_names if has_backward]):
            result = torch.func.functional_call(module, state, args[:input_count], kwargs)
        # Copied first, since one buffer may have been assigned another's tensor.
        assigned = {n: new.detach().clone() for n, new in state.items() if _is_new(new, given[n])}
        for name, new in assigned.items():
            if (new.shape, new.dtype) == (given[name].shape, given[name].dtype):
                given[name].detach().copy_(new)
            else:
                reshaped[name] = new
        return (result, reshaped) if reshaped else result

    return function


def _is_new(tensor: torch.Tensor | None, before: torch.Tensor) -> bool:
    return tensor is not None and tensor is not before


def _saving_copies_of(buffers: list[torch.Tensor]) -> contextlib.AbstractContextManager[object]:
    """A backward pass must see a buffer as it was, although the call has since overwritten it."""

    def pack(saved: torch.Tensor) -> torch.Tensor:
        is_buffer = any(shares_storage(saved, buffer) for buffer in buffers)
        return saved.detach().clone() if is_buffer else saved.detach()

    if not buffers:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved)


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
