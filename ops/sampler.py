"""The launches of `kernels.philox`, which use the same counters for each element as aten does."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import torch

from . import counters, relayout
from .integers import cdiv, next_power_of_2
from .kernels import philox
from .launch import Build, Launch
from .rows import merged_axes
from .targets import Target, target_of

_INT32_MAX = 2**31 - 1
_as_bytes, _as_words = struct.Struct("<QQ").pack, struct.Struct("<4i").unpack


class Sampler:
    """Fills tensors of one dtype with exponential draws of one rate, on one device.

    The caller must make that device the current one. A negative `lambd` negates the draws, for a
    view whose sign is not in memory.

    A *key* is a new random seed in device memory, which the kernel uses in place of the generator's
    seed and offset. It is needed off NVIDIA, where it is not known how aten moves the offset, and
    while a CUDA graph is captured, which would freeze the offset.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, lambd: float) -> None:
        self._device, self._dtype = device, dtype
        # No part from `_split_like_aten` has more elements than this.
        self._max_size = cdiv(_INT32_MAX, dtype.itemsize)
        # The kernel takes -1 / lambd as two int32 words, in the precision of the draws.
        precision = torch.promote_types(dtype, torch.float32)
        scale = -1 / torch.tensor([lambd], dtype=precision, device="cpu")
        self._scale = (*scale.view(torch.int32).tolist(), 0)[:2]
        self._needs_key: Callable[[], bool] = lambda: True
        self._default_generator: Any = None
        if device.index is not None and target_of(device).nvidia:
            self._needs_key = torch.cuda.is_current_stream_capturing
            self._default_generator = torch.cuda.default_generators[device.index]

    def fill(self, x: torch.Tensor, generator: torch.Generator | None) -> None:
        """Fill `x`, which has elements, from `generator` or the device's default one."""
        generator = generator or self._default_generator
        if (size := x.numel()) > self._max_size or not x.is_contiguous():
            self._fill_in_parts(x.detach(), generator)
            return
        address, device, has_key = x.data_ptr(), self._device, self._needs_key()
        steps, launches = _launches(size, self._dtype, device, not address % 16, has_key)
        if has_key:
            key, seed, offset = counters.draw_key(generator, device), 0, 0
        else:
            key, (seed, offset) = None, counters.reserve(generator, device, steps)
        # The kernel takes the seed and the first counter as four int32. A counter gives four random
        # words, and the generator's offset counts words.
        words = _as_words(_as_bytes(seed, offset // 4)) + self._scale
        for build, programs, scalars in launches:
            # `direct` launches the compiled kernel with less overhead. The first launch may set it.
            if build.direct:
                build.direct(programs, (address, key, *words), scalars)
            else:
                build.through_triton(programs, x, key, *words, *scalars)

    def _fill_in_parts(self, x: torch.Tensor, generator: Any) -> None:
        """Fill a tensor that is not contiguous, or is too large for 32-bit offsets."""
        parts = _split_like_aten(x)
        # aten reserves counters for the whole tensor before it splits it.
        if len(parts) > 1 and not self._needs_key():
            _, steps = _aten_grid(x.numel(), self._dtype, target_of(self._device))
            counters.reserve(generator, self._device, steps)
        for part in parts:
            dense = part if part.is_contiguous() else part.new_empty(part.shape)
            self.fill(dense, generator)
            if dense is not part:
                relayout.copy_into(part, dense)


def _split_like_aten(x: torch.Tensor) -> list[torch.Tensor]:
    """Return views of `x` in memory order, halved as aten does until 32-bit offsets span each."""
    axes = merged_axes(x.shape, (x.stride(),), range(x.dim()))
    shape, strides = [axis.size for axis in axes], [axis.strides[0] for axis in axes]
    if 0 in strides:
        raise RuntimeError("exponential_ cannot write a tensor whose elements share memory")
    ordered = x.as_strided(shape, strides)
    extents = [(axis.size - 1) * axis.strides[0] * x.itemsize for axis in axes]
    if 1 + sum(extents) <= _INT32_MAX:
        return [ordered]
    dim = extents.index(max(extents))
    halves = ordered.split([shape[dim] // 2, shape[dim] - shape[dim] // 2], dim)
    return [part for half in halves for part in _split_like_aten(half)]


def _aten_grid(size: int, dtype: torch.dtype, target: Target) -> tuple[int, int]:
    """Return the number of threads in aten's grid, and how many counters each one uses."""
    threads = 256 * min(target.cores * (target.threads_per_core // 256), cdiv(size, 256))
    return threads, cdiv(size, threads * (2 if dtype == torch.float64 else 4))


@functools.lru_cache(maxsize=1024)
def _launches(
    size: int, dtype: torch.dtype, device: torch.device, *specialisation: bool
) -> tuple[int, list[Launch]]:
    """Return how many counters each thread uses, and the launches that fill `size` elements.

    `specialisation` says whether the output is aligned and whether there is a key. Triton compiles
    each combination separately.
    """
    target = target_of(device)
    threads, steps = _aten_grid(size, dtype, target)
    block = min(1024, target.max_tile // 4) if target.cores > 1 else next_power_of_2(threads)
    blocks, aligned_size = cdiv(threads, block), size - size % 16
    # Each span is one launch: how many elements it may write, its first block, and its end block.
    spans = [(size, 0, steps * blocks)]
    if aligned_size < size and steps > 1:
        # Stores are 16 bytes wide only if 16 divides the size, so the tail gets its own launch.
        tail_block = (steps - 1) * blocks + aligned_size % threads // block
        spans = [(aligned_size, 0, steps * blocks), (size, tail_block, tail_block + 1)]
    launches = []
    for n_elements, first_block, end_block in spans:
        build = _build(device, dtype, specialisation, n_elements == 1, not n_elements % 16)
        launches.append(
            build.launch_for(
                end_block - first_block,
                (n_elements, threads, first_block, end_block, target.ptx, block),
            )
        )
    return steps, launches


@functools.cache
def _build(device: torch.device, *_specialised_on: object) -> Build:
    """Return the one compiled variant of the kernel for all launches with these properties."""
    return Build(philox.exponential, target_of(device), num_warps=4)
