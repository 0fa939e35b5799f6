"""`exponential_`. On NVIDIA it draws the same numbers as aten, and moves the generator as far."""

import functools
from typing import Any

import torch

from . import registered
from .arguments import FLOATS, require_dtype
from .launch import device_guard, needs_device_switch
from .sampler import Sampler

_sampler_for = functools.lru_cache(maxsize=64)(Sampler)


def exponential_(
    x: torch.Tensor, lambd: float = 1.0, *, generator: torch.Generator | None = None
) -> torch.Tensor:
    """Fill `x` with draws from the exponential distribution of rate `lambd`, and return it.

    Parameters:
        x: A float tensor whose elements share no memory.
        lambd: The rate, above 0.
        generator: A generator on the device of `x`. The default is that device's generator.
    """
    if not lambd > 0:
        raise RuntimeError(f"exponential_ expects lambd > 0, but found lambd={lambd}")
    if x.dtype not in FLOATS and x.numel():
        require_dtype("exponential_", x.dtype, FLOATS)
    if generator is not None and generator.device.type != x.device.type and x.numel():
        raise RuntimeError(f"the generator is on {generator.device}, but the tensor on {x.device}")
    # Autograd learns from `zero_` that the old values no longer matter, and refuses a leaf.
    data = x.zero_().detach() if x.requires_grad and torch.is_grad_enabled() else x
    # The dispatcher is needed if a tracer or a mode must see the op, or if `x` may have no memory,
    # as an empty tensor has none.
    if not registered.needs_dispatcher(x):
        _fill(data, float(lambd), generator)
    elif not x.numel():
        return x
    elif generator is None and _is_functionalised(x):
        data.copy_(_EXPONENTIAL(data, float(lambd), torch.rand_like(data.new_empty(0))))
    else:
        _EXPONENTIAL_IN_PLACE(data, float(lambd), generator)
    return x


def _is_functionalised(x: torch.Tensor) -> bool:
    """Return whether a compiler, a subclass or `torch.func` needs an op that changes no input."""
    return (
        torch.compiler.is_compiling()
        or type(x) is not torch.Tensor
        or torch._C._are_functorch_transforms_active()
    )


def _fill(x: torch.Tensor, lambd: float, generator: torch.Generator | None) -> torch.Tensor:
    """Fill `x` with draws, without going through the dispatcher."""
    if needs_device_switch(device := x.device):
        with device_guard(device):
            return _fill(x, lambd, generator)
    _sampler_for(device, x.dtype, -lambd if x.is_neg() else lambd).fill(x, generator)
    torch._C._increment_version((x,))
    return x


# This op returns a new tensor. On an in-place op, a compiler would lose the tag that marks it as
# random, and would draw new values when a checkpoint recomputes. `distinct` is an empty random
# tensor: without a random argument, a compiler would merge equal calls of an unknown op.
_EXPONENTIAL = registered.register(
    "exponential(Tensor like, float lambd, Tensor distinct) -> Tensor",
    lambda like, lambd, distinct: _fill(torch.empty_like(like), lambd, None),
    lambda like, lambd, distinct: torch.empty_like(like),
    (torch.Tag.nondeterministic_seeded,),
)


def _fill_in_place_op(x: torch.Tensor, lambd: float, generator: torch.Generator | None) -> None:
    registered.require_memory(x)
    _fill(x, lambd, generator)


_EXPONENTIAL_IN_PLACE = registered.register(
    "exponential_(Tensor(a!) x, float lambd, Generator? generator) -> ()",
    _fill_in_place_op,
    lambda x, lambd, generator: None,
    (torch.Tag.nondeterministic_seeded,),
)


@torch.library.register_vmap(_EXPONENTIAL, lib=registered.LIBRARY)
def _vmap_rule(
    info: Any, in_dims: Any, like: torch.Tensor, lambd: float, distinct: torch.Tensor
) -> tuple[torch.Tensor, int | None]:
    """Give each member of the batch its own draws, or all the same, as `randomness` asks."""
    batch_dim = in_dims[0]
    if info.randomness == "same" and batch_dim is not None:
        like, batch_dim = like.select(batch_dim, 0), None
    elif info.randomness == "different" and batch_dim is None:
        like, batch_dim = like.new_empty(info.batch_size, *like.shape), 0
    return _EXPONENTIAL(like, lambd, distinct), batch_dim
