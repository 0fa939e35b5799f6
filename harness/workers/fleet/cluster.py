"""Workers on the nodes of a Ray cluster. An actor holds a share of a card, and one worker."""

import collections
import contextlib
import logging
import math
import pickle
import socket
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...devices.vendors.facts import VENDORS, vendor_named
from ...model.errors import HarnessError
from ...model.settings import Settings
from ..setup import Setup
from ..watch import OWN_WORK_S, WorkerLostError
from ..worker import NodeLostError, Worker
from . import shipping

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as error:
    raise HarnessError("--ray needs Ray: install this package's `ray` extra") from error

_CHECKERS_A_CARD = 4
_PLACEMENT_S = 600  # that an actor may wait for its resources


def _actor_class() -> Any:
    """Made in a function, so that Ray sends the class itself: the node cannot import it yet."""

    class Node:
        def load(self, archive: bytes) -> None:
            import io
            import tempfile
            import zipfile

            self.folder = tempfile.TemporaryDirectory(prefix="harness-")
            zipfile.ZipFile(io.BytesIO(archive)).extractall(self.folder.name)
            sys.path.insert(0, self.folder.name)
            self.worker: Any = None

        def call(self, function: str, message: bytes) -> bytes:
            from harness.workers.fleet import node

            return pickle.dumps(node.answer(self, function, pickle.loads(message)))

    return ray.remote(Node)


class RemoteWorker(Worker):
    def __init__(self, setup: Setup, archive: Any, node: str, resource: str, share: float) -> None:
        asked: dict[str, Any] = {"num_cpus": 0, "resources": {resource: share}}
        if resource in ("CPU", "GPU"):
            asked = {"num_cpus": 0, f"num_{resource.lower()}s": share}
        place = NodeAffinitySchedulingStrategy(node, soft=False)
        self._actor = _actor_class().options(scheduling_strategy=place, **asked).remote()
        self._setup, self._loading, self._closed = setup, self._actor.load.remote(archive), False
        self.node, self.lost = node, False

    def call(self, function: str, *args: Any) -> Any:
        try:
            ray.get(self._loading, timeout=_PLACEMENT_S)
            sent = self._actor.call.remote(function, pickle.dumps(args))
            status, payload = pickle.loads(ray.get(sent))
        except ray.exceptions.GetTimeoutError as error:
            raise HarnessError(f"the cluster had no free device for {_PLACEMENT_S} s") from error
        except ray.exceptions.RayTaskError as error:
            raise HarnessError(f"a node cannot run the harness: {error.cause}") from error
        except ray.exceptions.RayError as error:
            self.lost = not self._closed
            raise (HarnessError if self._closed else NodeLostError)("a node is gone") from error
        if status == "lost":
            raise WorkerLostError(*payload)
        if status == "refused":
            raise HarnessError(payload)
        return payload

    def ask(
        self,
        request: Any,
        timeout_s: float = OWN_WORK_S,
        imports_too: bool = False,
        budget_s: float = math.inf,
    ) -> Any:
        return self.call("ask", self._setup, request, timeout_s, imports_too, budget_s)

    def restart(self) -> None:
        self.call("restart")

    def kill(self) -> None:
        self._closed = True
        ray.kill(self._actor)

    def close(self) -> None:
        self.kill()


class Nodes:
    """The nodes that have one kind of device."""

    def __init__(self, vendor: str, device: str, resource: str, devices: dict[str, int]) -> None:
        self.vendor, self._resource, self._devices = vendor_named(vendor), resource, devices
        self.kind = (vendor, device)
        self._started: list[RemoteWorker] = []
        self._sent: set[Path] = set()
        self._each = 1 if resource == "CPU" else _CHECKERS_A_CARD
        self.jobs = self._each * sum(devices.values())

    @property
    def notes(self) -> list[str]:
        return [shipping.described(self._sent)]

    def workers(self, setup: Setup, size: int, timing: bool) -> Sequence[Worker]:
        alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]} & set(self._devices)
        # Ray takes a while to call a node dead, so one that has lost a worker is a last resort.
        alive = alive - {worker.node for worker in self._started if worker.lost} or alive
        resource = self._resource
        # The cores of one processor disturb each other, so it is timed on as one device.
        most = {n: 1 if timing and resource == "CPU" else c for n, c in self._devices.items()}
        each = 1 if timing else self._each
        slots = [
            node
            for turn in range(each * max(most.values()))
            for node, count in most.items()
            if node in alive and turn < each * count
        ]
        if not slots:
            raise HarnessError("every worker's node is lost; `harness resume` goes on from here")
        packed, setup, files = shipping.pack(setup)
        if not self._sent.issuperset(files):
            self._sent.update(files)
            print(shipping.described(self._sent), file=sys.stderr, flush=True)
        archive = ray.put(packed)
        chosen = slots if timing else slots[:size]
        workers = [RemoteWorker(setup, archive, node, resource, 1 / each) for node in chosen]
        self._started += workers
        return workers


@contextlib.contextmanager
def connected(settings: Settings) -> Iterator[list[Nodes]]:
    """The cluster's kinds of device. Nodes with no card take part only if none has one."""
    _reach(settings.ray)
    with contextlib.redirect_stdout(sys.stderr):  # Ray prints its own news, such as a node's death
        try:
            ray.init(settings.ray, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError) as error:
            raise HarnessError(f"--ray {settings.ray}: {error}") from error
        try:
            yield _kinds(settings)
        finally:
            ray.shutdown()


def _reach(address: str) -> None:
    """Ray itself goes on trying for minutes."""
    if address != "auto":
        host, _, port = address.removeprefix("ray://").rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, ValueError, OverflowError) as error:
            raise HarnessError(
                f"--ray {address}: no cluster answers at HOST:PORT: {error}"
            ) from error


def _kinds(settings: Settings) -> list[Nodes]:
    resources = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    vendors = [vendor_named(settings.vendor)] if settings.vendor else VENDORS.values()
    cards = {vendor.ray_resource for vendor in vendors} - {"CPU"}
    found = [(n, r) for n, held in resources.items() for r in cards if held.get(r, 0) >= 1]
    if settings.emulate or not (found or (cards and settings.vendor)):
        found = [(node, "CPU") for node, held in resources.items() if held.get("CPU", 0) >= 1]
    packed, setup, _ = shipping.pack(Setup((), "cpu"))
    probes = [RemoteWorker(setup, packed, node, resource, 0.25) for node, resource in found]
    kinds: dict[tuple[str, str], dict[str, int]] = collections.defaultdict(dict)
    for (node, resource), probe in zip(found, probes, strict=True):
        with contextlib.closing(probe), contextlib.suppress(NodeLostError):
            vendor, device = probe.call("describe", resource != "CPU")
            if settings.emulate or settings.vendor in ("", vendor):
                kinds[vendor, device][node] = int(resources[node][resource])
    if not kinds:
        raise HarnessError(
            f"--ray {settings.ray}: no node has a {settings.vendor or 'free'} device"
        )
    return [
        Nodes(settings.vendor or vendor, device, VENDORS[vendor].ray_resource, nodes)
        for (vendor, device), nodes in sorted(kinds.items())
    ]
