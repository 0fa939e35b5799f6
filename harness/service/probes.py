"""The small self-tests that `harness doctor` runs on a device.

Each takes the device's `Adapter` and the package of built-in kernels. It returns a line that says
what it saw, or raises if the test fails.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..devices.vendors.adapters import Adapter, Gpu
from ..judging.timing.clocks import EventClock
from ..model.case import FLOATS


def _events(adapter: Adapter, ops: Any) -> str:
    """Time one pass over 64 MB with device events, as the timer does.

    The timer first holds the stream, which is to keep it busy until all the work has been queued.
    """
    if not isinstance(adapter, Gpu):
        return "none; the interpreter is timed by the wall clock"
    x = torch.ones(2**24, device=adapter.device)
    x.add_(1)
    sample = EventClock(adapter).time(lambda: x.add_(1), 1e-3)
    if not sample.device_s > 0 or sample.starved:  # starved: the GPU ran out of queued work
        raise RuntimeError(f"the stream was not held, or no time passed: {sample}")
    megabytes = adapter.cache_bytes() >> 20
    return f"a pass over 64 MB took {sample.device_s * 1e6:.0f} us; the cache is {megabytes} MB"


def _generator(adapter: Adapter, ops: Any) -> str:
    """Check that a seed decides the draws of `exponential_`, and that each call advances it."""
    draws = []
    for _ in range(2):
        adapter.default_generator().manual_seed(7)
        draws += [
            ops.exponential_(torch.empty(4096, device=adapter.device)).cpu() for _ in range(2)
        ]
    if not torch.equal(draws[0], draws[2]) or torch.equal(draws[0], draws[1]):
        raise RuntimeError("the seed does not decide the draws, or two calls gave the same ones")
    return f"seeds and advances; the mean of 4,096 draws is {draws[0].mean():.3f}"


def _kernel(adapter: Adapter, ops: Any) -> str:
    """Compile and run one built-in kernel, and compare it with torch on the CPU."""
    x = torch.arange(4000.0).view(4, 1000).sin()
    error = (ops.log_softmax(x.to(adapter.device), 1).cpu() - x.log_softmax(1)).abs().max().item()
    if not error < 1e-5:
        raise RuntimeError(f"log_softmax is off by {error}")
    return f"log_softmax is right to {error:.1e}"


def _dtypes(adapter: Adapter, ops: Any) -> str:
    """Check that the device has every float dtype that its vendor is known to have."""
    x = torch.ones(2, device=adapter.device)
    expected = [name for name in FLOATS if name not in adapter.vendor.missing_dtypes]
    if lost := [n for n in expected if x.to(getattr(torch, n)).dtype != getattr(torch, n)]:
        raise RuntimeError(f"the device has no {', '.join(lost)}")
    return ", ".join(expected)


def _patches(adapter: Adapter, ops: Any) -> str:
    """Check that the patches of Triton's interpreter work."""
    if adapter.on_gpu:
        return "none are needed on a GPU"
    from ..devices.triton_internals.interpreting import probes

    return probes.verify()


PROBES: dict[str, Callable[[Adapter, Any], str]] = {
    "patches": _patches,
    "dtypes": _dtypes,
    "events": _events,
    "generator": _generator,
    "kernel": _kernel,
}
