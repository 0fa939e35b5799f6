"""Workers on the nodes of a Ray cluster. Each Ray actor holds a share of a GPU and one worker."""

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
from ..watch import HARNESS_WORK_S, WorkerLostError
from ..worker import NodeLostError, Worker
from . import shipping

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as error:
    raise HarnessError("--ray needs Ray: install this package's `ray` extra") from error

_CHECKERS_PER_GPU = 4  # workers that share one GPU, unless they are timing kernels
_PLACEMENT_S = 600  # the longest that an actor may wait for its resources


def _actor_class() -> Any:
    """Return the class of the actors.

    It is defined inside a function so that Ray sends the class itself, which a node cannot import
    before it has unpacked the harness.
    """

    class Node:
        """A Ray actor that unpacks the harness, and then passes calls to `fleet.node`."""

        def load(self, archive: bytes) -> None:
            """Unpack the zip that holds the harness and the user's code, and put it on the path."""
            import io
            import tempfile
            import zipfile

            self.folder = tempfile.TemporaryDirectory(prefix="harness-")
            zipfile.ZipFile(io.BytesIO(archive)).extractall(self.folder.name)
            sys.path.insert(0, self.folder.name)
            self.worker: Any = None

        def call(self, function: str, message: bytes) -> bytes:
            """Call a function of `fleet.node`. Its arguments and its result are pickled."""
            from harness.workers.fleet import node

            return pickle.dumps(node.answer(self, function, pickle.loads(message)))

    return ray.remote(Node)


class RemoteWorker(Worker):
    """A worker inside a Ray actor that holds `share` of one `resource` of `node`."""

    is_local = False

    def __init__(self, setup: Setup, archive: Any, node: str, resource: str, share: float) -> None:
        resources: dict[str, Any] = {"num_cpus": 0, "resources": {resource: share}}
        if resource in ("CPU", "GPU"):
            resources = {"num_cpus": 0, f"num_{resource.lower()}s": share}
        placement = NodeAffinitySchedulingStrategy(node, soft=False)
        self._actor = _actor_class().options(scheduling_strategy=placement, **resources).remote()
        self._setup, self._loading, self._closed = setup, self._actor.load.remote(archive), False
        self.node = node
        self.lost = False  # whether its node has died

    def call(self, function: str, *args: Any) -> Any:
        """Call one of the functions of `fleet.node` in the actor, and return its result.

        If the actor is gone, raise NodeLostError, or HarnessError if `kill` has ended it.
        """
        try:
            ray.get(self._loading, timeout=_PLACEMENT_S)
            pending = self._actor.call.remote(function, pickle.dumps(args))
            result = pickle.loads(ray.get(pending))
        except ray.exceptions.GetTimeoutError as error:
            raise HarnessError(f"the cluster had no free device for {_PLACEMENT_S} s") from error
        except ray.exceptions.RayTaskError as error:
            raise HarnessError(f"a node cannot run the harness: {error.cause}") from error
        except ray.exceptions.RayError as error:
            self.lost = not self._closed
            raise (HarnessError if self._closed else NodeLostError)("a node is gone") from error
        if isinstance(result, WorkerLostError | HarnessError):
            raise result
        return result

    def ask(
        self,
        request: Any,
        timeout_s: float = HARNESS_WORK_S,
        imports_too: bool = False,
        budget_s: float = math.inf,
    ) -> Any:
        """Return the worker's answer to a request. The time limits are those of `Worker.ask`."""
        return self.call("ask", self._setup, request, timeout_s, imports_too, budget_s)

    def restart(self) -> None:
        self.call("restart")

    def kill(self) -> None:
        self._closed = True
        ray.kill(self._actor)

    def close(self) -> None:
        self.kill()


class Nodes:
    """The nodes of a cluster that have one kind of device.

    Parameters:
        vendor: The name of the devices' vendor.
        device: The devices' model name.
        resource: What Ray calls such a device, such as "GPU" or "NPU".
        devices: The number of devices on each node, by the node's id.
    """

    def __init__(self, vendor: str, device: str, resource: str, devices: dict[str, int]) -> None:
        self.vendor, self._resource, self._devices = vendor_named(vendor), resource, devices
        self.kind = (vendor, device)
        self._started: list[RemoteWorker] = []
        self._sent: set[Path] = set()
        self._workers_per_device = 1 if resource == "CPU" else _CHECKERS_PER_GPU
        self.jobs = self._workers_per_device * sum(devices.values())  # how many workers fit at once

    @property
    def notes(self) -> list[str]:
        """Return the lines that a run should record about the files sent to the cluster."""
        return [shipping.described(self._sent)]

    def workers(self, setup: Setup, size: int, timing: bool) -> Sequence[Worker]:
        """Start up to `size` workers, spread over the nodes; for `timing`, one on each device."""
        alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]} & set(self._devices)
        # Ray takes a while to call a node dead, so one that has lost a worker is a last resort.
        alive = alive - {worker.node for worker in self._started if worker.lost} or alive
        resource = self._resource
        # The cores of one processor disturb each other, so for timing they count as one device.
        device_counts = {
            n: 1 if timing and resource == "CPU" else c for n, c in self._devices.items()
        }
        per_device = 1 if timing else self._workers_per_device
        slots = [
            node
            for turn in range(per_device * max(device_counts.values()))
            for node, count in device_counts.items()
            if node in alive and turn < per_device * count
        ]
        if not slots:
            raise HarnessError("every worker's node is lost; `harness resume` goes on from here")
        packed, setup, files = shipping.pack(setup)
        if not self._sent.issuperset(files):
            self._sent.update(files)
            print(shipping.described(self._sent), file=sys.stderr, flush=True)
        archive = ray.put(packed)
        chosen = slots if timing else slots[:size]
        workers = [RemoteWorker(setup, archive, node, resource, 1 / per_device) for node in chosen]
        self._started += workers
        return workers


@contextlib.contextmanager
def connected(settings: Settings) -> Iterator[list[Nodes]]:
    """Connect to the cluster, and yield its nodes by kind of device.

    Nodes with no GPU take part only if no node has one.
    """
    _require_reachable(settings.ray)
    with contextlib.redirect_stdout(sys.stderr):  # Ray prints its own news, such as a node's death
        try:
            ray.init(settings.ray, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError) as error:
            raise HarnessError(f"--ray {settings.ray}: {error}") from error
        try:
            yield _nodes_by_device(settings)
        finally:
            ray.shutdown()


def _require_reachable(address: str) -> None:
    """Raise HarnessError at once if nothing listens at `address`. Ray would retry for minutes."""
    if address != "auto":
        host, _, port = address.removeprefix("ray://").rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, ValueError, OverflowError) as error:
            raise HarnessError(
                f"--ray {address}: no cluster answers at HOST:PORT: {error}"
            ) from error


def _nodes_by_device(settings: Settings) -> list[Nodes]:
    """Ask each node which device it has, and group the nodes that suit `settings` by device.

    CPUs are used with `--emulate` or `--vendor cpu`, or if there is no `--vendor` and no GPU.
    """
    resources = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    vendors = [vendor_named(settings.vendor)] if settings.vendor else VENDORS.values()
    gpu_resources = {vendor.ray_resource for vendor in vendors} - {"CPU"}
    candidates = [
        (n, r) for n, amounts in resources.items() for r in gpu_resources if amounts.get(r, 0) >= 1
    ]
    if settings.emulate or not (candidates or (gpu_resources and settings.vendor)):
        candidates = [
            (node, "CPU") for node, amounts in resources.items() if amounts.get("CPU", 0) >= 1
        ]
    packed, setup, _ = shipping.pack(Setup((), "cpu"))
    describers = [
        RemoteWorker(setup, packed, node, resource, 0.25) for node, resource in candidates
    ]
    by_device: dict[tuple[str, str], dict[str, int]] = collections.defaultdict(dict)
    for (node, resource), describer in zip(candidates, describers, strict=True):
        with contextlib.closing(describer), contextlib.suppress(NodeLostError):
            vendor, device = describer.call("describe", resource != "CPU")
            if settings.emulate or settings.vendor in ("", vendor):
                by_device[vendor, device][node] = int(resources[node][resource])
    if not by_device:
        raise HarnessError(
            f"--ray {settings.ray}: no node has a {settings.vendor or 'free'} device"
        )
    return [
        Nodes(settings.vendor or vendor, device, VENDORS[vendor].ray_resource, nodes)
        for (vendor, device), nodes in sorted(by_device.items())
    ]
