"""The GPU memory that a call needs beyond its inputs and its results."""

import gc
from collections.abc import Callable

import torch
from torch.utils._pytree import tree_leaves

from ...devices.vendors.adapters import Gpu


def extra_bytes(gpu: Gpu, call: Callable[[], object]) -> int | None:
    """Return the peak of what `call` asks of torch's allocator, less the results that it returns.

    The bytes are those requested, since what the allocator rounds them up to depends on its cache.
    Return None if the allocator keeps no such count.
    """
    if not hasattr(gpu.module, "memory_stats"):  # `module` is `torch.cuda`, or a vendor's like it
        return None
    was_collecting = gc.isenabled()
    gc.disable()  # freeing earlier garbage during the call would hide a part of its peak
    try:
        gpu.module.reset_peak_memory_stats()
        before = gpu.module.memory_stats().get("requested_bytes.all.current", 0)
        results = call()
        stats = gpu.module.memory_stats()
    finally:
        if was_collecting:
            gc.enable()
    if not (peak := stats.get("requested_bytes.all.peak")):
        return None
    still_held = max(0, stats["requested_bytes.all.current"] - before)
    tensors = (leaf for leaf in tree_leaves(results) if torch.is_tensor(leaf))
    return peak - before - min(still_held, sum(x.numel() * x.element_size() for x in tensors))
