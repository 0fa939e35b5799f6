"""The main loop of a solution's process, which answers the worker's requests one at a time.

A solution is the code submitted for a benchmark problem, and the worker is the process that grades
it. `messages.py` has the requests.
"""

import dataclasses
import functools
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import msgspec
from msgspec.structs import replace

from ....devices.triton_internals import hooks, launch_calls
from ....devices.triton_internals.interpreting.progress import InterpreterProgress
from ....devices.vendors.adapters import Adapter
from ....devices.vendors.shared_memory import SharedGpuMemory
from ....frontends.problems.op import ProblemOp
from ....judging.locating.locate import locate
from ....model.faults import NO_ROOM, CaseEndedError, Obstacle
from ....model.foreign_messages import is_out_of_memory
from ....workers.events import Event
from ....workers.serving import describe_with_line
from ...progress import ProgressReporter
from .. import messages
from ..gpu_memory import release_if_much_is_cached
from ..handshake import Handshake
from ..messages import Reply
from ..shared_buffer import SharedBuffer
from .call_loops import CallLoops
from .dynamo import hidden_from_dynamo
from .guarded_calls import GuardedCalls
from .solution import Solution


class RequestServer:
    """Serves the worker at the other end of `connection`.

    Parameters:
        tensor_file, flag_file: The memory files of the `SharedBuffer` and of the `Handshake`.
    """

    def __init__(
        self, adapter: Adapter, connection: Connection, tensor_file: int, flag_file: int
    ) -> None:
        self._adapter, self._connection = adapter, connection
        self._reporting_thread: threading.Thread | None = None
        progress = ProgressReporter(self._report)
        if adapter.on_gpu:
            hooks.watch_compiles(progress.compiling)
            launch_calls.watch_launcher_builds(progress.compiling)
        else:
            InterpreterProgress.current = InterpreterProgress(
                progress.note_progress, progress.compiling
            )
        self._solution = Solution(adapter, progress)
        self._buffer = SharedBuffer(adapter, tensor_file)
        self._guarded_calls = GuardedCalls(self._solution, self._buffer)
        self._loops = CallLoops(self._solution, self._buffer, Handshake(flag_file))
        signal.signal(messages.PAUSE_SIGNAL, self._pause)

    def serve(self) -> None:
        """Answer requests forever."""
        while True:
            request = self._connection.recv()
            reply = self._reply_of(functools.partial(self._handle, request))
            if isinstance(request, messages.GuardedCall):
                release_if_much_is_cached(self._adapter)
            self._send(self._with_signs_of_cheating(reply))
            # The loop follows with no further request, since sleeping would cool the CPU's caches.
            if isinstance(request, messages.PrepareLoop) and not reply.ended:
                reply = self._reply_of(self._loops.run)
                # A long loop is timed up to this reply, so looking for cheats is left to the
                # `FetchResults` that always follows it.
                self._send(self._with_signs_of_cheating(reply) if reply.ended else reply)

    def _with_signs_of_cheating(self, reply: Reply) -> Reply:
        """Return the reply with the cheats seen so far, and the files that were opened."""
        solution = self._solution
        # These are the clocks, the comparisons and the harness's own names that have been replaced.
        if patches := solution.tampering.patches():
            solution.cheats.append(f"it replaces {', '.join(patches[:3])}")
        return replace(reply, cheats=solution.cheats, opened=[*solution.tampering.opened])

    def _send(self, reply: Reply) -> None:
        self._connection.send_bytes(msgspec.msgpack.encode(reply))

    def _report(self, event: Event) -> None:
        """Pass an event to the worker. After a compile or a pause, wait until it has the GPU."""
        if event in messages.EVENTS:
            self._reporting_thread = threading.current_thread()
            self._send(Reply(event=event.value))
            if event in messages.EVENTS_THAT_WAIT:
                self._connection.recv()
            self._reporting_thread = None

    @hidden_from_dynamo
    def _pause(self, *_: object) -> None:
        """Pause a slow call, so that another worker can time. This is a signal's handler."""
        if self._can_pause():
            self._adapter.synchronize()
            self._solution.progress.report(Event.PAUSED)

    def _can_pause(self) -> bool:
        """Return whether stopping the main thread here would harmlessly stop the solution's call.

        It must not cut into a message to the worker, nor into the capture of a CUDA graph.
        """
        adapter, solution = self._adapter, self._solution
        is_in_a_message = self._reporting_thread is threading.main_thread()
        if is_in_a_message or not solution.progress.is_in_implementation:
            return False
        is_capturing = adapter.on_gpu and adapter.module.is_current_stream_capturing()
        return not (is_capturing or solution.runs_in_another_thread())

    def _reply_of(self, step: Callable[[], Reply]) -> Reply:
        """Return the reply of `step` or, if it fails, one that is marked `ended` and says why."""
        try:
            return step()
        except CaseEndedError as ended:
            outcome = ended.outcome
            return Reply(
                faults=[f.replace(actual=self._printable(f.actual)) for f in outcome.faults],
                ended=True,
                line=self._printable(self._solution.line),
                limit=outcome.reason,
                obstacle=outcome.obstacle,
            )
        except Exception as error:  # in our own code, which the solution may have broken
            if is_out_of_memory(error):
                return Reply(ended=True, limit=NO_ROOM, obstacle=Obstacle.MEMORY)
            limit = f"the harness cannot make the call: {describe_with_line(error)}"
            return Reply(ended=True, limit=limit)

    def _printable(self, text: str) -> str:
        """Return the solution's text without the scratch folder's path or control codes."""
        text = text.replace(f"{self._solution.folder}/", "")
        return "".join(letter if letter.isprintable() else " " for letter in text)

    def _handle(self, request: Any) -> Reply:
        """Answer one request. A guarded call and a loop each first drop the other's inputs."""
        match request:
            case messages.MapBuffer():
                return self._map_buffer(request)
            case messages.ImportSolution():
                return self._solution.load(request)
            case messages.GuardedCall():
                self._loops.forget_inputs()
                return self._guarded_calls.call(request)
            case messages.PrepareLoop():
                self._guarded_calls.forget_inputs()
                return self._loops.prepare(request)
            case messages.FetchResults():
                return self._loops.fetch()
        return self._locate(request)

    def _map_buffer(self, request: messages.MapBuffer) -> Reply:
        """Map the shared memory that the request names or, for a size of 0, free memory."""
        self._buffer.close()
        if request.handle:
            self._buffer.use(
                request.size, SharedGpuMemory(self._adapter, request.size, request.handle)
            )
        elif request.size:
            self._buffer.use(request.size, None)
        else:
            self._guarded_calls.forget_inputs()
            self._loops.forget_inputs()
            release_if_much_is_cached(self._adapter)
        return Reply()

    def _locate(self, request: messages.LocateFault) -> Reply:
        """Find the lines that cause a fault, in part by trying small edits of the kernel."""
        spec, solution = ProblemOp(request.problem), self._solution
        function = spec.adapt(solution.entry, solution.takes_outputs)
        under_test = dataclasses.replace(
            solution.under_test, spec=spec, function=function, has_larger_budget=False
        )
        # An edit counts as a fix only if other cases pass with it too.
        others = [request.case.replace(seed=request.case.seed + 2), *spec.inputs.workload_cases[:2]]
        places, _ = locate(under_test, request.case, request.fault, others, is_hurried=True)
        return Reply(
            places=[replace(p, file=os.path.relpath(p.file, solution.folder)) for p in places]
        )
