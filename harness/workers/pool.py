"""Several workers that have loaded the same code, each driven by a thread."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any, TypeVar

from ..model.errors import HarnessError
from ..model.faults import Kind
from .watch import HARNESS_WORK_S, WorkerLostError
from .worker import NodeLostError, Worker

T = TypeVar("T")
R = TypeVar("R")


_MAX_REPLACEMENTS = 3  # how many times a pool may start new workers after losing all that it had


class Pool:
    """Hands work to whichever worker is free. Leaving its `with` block kills the workers.

    Parameters:
        workers: The workers, which must not be empty.
        replace: Starts new workers after the cluster nodes of all the others have died.
    """

    def __init__(
        self, workers: Sequence[Worker], replace: Callable[[], Sequence[Worker]] = tuple
    ) -> None:
        self._workers: list[Worker] = []
        self._idle: queue.LifoQueue[Worker | None] = queue.LifoQueue()
        self._alive_count, self._lock = 0, threading.Lock()
        self._replacements = [replace] * _MAX_REPLACEMENTS
        self._add(workers)
        self.size = len(workers)
        self._threads = ThreadPoolExecutor(len(workers))

    def _add(self, workers: Sequence[Worker]) -> None:
        self._workers += workers
        self._alive_count += len(workers)
        for worker in workers:
            self._idle.put(worker)

    def _drop_lost(self, worker: Worker) -> None:
        """Forget a worker whose cluster node has died. If it was the last, try to start new ones.

        If there are still no workers, a None in the queue of idle ones tells the waiting threads.
        """
        worker.kill()
        with self._lock:
            self._alive_count -= 1
            if not self._alive_count and self._replacements:
                with contextlib.suppress(HarnessError):
                    self._add(self._replacements.pop()())
            if not self._alive_count:
                self._idle.put(None)

    def submit(self, work: Callable[..., R], *args: Any) -> Future[R]:
        """Call `work(worker, *args)` once a worker is free, and return the future of its result.

        If that worker's cluster node dies, the work is tried again on another worker.
        """

        def with_worker() -> R:
            """Do the work on an idle worker, retrying on another if that worker's node is lost."""
            while worker := self._idle.get():
                try:
                    return work(worker, *args)
                except NodeLostError:
                    self._drop_lost(worker)
                    worker = None
                finally:
                    if worker:
                        self._idle.put(worker)
            self._idle.put(None)
            raise HarnessError("every worker's node is lost; `harness resume` goes on from here")

        return self._threads.submit(with_worker)

    def each(self, work: Callable[[Worker, T], R], items: Iterable[T]) -> Iterator[tuple[T, R]]:
        """Run `work(worker, item)` for every item, and yield `(item, result)` as each one ends."""
        futures = {self.submit(work, item): item for item in items}
        for future in as_completed(futures):
            yield futures[future], future.result()

    def ask(self, request: Any, timeout_s: float = HARNESS_WORK_S) -> Any:
        """Return the answer to a request that the command cannot do without.

        If the worker crashes or hangs, raise HarnessError, which ends the command. The time limit
        also applies to importing the code under test (`imports_too`).
        """
        try:
            return self.submit(
                lambda worker: worker.ask(request, timeout_s, imports_too=True)
            ).result()
        except WorkerLostError as lost:
            advice = (
                "; if it needs longer, raise --timeout" if lost.outcome.fault(Kind.HANG) else ""
            )
            message = f"while loading the implementation, {lost}{advice}"
            raise HarnessError(message) from lost

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()
