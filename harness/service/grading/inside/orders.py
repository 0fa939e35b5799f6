"""The loop of a solution's process, which carries out the worker's orders one at a time.

A solution is the code submitted for a benchmark problem, and the worker is the process that grades
it. An order is one of the classes of `messages`, and each gets a `Reply`. Tensors pass through the
`Arena`, a block of shared memory. A burst is several calls that are timed together.
"""

import dataclasses
import os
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
from ..arena import Arena
from ..gpu_memory import release_if_much_is_cached
from ..handshake import Handshake
from ..messages import Reply
from .bursts import Bursts
from .guarded_calls import GuardedCalls
from .solution import Solution


class Orders:
    """Serves the worker at the other end of `connection`.

    Parameters:
        tensor_file, flag_file: The memory files of the `Arena` and of the `Handshake`.
    """

    def __init__(
        self, adapter: Adapter, connection: Connection, tensor_file: int, flag_file: int
    ) -> None:
        self._adapter, self._connection = adapter, connection
        progress = ProgressReporter(self._report)
        if adapter.on_gpu:
            hooks.watch_compiles(progress.compiling)
            launch_calls.watch_launcher_builds(progress.compiling)
        else:
            InterpreterProgress.current = InterpreterProgress(
                progress.note_progress, progress.compiling
            )
        self._solution, self._arena = Solution(adapter, progress), Arena(adapter, tensor_file)
        self._guarded_calls = GuardedCalls(self._solution, self._arena)
        self._bursts = Bursts(self._solution, self._arena, Handshake(flag_file))

    def serve(self) -> None:
        """Answer orders forever, adding to the replies any sign that the solution cheats."""
        solution = self._solution
        while True:
            order = self._connection.recv()
            reply = self._reply_to(order)
            if isinstance(order, messages.Check):
                release_if_much_is_cached(self._adapter)
            # A long burst is timed up to its reply, and `Fetch` always follows it.
            if reply.ended or not isinstance(order, messages.Go):
                if patches := solution.tampering.patches():
                    solution.cheats.append(f"it replaces {', '.join(patches[:3])}")
                reply = replace(reply, cheats=solution.cheats, opened=[*solution.tampering.opened])
            self._connection.send_bytes(msgspec.msgpack.encode(reply))

    def _report(self, event: Event) -> None:
        """Pass a progress event to the worker. After a compile, wait for leave to use the GPU."""
        if event in messages.SIGNS_OF_PROGRESS:
            self._connection.send_bytes(msgspec.msgpack.encode(Reply(event=event.value)))
        if event is Event.COMPILE_ENDED:
            self._connection.recv()  # others may have been given the GPU in the meantime

    def _reply_to(self, order: Any) -> Reply:
        """Carry out an order. If that fails, return a reply that is marked `ended` and says why."""
        try:
            return self._carry_out(order)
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

    def _carry_out(self, order: Any) -> Reply:
        match order:
            case messages.Share():
                return self._share(order)
            case messages.Import():
                return self._solution.load(order)
            case messages.Check():
                self._bursts.forget_inputs()
                return self._guarded_calls.call(order)
            case messages.Load():
                self._guarded_calls.forget_inputs()
                return self._bursts.load(order)
            case messages.Go():
                return self._bursts.go()
            case messages.Fetch():
                return self._bursts.fetch()
        return self._locate(order)

    def _share(self, order: messages.Share) -> Reply:
        """Map the shared memory that the order names or, for a size of 0, free memory."""
        self._arena.close()
        if order.handle:
            self._arena.use(order.size, SharedGpuMemory(self._adapter, order.size, order.handle))
        elif order.size:
            self._arena.use(order.size, None)
        else:
            self._guarded_calls.forget_inputs()
            self._bursts.forget_inputs()
            release_if_much_is_cached(self._adapter)
        return Reply()

    def _locate(self, order: messages.Locate) -> Reply:
        """Find the lines that cause a fault, in part by trying small edits of the kernel."""
        spec, solution = ProblemOp(order.problem), self._solution
        function = spec.adapt(solution.entry, solution.takes_outputs)
        under_test = dataclasses.replace(
            solution.under_test, spec=spec, function=function, has_larger_budget=False
        )
        # An edit counts as a fix only if other cases pass with it too.
        others = [order.case.replace(seed=order.case.seed + 2), *spec.inputs.own_cases[:2]]
        places, _ = locate(under_test, order.case, order.fault, others, is_hurried=True)
        return Reply(
            places=[replace(p, file=os.path.relpath(p.file, solution.folder)) for p in places]
        )
