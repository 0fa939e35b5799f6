"""Workers on this machine, shared among the GPUs that `--devices` names."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Protocol

import psutil

from ...devices.vendors import adapters
from ...devices.vendors.facts import Vendor, vendor_named
from ...model.errors import HarnessError
from ...model.settings import Settings
from ..setup import Setup
from ..worker import Worker

_MAX_JOBS = 16  # the most workers by default, unless there are more GPUs than that
_WORKER_BYTES = 2 * 2**30  # the host memory that is allowed for each worker


class Site(Protocol):
    """Devices of one kind, on which one run is made: this machine's, or a cluster's."""

    vendor: Vendor
    jobs: int  # how many workers can run at once by default

    @property
    def notes(self) -> Sequence[str]:
        """Return the lines that a run should record about where it was made."""

    def workers(self, setup: Setup, size: int, timing: bool) -> Sequence[Worker]:
        """Start up to `size` workers; for `timing`, start exactly one on each device."""


def cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class ThisMachine:
    """The `Site` of a run that uses no cluster."""

    notes = ()

    def __init__(self, settings: Settings, needs_gpu: bool) -> None:
        self.vendor = vendor_named(settings.vendor or adapters.detect())
        on_gpu = needs_gpu and self.vendor.name != "cpu"
        if on_gpu:
            adapters.require_gpu(self.vendor.name)
        self._gpu_environments: list[tuple[tuple[str, str], ...]] = [()]
        if settings.devices:
            if not on_gpu:
                raise HarnessError("--devices needs GPUs; the interpreter's workers are --jobs")
            names = adapters.adapter_for(self.vendor.name).device_names()
            self._gpu_environments = [
                _environment_for(self.vendor, i) for i in _chosen_indices(settings.devices, names)
            ]
        fit_in_memory = max(1, psutil.virtual_memory().available // _WORKER_BYTES)
        self.jobs = max(min(cores(), _MAX_JOBS, fit_in_memory), len(self._gpu_environments))

    def workers(self, setup: Setup, size: int, timing: bool) -> list[Worker]:
        """Start `size` workers, spread over the GPUs; for `timing`, start one on each GPU."""
        size = len(self._gpu_environments) if timing else size
        setup = dataclasses.replace(setup, threads=max(1, cores() // size))
        environments = (
            self._gpu_environments[turn % len(self._gpu_environments)] for turn in range(size)
        )
        return [
            Worker(dataclasses.replace(setup, environment=variables)) for variables in environments
        ]


def _chosen_indices(given: str, names: Sequence[str]) -> list[int]:
    """Return the GPUs that `--devices` chooses, given the model names of all of them."""
    known = [str(index) for index in range(len(names))]
    parts = known if given == "all" else [part.strip() for part in given.split(",")]
    if not set(parts) <= set(known):
        raise HarnessError(f"--devices {given}: give `all`, or some of {','.join(known)}")
    chosen = sorted(set(map(int, parts)))
    if len({names[index] for index in chosen}) > 1:
        listed = ", ".join(f"{index} is {names[index]}" for index in chosen)
        raise HarnessError(f"--devices {given}: a run is of one kind of GPU, but {listed}")
    return chosen


def _environment_for(vendor: Vendor, index: int) -> tuple[tuple[str, str], ...]:
    """Return the environment variable that hides all GPUs but one from a child process.

    `index` counts the GPUs that this process can see, which the user may have limited already.
    The result is one `(name, value)` pair in a tuple, as in `(("CUDA_VISIBLE_DEVICES", "2"),)`.
    """
    for name in vendor.visible_devices:
        if name in os.environ:
            return ((name, os.environ[name].split(",")[index].strip()),)
    return ((vendor.visible_devices[0], str(index)),)
