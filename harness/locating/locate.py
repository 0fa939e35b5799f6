"""One failing case, run again on a tape and then with small edits, to name its likeliest lines."""

import contextlib
import itertools
import linecache
import time
import traceback
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..judging.calls import Subject
from ..judging.guards import HUGE, NAN, Poison
from ..judging.trial import Called, Trial
from ..model.case import Case
from ..model.faults import CaseEndedError, Fault
from ..model.header import Place
from ..oracles.bound import error_ratios
from ..oracles.values import ValueOracle
from ..specs.problem import Problem, problem_of
from ..triton_internals.interpreting.state import STATE
from ..triton_internals.interpreting.tape import Line, Tape, TooLongError, users_lines
from .accesses import addresses_of
from .evidence import Clues, Evidence, launch_line
from .slips import edits_of

Located = tuple[tuple[Place, ...], str]  # or why there is none
_SECONDS, _MOST_PLACES = 4.0, 3
_ROUNDING = 0.25  # a larger error, as a share of the result, is not put down to precision
_OF_THE_HOST = (
    "wrong_shape",
    "wrong_dtype",
    "wrong_layout",
    "wrong_exception",
    "no_exception",
    "in_place",
    "not_a_view",
    "output_reused",
)


class _Attempt:
    """One call under guard, and what is wrong with it."""

    def __init__(
        self, subject: Subject, problem: Problem, poison: Poison, tape: Tape | None = None
    ) -> None:
        self.trial, self.problem, self._subject = Trial(subject, problem), problem, subject
        self.called: Called | None = None
        self.ended: CaseEndedError | None = None
        try:
            with tape.recording() if tape else contextlib.nullcontext():
                self.called = self.trial.call(poison, problem.values)
            self.faults = list(self.called.faults)
            if self.called.results is not None and not problem.contract.raises:
                (tally,) = problem.oracle(subject.tolerance).check(
                    [self.called.results], [poison.fresh]
                )
                self.faults += tally.faults.values()
        except CaseEndedError as ended:
            self.ended, self.faults = ended, list(ended.outcome.faults)

    def wrong(self) -> tuple[np.ndarray, float, torch.dtype]:
        """Of the first wrong result: its wrong elements' addresses, its relative error, its dtype."""
        results = self.called and self.called.results
        oracle = (
            results
            and not self.problem.contract.raises
            and self.problem.oracle(self._subject.tolerance)
        )
        for name, expected in oracle.final() if results and isinstance(oracle, ValueOracle) else ():
            if results and torch.is_tensor(result := results[name]):
                actual = result.detach()[expected.piece]
                if (ratios := error_ratios(actual, expected).reshape(-1)).gt(1).any():
                    order = ratios.argsort(descending=True, stable=True)[: int(ratios.gt(1).sum())]
                    error = (
                        actual.double() - expected.values
                    ).abs().max() / expected.values.abs().max()
                    return (
                        addresses_of(actual).reshape(-1)[order.numpy()],
                        float(error),
                        actual.dtype,
                    )
        return np.zeros(0, np.int64), 0.0, getattr(torch, self.problem.case.dtype)


def _from_the_tape(tape: Tape, attempt: _Attempt, kind: str) -> Clues:
    wrong, error, dtype = attempt.wrong()
    evidence, kinds = Evidence(tape, wrong), {kind, *(fault.kind for fault in attempt.faults)}
    if attempt.problem.case.layouts:
        yield from evidence.ignored_strides()
    if attempt.called and attempt.called.raced:
        yield from evidence.races()
    if "stray_write" in kinds:
        yield from evidence.stray_writes()
    if "input_changed" in kinds:
        changes = attempt.problem.contract.effects.changes
        yield from evidence.stores_into(
            [x for at, x in enumerate(attempt.trial.tensors) if at not in changes]
        )
    if kind == "unwritten":
        yield from evidence.unwritten()
    if kind == "masked_load":
        yield from evidence.masked_loads()
    yield from evidence.stray_reads()
    if kind == "non_finite":
        yield from evidence.non_finite()
    yield from evidence.left_out()
    if kind == "wrong_value" and error < _ROUNDING:
        yield from evidence.lost_precision(dtype)
    if kind != "unwritten":
        yield from evidence.unwritten() if "unwritten" in kinds else ()
    yield from evidence.last_store()


@contextlib.contextmanager
def _trying(deadline: float, **state: Any) -> Iterator[None]:
    def on_progress() -> None:
        beat()
        if time.monotonic() > deadline:
            raise TooLongError

    beat = STATE.on_progress
    vars(STATE).update(state, on_progress=on_progress)
    try:
        yield
    finally:
        vars(STATE).update(on_progress=beat, edited={}, constants={})


def _by_editing(
    subject: Subject, tape: Tape, attempt: _Attempt, suspects: list[Line], deadline: float
) -> Clues:
    ran = {(each.at.file, each.at.line) for each in tape.operations}
    order = {line[:2]: at for at, line in reversed(list(enumerate(suspects)))}
    edits = []
    for function in tape.functions:
        named = (launch.named for launch in tape.launches if launch.kernel == function.__name__)
        edits += edits_of(
            function,
            [
                n
                for n, x in next(named, {}).items()
                if type(x) is int and not n.isupper() and n in function.__code__.co_varnames
            ],
        )
    edits = [edit for edit in edits if edit.at[:2] in ran or edit.rank == 0]
    problem, found = attempt.problem, list[Any]()
    for edit in sorted(edits, key=lambda edit: (edit.rank, order.get(edit.at[:2], len(suspects)))):
        if time.monotonic() > deadline or (found and edit.rank > found[0].rank) or len(found) == 2:
            break
        with (
            contextlib.suppress(Exception),
            _trying(deadline, edited={edit.function: edit.applied()}),
        ):
            tries = (
                _Attempt(subject, each, poison)
                for each, poison in ((problem, NAN), (problem.reseeded, HUGE))
            )
            if all(edit.at != each.at for each in found) and not any(
                t.ended or t.faults for t in tries
            ):
                found.append(edit)
                yield edit.at, f"perhaps this: {edit}"


def _refusal(subject: Subject, tape: Tape, attempt: _Attempt, deadline: float) -> Clues:
    """An exception, a limit or the compiler has ended the call."""
    error, launch = (
        getattr(attempt.ended, "error", None),
        tape.launches[-1] if tape.launches else None,
    )
    if error and type(error).__name__ != "CompilationError":
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        inner = next(users_lines(frame), None)
        frames = {
            (f.f_code.co_filename, f.f_code.co_name): n
            for f, n in traceback.walk_tb(error.__traceback__)
        }
        if inner and (line := frames.get((inner.file, inner.function), 0)):
            yield Line(inner.file, line, ""), f"it is raised here, in {inner.function}"
        return
    if not launch:
        return
    fits = ""
    if attempt.faults[0].kind == "launch_limit":
        tiles = {
            n: x
            for n, x in launch.named.items()
            if type(x) is int and (n.isupper() or n == "num_warps")
        }
        while tiles and not fits and max(tiles.values()) > 1 and time.monotonic() < deadline:
            name = (
                max(tiles, key=lambda each: tiles[each])
                if "warps" not in attempt.faults[0].actual.partition(";")[0]
                or "num_warps" not in tiles
                else "num_warps"
            )
            tiles[name] //= 2
            with _trying(deadline, constants={(launch.kernel, n): x for n, x in tiles.items()}):
                again = _Attempt(subject, attempt.problem, NAN)
            if not tiles[name] or "grid" in attempt.faults[0].actual:
                break
            if not again.ended:
                fits = "; it fits with " + ", ".join(
                    f"{n}={x}" for n, x in tiles.items() if x != launch.named[n]
                )
    yield launch_line(launch), f"this launch, with the grid {launch.grid}, is refused{fits}"
    if tape.operations and (last := tape.operations[-1]).launch is launch:
        yield last.at, "it had got as far as this"


def locate(subject: Subject, case: Case, fault: Fault) -> Located:
    deadline = time.monotonic() + _SECONDS
    problem = problem_of(subject.spec, case, subject.adapter, keep=True)
    attempt = _Attempt(subject, problem, NAN, tape := Tape(deadline))
    if not (attempt.faults or attempt.ended) and isinstance(
        problem.oracle(subject.tolerance), ValueOracle
    ):
        attempt = _Attempt(subject, problem.reseeded, HUGE, tape := Tape(deadline))
    kinds = {each.kind for each in attempt.faults}
    if time.monotonic() > deadline:
        return (), f"not found: the case takes the interpreter over {_SECONDS:g} s"
    if attempt.ended and kinds and "stray_write" not in kinds:
        clues = list(_refusal(subject, tape, attempt, deadline))
    elif not tape.launches:
        return (), ""
    elif fault.kind in _OF_THE_HOST:
        clues = [(launch_line(tape.launches[-1]), "only a guess: the host code round this launch")]
    elif not kinds and isinstance(problem.oracle(subject.tolerance), ValueOracle):
        why = (
            attempt.ended.outcome.reason
            if attempt.ended
            else "one call in the interpreter is right"
        )
        return (), f"not found: {why}"
    else:
        clues = list(itertools.islice(_from_the_tape(tape, attempt, fault.kind), 12))
        if kinds and not (attempt.called and attempt.called.raced):
            clues = [
                *_by_editing(subject, tape, attempt, [line for line, _ in clues], deadline),
                *clues,
            ]
    reasons: dict[Line, list[str]] = {}
    for line, why in clues:
        own = reasons.setdefault(next((seen for seen in reasons if seen[:2] == line[:2]), line), [])
        own += (
            [why]
            if not own or (len(own) == 1 and own[0].startswith("perhaps") and "guess" not in why)
            else []
        )
    sure = [line for line in reasons if not reasons[line][0].startswith("only a guess")]
    return tuple(
        Place(
            *line,
            "; ".join(reasons[line][::-1]),
            linecache.getline(line.file, line.line).strip()[:200],
        )
        for line in (sure or list(reasons))[:_MOST_PLACES]
    ), ""
