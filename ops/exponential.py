"""`exponential_`. On NVIDIA it draws aten's numbers and moves the generator as aten does."""

import functools
import struct
import threading
from collections.abc import Callable
from typing import Any

import torch

from . import registered, relayout
from .arguments import FLOATS, require
from .integers import cdiv, next_power_of_2
from .kernels import philox
from .launch import Build, Launch, is_elsewhere, made_current
from .rows import axes_of
from .targets import Target, target_of

_INT32_MAX = 2**31 - 1
_generator_lock = threading.Lock()
_as_bytes, _as_words = struct.Struct("<QQ").pack, struct.Struct("<4i").unpack


def exponential_(
    x: torch.Tensor, lambd: float = 1.0, *, generator: torch.Generator | None = None
) -> torch.Tensor:
    """Fill `x` with draws from the exponential distribution of rate `lambd`, and return it.

    Parameters:
        x: A float tensor whose elements share no memory.
        lambd: The rate, above 0.
        generator: One on the device of `x`; by default that device's own.
    """
    if not lambd > 0:
        raise RuntimeError(f"exponential_ expects lambd > 0, but found lambd={lambd}")
    if not x.numel():
        return x
    if x.dtype not in FLOATS:
        require("exponential_", x.dtype, FLOATS)
    if generator is not None and generator.device.type != x.device.type:
        raise RuntimeError(f"the generator is on {generator.device}, but the tensor on {x.device}")
    # Autograd learns from `zero_` that the old values no longer matter, and refuses a leaf.
    data = x.zero_().detach() if x.requires_grad and torch.is_grad_enabled() else x
    if generator is None and registered.is_traced(x):
        data.copy_(_EXPONENTIAL(data, float(lambd), torch.rand(0, device=x.device)))
    else:
        _run(data, float(lambd), generator)
    return x


def _run(x: torch.Tensor, lambd: float, generator: torch.Generator | None) -> torch.Tensor:
    if is_elsewhere(device := x.device):
        with made_current(device):
            return _run(x, lambd, generator)
    scale = _scale_words(-lambd if x.is_neg() else lambd, x.dtype)
    if x.is_contiguous() and x.nbytes <= _INT32_MAX:
        _draw(x, device, scale, generator)
    else:
        _fill_in_parts(x, scale, generator)
    torch._C._increment_version((x,))
    return x


# Not in place, or a compiler would lose the tag, and draw anew where a checkpoint recomputes. It
# also merges equal calls of an op that it does not know, unless an argument is random.
_EXPONENTIAL = registered.register(
    "exponential(Tensor like, float lambd, Tensor distinct) -> Tensor",
    lambda like, lambd, distinct: _run(torch.empty_like(like), lambd, None),
    lambda like, lambd, distinct: torch.empty_like(like),
    (torch.Tag.nondeterministic_seeded,),
)


@functools.lru_cache(maxsize=64)
def _scale_words(lambd: float, dtype: torch.dtype) -> tuple[int, ...]:
    """The bits of -1 / lambd, worked out in the precision of the draws."""
    scale = -1 / torch.tensor(
        [lambd], dtype=torch.promote_types(dtype, torch.float32), device="cpu"
    )
    return (*scale.view(torch.int32).tolist(), 0)[:2]


def _fill_in_parts(
    x: torch.Tensor, scale: tuple[int, ...], generator: torch.Generator | None
) -> None:
    parts, device = _parts(x.detach()), x.device
    if len(parts) > 1:  # aten reserves counters for the whole before it finds that it must split
        turns = _layout(x.numel(), x.dtype, target_of(device))[1]
        draws_a_seed, own = _source_of(device)
        _reserve(device, generator or own, turns, draws_a_seed())
    for part in parts:
        if part.is_contiguous():
            _draw(part, device, scale, generator)
        else:
            dense = part.new_empty(part.shape)
            _draw(dense, device, scale, generator)
            relayout.copy_into(part, dense)


def _parts(x: torch.Tensor) -> list[torch.Tensor]:
    """`x` in memory order, halved as aten halves it until 32-bit offsets span each part."""
    axes = axes_of(x.shape, (x.stride(),), range(x.dim()))
    shape, strides = [axis.size for axis in axes], [axis.strides[0] for axis in axes]
    if 0 in strides:
        raise RuntimeError("exponential_ cannot write a tensor whose elements share memory")
    ordered = x.as_strided(shape, strides)
    extents = [(axis.size - 1) * axis.strides[0] * x.itemsize for axis in axes]
    if 1 + sum(extents) <= _INT32_MAX:
        return [ordered]
    dim = extents.index(max(extents))
    halves = ordered.split([shape[dim] // 2, shape[dim] - shape[dim] // 2], dim)
    return [part for half in halves for part in _parts(half)]


def _draw(
    x: torch.Tensor, device: torch.device, scale: tuple[int, ...], generator: torch.Generator | None
) -> None:
    draws_a_seed, own = _source_of(device)
    at, keyed = x.data_ptr(), draws_a_seed()
    turns, launches = _launches(x.numel(), x.dtype, device, not at % 16, keyed)
    key, seed, offset = _reserve(device, generator or own, turns, keyed)
    words = _as_words(_as_bytes(seed, offset // 4))
    for build, programs, fixed in launches:
        if build.direct:
            build.direct(programs, (at, key, *words, *scale), fixed)
        else:
            build.through_triton(programs, x, key, *words, *scale, *fixed)


@functools.cache
def _source_of(device: torch.device) -> tuple[Callable[[], bool], Any]:
    """What tells whether to draw a seed, and the device's own generator.

    The CPU's generator has no offset, and a graph must not bake one in.
    """
    if device.index is None:
        return lambda: True, None
    module = torch.get_device_module(device)
    return module.is_current_stream_capturing, module.default_generators[device.index]


def _reserve(
    device: torch.device, generator: Any, turns: int, keyed: bool
) -> tuple[torch.Tensor | None, int, int]:
    """Take `turns` counters from the generator: a key in memory, or a seed and an offset."""
    if keyed:
        return torch.randint(2**63 - 1, (1,), generator=generator, device=device), 0, 0
    with _generator_lock:
        offset = generator.get_offset()
        generator.set_offset(offset + 4 * turns)
    return None, generator.initial_seed(), offset


def _layout(size: int, dtype: torch.dtype, target: Target) -> tuple[int, int]:
    """The threads of aten's grid, and the counters that each of them uses."""
    threads = 256 * min(target.cores * (target.threads_per_core // 256), cdiv(size, 256))
    return threads, cdiv(size, threads * (2 if dtype == torch.float64 else 4))


@functools.lru_cache(maxsize=1024)
def _launches(
    size: int, dtype: torch.dtype, device: torch.device, *variant: bool
) -> tuple[int, list[Launch]]:
    """With the counters that each thread uses. `variant` tells builds apart."""
    target = target_of(device)
    threads, turns = _layout(size, dtype, target)
    block = min(1024, target.max_tile // 4) if target.cores > 1 else next_power_of_2(threads)
    blocks, body = cdiv(threads, block), size - size % 16
    spans = [(size, 0, turns * blocks)]
    if body < size and turns > 1:
        # Stores are 16 bytes wide only if 16 divides the size, so the odd end gets its own launch.
        end = (turns - 1) * blocks + body % threads // block
        spans = [(body, 0, turns * blocks), (size, end, end + 1)]
    launches = []
    for count, first, last in spans:
        build = _build(device, dtype, variant, count == 1, not count % 16)
        launches.append(build.over(last - first, (count, threads, first, last, target.ptx, block)))
    return turns, launches


@functools.cache
def _build(device: torch.device, *_specialised_on: object) -> Build:
    return Build(philox.exponential, target_of(device), num_warps=4)
