"""Capturing a call in a CUDA graph, in a way that the process survives if the call forbids it.

`torch.cuda.graph` hides the first error of a failed capture behind a second one. It also leaves the
stream switched, and the allocator and the random generator believing that the capture goes on.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .vendors.adapters import Adapter, Gpu

# These are kept alive, since after a failed capture torch's allocators still point to the graph.
_FAILED_GRAPHS: list[Any] = []


@dataclass(frozen=True)
class CapturedCall:
    """A graph, and what the call returned while it was captured. Replays overwrite `results`."""

    graph: Any
    results: Any

    def replay(self) -> None:
        """Queue the captured work on the current stream."""
        self.graph.replay()


def has_graphs(adapter: Adapter) -> bool:
    return isinstance(adapter, Gpu) and hasattr(adapter.module, "CUDAGraph")


@functools.cache
def _side_stream(gpu: Gpu, device_index: int) -> Any:
    """Return the one stream for all captures, since libraries keep a workspace for each stream."""
    return gpu.module.Stream(device_index)


def capture(gpu: Gpu, call: Callable[[], Any], warm_ups: int = 1, pool: Any = None) -> CapturedCall:
    """Warm `call` up on a side stream, and capture one more call there, which does not run.

    Parameters:
        gpu: A device for which `has_graphs` is true.
        call: Takes no arguments. The tensors that it reads must outlive the graph.
        warm_ups: How often to run the call first, so that it compiles and tunes outside the graph.
        pool: The `graph.pool()` of a living graph whose memory to share. By default none is shared.

    Raises the first error of the call or of the capture. The GPU can be used afterwards.
    """
    module = gpu.module
    stream = _side_stream(gpu, module.current_device())
    gpu.synchronize()
    try:
        with module.stream(stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            for _ in range(warm_ups):
                call()
            gpu.synchronize()
            return _capture_on(stream, module, call, pool or module.graph_pool_handle())
    finally:
        gpu.synchronize()


def _capture_on(stream: Any, module: Any, call: Callable[[], Any], pool: Any) -> CapturedCall:
    """Capture `call` on `stream`, always end the capture, and then raise the first error, if any.

    `module` is `torch.cuda` or its counterpart, and `pool` is the graph's memory pool.
    """
    graph, errors = module.CUDAGraph(), []
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        results = call()
    except BaseException as error:
        errors.append(error)
    module.set_stream(stream)  # a capture must end on the stream on which it began
    try:
        graph.capture_end()
    except RuntimeError as error:
        errors.append(error)
        _recover(module, graph, pool)
    if errors:
        raise errors[0]
    return CapturedCall(graph, results)


def _recover(module: Any, graph: Any, pool: Any) -> None:
    """Do what `capture_end` leaves undone when it raises."""
    _FAILED_GRAPHS.append(graph)
    with contextlib.suppress(RuntimeError):  # newer versions of torch have already done this
        torch._C._cuda_endAllocateToPool(module.current_device(), pool)
        torch._C._cuda_releasePool(module.current_device(), pool)
    # Only a capture that ends well takes the generator out of its capturing mode.
    empty = module.CUDAGraph()
    empty.capture_begin(capture_error_mode="thread_local")
    empty.capture_end()
