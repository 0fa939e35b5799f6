"""`exponential_`. On NVIDIA it draws aten's numbers and moves the generator as aten does."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import torch

from . import counters, registered, relayout
from .arguments import FLOATS, require
from .integers import cdiv, next_power_of_2
from .kernels import philox
from .launch import Build, Launch, is_elsewhere, made_current
from .rows import axes_of
from .targets import Target, target_of

_INT32_MAX = 2**31 - 1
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
    if not registered.needs_dispatcher(x):
        _run(data, float(lambd), generator)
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


def _run_in_place(x: torch.Tensor, lambd: float, generator: torch.Generator | None) -> None:
    registered.require_memory(x)
    _run(x, lambd, generator)


_EXPONENTIAL_IN_PLACE = registered.register(
    "exponential_(Tensor(a!) x, float lambd, Generator? generator) -> ()",
    _run_in_place,
    lambda x, lambd, generator: None,
    (torch.Tag.nondeterministic_seeded,),
)


@torch.library.register_vmap(_EXPONENTIAL, lib=registered.LIBRARY)
def _draw_for_a_batch(
    info: Any, in_dims: Any, like: torch.Tensor, lambd: float, distinct: torch.Tensor
) -> tuple[torch.Tensor, int | None]:
    """Give each member of the batch its own draws, or all the same, as `randomness` asks."""
    batch_dim = in_dims[0]
    if info.randomness == "same" and batch_dim is not None:
        like, batch_dim = like.select(batch_dim, 0), None
    elif info.randomness == "different" and batch_dim is None:
        like, batch_dim = like.new_empty(info.batch_size, *like.shape), 0
    return _EXPONENTIAL(like, lambd, distinct), batch_dim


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
        _reserve(device, generator, turns)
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
    at = x.data_ptr()
    turns, launches = _launches(x.numel(), x.dtype, device, not at % 16, False)
    key, seed, offset = _reserve(device, generator, turns)
    if key is not None:
        _, launches = _launches(x.numel(), x.dtype, device, not at % 16, True)
    words = _as_words(_as_bytes(seed, offset // 4))
    for build, programs, fixed in launches:
        if build.direct:
            build.direct(programs, (at, key, *words, *scale), fixed)
        else:
            build.through_triton(programs, x, key, *words, *scale, *fixed)


@functools.cache
def _source_of(device: torch.device) -> tuple[Callable[[], bool], Any]:
    """Return a function that says whether to draw a key, and the device's own generator.

    Only on NVIDIA is it known how aten moves the offset, and a CUDA graph must not bake one in.
    """
    if device.index is None or not target_of(device).nvidia:
        return lambda: True, None
    return torch.cuda.is_current_stream_capturing, torch.cuda.default_generators[device.index]


def _reserve(
    device: torch.device, generator: torch.Generator | None, turns: int
) -> tuple[torch.Tensor | None, int, int]:
    """Take `turns` counters from the generator: a key in memory, or a seed and an offset."""
    needs_key, default = _source_of(device)
    generator = generator or default
    if needs_key() or (offset := counters.reserve(generator, device, turns)) is None:
        return counters.draw_key(generator, device), 0, 0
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
