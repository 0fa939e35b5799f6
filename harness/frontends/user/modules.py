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
    """Return a function whose last positional arguments are the module's state of these `names`.

    Assigning to a buffer, as in `self.mean = ...`, becomes a change of that argument. If the new
    tensor has another shape or dtype, it is returned beside the result instead.
    """
    buffer_names = [name for name, _ in module.named_buffers() if name in names]

    def function(*args: Any, **kwargs: Any) -> Any:
        """Call the module with its state as the last arguments, and pass on reassigned state."""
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
    """Make autograd save copies of these buffers, since the call goes on to overwrite them."""

    def pack(saved: torch.Tensor) -> torch.Tensor:
        is_buffer = any(shares_storage(saved, buffer) for buffer in buffers)
        return saved.detach().clone() if is_buffer else saved.detach()

    if not buffers:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved)


def adapted(implementation: Any, state: Mapping[str, torch.Tensor], op: str) -> Callable[..., Any]:
    """Return the implementation as a function that takes the reference's state after its inputs.

    `state` has the reference's parameters and buffers. If the implementation is a module, its own
    are matched with those by name or, if the shapes agree, in order.
    """
    if not isinstance(implementation, torch.nn.Module):
        _require_state_parameters(implementation, list(state), op)
        return implementation
    implementation_state = state_of(implementation)
    shapes = [
        [tensor.shape for tensor in tensors.values()] for tensors in (implementation_state, state)
    ]
    by_name = all(
        name in implementation_state and implementation_state[name].shape == state[name].shape
        for name in state
    )
    if not by_name and shapes[0] != shapes[1]:
        listed = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in state.items())
        raise HarnessError(
            f"{type(implementation).__name__} must have the parameters and buffers of the "
            f"reference of {op}, by name or in order: {listed}"
        )
    function = as_function(implementation, list(state if by_name else implementation_state))
    if len(implementation_state) == len(state):
        return function

    def on_the_device(*args: Any, **kwargs: Any) -> Any:
        """Move the parameters and buffers that only the implementation has, and call it."""
        implementation.to(next(arg for arg in args if torch.is_tensor(arg)).device)
        return function(*args, **kwargs)

    return on_the_device


def _require_state_parameters(function: Any, names: list[str], op: str) -> None:
    """Raise HarnessError if a function has too few parameters to take the module's state."""
    try:
        inspect.signature(function).bind_partial(*[None] * (len(names) + bool(names)))
    except TypeError:
        raise HarnessError(
            f"the reference of {op} is a module, so its implementation is a module too, or a "
            f"function that takes {', '.join(names)} after the inputs"
        ) from None
    except ValueError:  # torch's own functions have no signature
        pass
