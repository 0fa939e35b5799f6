"""Workers on this machine, shared among the cards that `--devices` names."""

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

_MOST_JOBS = 16
_WORKER_BYTES = 2 * 2**30


class Site(Protocol):
    """Devices of one kind, which make one run."""

    vendor: Vendor
    jobs: int

    @property
    def notes(self) -> Sequence[str]:
        """What a run should record about where it was made."""

    def workers(self, setup: Setup, size: int, timing: bool) -> Sequence[Worker]:
        """Up to `size` workers; for `timing`, exactly one on each device."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class ThisMachine:
    notes = ()

    def __init__(self, settings: Settings, needs_gpu: bool) -> None:
        self.vendor = vendor_named(settings.vendor or adapters.detect())
        on_gpu = needs_gpu and self.vendor.name != "cpu"
        if on_gpu:
            adapters.require_gpu(self.vendor.name)
        self._cards: list[tuple[tuple[str, str], ...]] = [()]
        if settings.devices:
            if not on_gpu:
                raise HarnessError("--devices needs cards; the interpreter's workers are --jobs")
            names = adapters.adapter_for(self.vendor.name).card_names()
            self._cards = [_showing(self.vendor, i) for i in _chosen(settings.devices, names)]
        affordable = max(1, psutil.virtual_memory().available // _WORKER_BYTES)
        self.jobs = max(min(cores(), _MOST_JOBS, affordable), len(self._cards))

    def workers(self, setup: Setup, size: int, timing: bool) -> list[Worker]:
        size = len(self._cards) if timing else size
        setup = dataclasses.replace(setup, threads=max(1, cores() // size))
        cards = (self._cards[turn % len(self._cards)] for turn in range(size))
        return [Worker(dataclasses.replace(setup, environment=card)) for card in cards]


def _chosen(given: str, names: Sequence[str]) -> list[int]:
    known = [str(index) for index in range(len(names))]
    parts = known if given == "all" else [part.strip() for part in given.split(",")]
    if not set(parts) <= set(known):
        raise HarnessError(f"--devices {given}: give `all`, or some of {','.join(known)}")
    chosen = sorted(set(map(int, parts)))
    if len({names[index] for index in chosen}) > 1:
        listed = ", ".join(f"{index} is {names[index]}" for index in chosen)
        raise HarnessError(f"--devices {given}: a run is of one kind of card, but {listed}")
    return chosen


def _showing(vendor: Vendor, index: int) -> tuple[tuple[str, str], ...]:
    """The variable that leaves a process only the card that this one knows by `index`."""
    for name in vendor.visible_devices:
        if name in os.environ:
            return ((name, os.environ[name].split(",")[index].strip()),)
    return ((vendor.visible_devices[0], str(index)),)
