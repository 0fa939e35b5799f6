"""The kernels and copies that some calls put on the GPU, as torch's profiler sees them.

The profiler sees a kernel whoever made it: Triton, aten, cuBLAS or an extension.
"""

import json
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..model.kernels import LaunchedKernel
from .vendors.adapters import Gpu

_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCH = re.compile(r"(cu|cuda|hip)\w*Launch\w*Kernel")
# Finds the template argument that says what a generic aten kernel computes, such as `MaxOps`.
_FUNCTOR = re.compile(r"\b(?!gpu_kernel|[AB]?(?:Un|Bin)aryFunctor)\w*(?:Functor|_kernel|Ops?\b)\w*")


def short_name(name: str) -> str:
    """Return a C++ kernel's name without its namespaces and arguments, but with its functor.

    "void at::reduce_kernel<512, at::MaxOps<float>>(int)" becomes "reduce_kernel<MaxOps>".
    """
    if name.startswith(("Memcpy", "Memset")):
        return name.partition(" (")[0]
    head, _, arguments = name.replace("(anonymous namespace)::", "").partition("<")
    bare_name = re.split(r"::| ", head.partition("(")[0])[-1]
    functor = _FUNCTOR.search(arguments.replace("ReduceOp<", "<"))
    return (f"{bare_name}<{functor[0]}>" if functor else bare_name or name)[:100]


def launches_in(events: Sequence[dict[str, Any]]) -> list[LaunchedKernel] | None:
    """Return the launches in a Chrome trace, in order, or None if the profiler has lost some.

    Time in which two kernels overlap counts once, for the one that began first.
    """
    device_events = sorted(
        (e for e in events if e.get("cat") in _DEVICE_WORK), key=lambda e: e["ts"]
    )
    # A launch on the host and its work on the device have the same correlation id.
    seen = {event["args"].get("correlation") for event in device_events}
    for event in events:
        is_launch = event.get("cat") in ("cuda_runtime", "cuda_driver")
        if is_launch and _LAUNCH.match(event["name"]) and event["args"]["correlation"] not in seen:
            return None
    launches, busy_until = [], 0.0
    for event in device_events:
        details, start = event["args"], event["ts"] - device_events[0]["ts"]
        exclusive_us = max(0.0, start + event["dur"] - max(start, busy_until))
        busy_until = max(busy_until, start + event["dur"])
        x, y, z = details.get("block", (0, 0, 0))
        launches.append(
            LaunchedKernel(
                short_name(event["name"]),
                time_us=exclusive_us,
                grid=tuple(details.get("grid", ())),
                threads=x * y * z or None,
                registers=details.get("registers per thread") or None,
                shared_bytes=details.get("shared memory"),
            )
        )
    return launches or None


def traced_launches(gpu: Gpu, run: Callable[[], None]) -> list[LaunchedKernel] | None:
    """Call `run` and return its launches, or None if they cannot be traced.

    `run` must synchronize with the GPU before it returns.
    """
    activity = torch.profiler.ProfilerActivity.CUDA
    if gpu.device.type != "cuda" or activity not in torch.profiler.supported_activities():
        run()
        return None
    # NVIDIA's tracer would stay attached, and add to the host time of every later launch. Before
    # CUDA 12.6, attaching it again can crash a process that has used graphs.
    if tuple(map(int, re.findall(r"\d+", torch.version.cuda or ""))) >= (12, 6):
        os.environ.setdefault("TEARDOWN_CUPTI", "1")
    # `torch.profiler` wraps this class, but first imports Inductor, which takes seconds.
    with torch.autograd.profiler.profile(
        use_device="cuda", use_kineto=True, use_cpu=False
    ) as profile:
        run()
    # Only the exported trace has the grids and the registers in every version of torch.
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(str(path := Path(folder, "trace.json")))
        try:
            return launches_in(json.loads(path.read_bytes(), strict=False)["traceEvents"])
        except (OSError, ValueError, KeyError):
            return None
