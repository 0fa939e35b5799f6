"""Searching for a small edit of a kernel that makes the failing case pass, and others like it.

A suspect is a statement or a launch that may hold the bug. An edit's cost is higher the less
plausible it is. A fix is an edit with which the failing case and others like it pass, and its
rivals are other edits of about the same cost that pass too. To perturb a statement is to change its
value a little on purpose.

The shrunk case is the smallest failing one. It is recorded once, so that it can be replayed with an
edit in about a millisecond. A replay is only a first test: a fix must also pass real calls.
"""

import ast
import contextlib
import functools
import itertools
import re
import time
from collections.abc import Iterator, Sequence

from ...devices.triton_internals.interpreting.kernel_trace import KernelTrace
from ...devices.triton_internals.interpreting.statements import Source, names_in, walk
from ...devices.triton_internals.interpreting.stepping import Replacement
from ...model.case import Case
from ...model.faults import CaseEndedError
from ..checks.guards import NAN, Poison
from ..prepared_case import PreparedCase
from .edit_queue import Candidate, EditQueue
from .evidence import BlamedLine
from .replayable_case import MILD_POISON, ReplayableCase
from .rerun import Rerun
from .statement_editor import Edit
from .suspects import Suspect, replacement_for, suspects_in
from .verifying import Verifier

RIVAL_MARGIN = 1.5  # after a fix, edits that cost up to this much more are still tried
_MAX_COST = 8.0  # an edit that costs more is never tried
_MAX_BRIEF_COST = 2.0  # the same limit for a brief search
_MAX_FIXES = 3
_MAX_PERTURBED = 25  # the most statements that are perturbed in the larger case
_MAX_SCALINGS = 6  # the most floats of one statement that are scaled, one at a time
# Each stage of the search may take this share of the time that is left when it begins.
_RECORDING_SHARE = 0.4
_PERTURBING_SHARE = 0.2
_BRANCHES_SHARE = 0.1
_EDITS_SHARE = 0.75


class EditSearch:
    """Tries edits on the statements that a failing call has run.

    Parameters:
        trace: The record of every operation that the failing call ran in the interpreter.
        rerun: That call, with its results and its faults.
        unshrunk: Larger cases that fail for the same cause.
        deadline: The `time.thread_time()` at which to stop.

    Attributes:
        suspects: The statements and launches that were considered, with what was found.
        has_tried_rivals: Whether the edits that cost about as much as the best fix were all tried.
    """

    def __init__(
        self, trace: KernelTrace, rerun: Rerun, unshrunk: Sequence[Case], deadline: float
    ) -> None:
        self._rerun, self._deadline = rerun, deadline
        self._sources = {function: Source(function) for function in trace.functions}
        self._verifier = Verifier(rerun, self._sources, unshrunk, deadline)
        self.suspects: list[Suspect] = []
        self.has_tried_rivals = False

    def run(self, blamed_lines: Sequence[BlamedLine], is_brief: bool) -> None:
        """Fill in `suspects`, starting from the lines that reading the trace has blamed.

        A brief search tries only the cheapest edits of those lines, and keeps only the suspects
        that it can fix. A full search first perturbs each statement, to see which results depend on
        it, and inverts each `if` on a constant. If no edit then works, it perturbs a larger case.
        """
        shrunk = self._record_case(self._rerun.prepared, self._rerun.poison)
        if not (shrunk and shrunk.fails):
            return
        suspects = suspects_in(shrunk, list(self._sources.values()), blamed_lines)
        if is_brief:
            self._try_edits(shrunk, [x for x in suspects if x.blamed], _MAX_BRIEF_COST)
            self.suspects = [x for x in suspects if x.fix]
            return
        statements = [x for x in suspects if not x.launch]
        # `search_penalty` is lower the more the evidence so far points to the statement.
        likeliest_first = sorted(statements, key=lambda x: x.search_penalty)
        for suspect in self._while_time_remains(_PERTURBING_SHARE, likeliest_first):
            editor = suspect.editor
            if not editor.is_constant_if() and (perturbation := editor.perturbation()):
                suspect.effect = shrunk.effect_of(replacement_for(perturbation))
        self._try_other_branches(shrunk, suspects)
        self._try_edits(shrunk, suspects, _MAX_COST)
        if not any(suspect.fix for suspect in suspects):
            self._perturb_larger_case(
                sorted(statements, key=lambda x: x.rank_score)[:_MAX_PERTURBED]
            )
        # `bad_branch` is an `if` around a suspect whose inversion makes the case pass. A movable
        # fix elsewhere may then only make up for the bug in that branch.
        if any(suspect.bad_branch for suspect in suspects):
            for suspect in suspects:
                suspect.is_compensating = suspect.is_fix_movable and not suspect.bad_branch
        self.suspects = suspects

    def _while_time_remains(self, share: float, suspects: Sequence[Suspect]) -> Iterator[Suspect]:
        """Yield the suspects until this share of the time that is left has passed."""
        end = self._deadline_for(share)
        return itertools.takewhile(lambda _: time.thread_time() < end, suspects)

    def _deadline_for(self, share: float) -> float:
        """Return the `time.thread_time()` at which this share of the time left will have passed."""
        return (now := time.thread_time()) + share * (self._deadline - now)

    def _record_case(self, prepared: PreparedCase, poison: Poison) -> ReplayableCase | None:
        """Record a case for replays, or return None if it cannot be replayed.

        `poison` is the bytes that fill the memory which a kernel must not use. `MILD_POISON` is
        preferred if the case fails with it too, because NaN would hide what an edit changes.
        """
        under_test, sources = self._rerun.under_test, list(self._sources.values())
        for tried_poison in (MILD_POISON, poison):
            with contextlib.suppress(CaseEndedError):
                replayable = ReplayableCase(
                    under_test,
                    prepared,
                    tried_poison,
                    sources,
                    self._deadline_for(_RECORDING_SHARE),
                )
                if not replayable.is_usable:
                    break
                if replayable.fails or tried_poison is poison:
                    return replayable
        return None

    @functools.cached_property
    def _larger_case(self) -> ReplayableCase | None:
        """Return the recording of a case a little larger than the shrunk one, if there is one."""
        prepared = next(self._verifier.others(), None)
        return self._record_case(prepared, NAN) if prepared else None

    def _both_pass(self, shrunk: ReplayableCase, replacement: Replacement) -> bool:
        """Return whether replays of the shrunk case and of any larger one pass with an edit."""
        if not shrunk.passes_with(replacement):
            return False
        return not (larger := self._larger_case) or larger.passes_with(replacement)

    def _try_edits(self, shrunk: ReplayableCase, suspects: Sequence[Suspect], limit: float) -> None:
        """Try the edits up to a cost, the cheapest first, and note each suspect's first fix.

        Real calls are slow. So after the first fix, the rivals are collected and verified last.
        """
        end, queue = self._deadline_for(_EDITS_SHARE), EditQueue(suspects)
        rivals: list[Candidate] | None = None
        while time.thread_time() < end and (candidate := queue.pop(limit)):
            if candidate.suspect.fix or not self._passes_replays(candidate, shrunk, queue):
                continue
            if rivals is not None:
                rivals.append(candidate)
            elif self._verify_as_fix(candidate, shrunk, suspects):
                # A fix that leaves a variable unused is doubtful, so its rivals get more room.
                margin = RIVAL_MARGIN * (1 + candidate.suspect.leaves_unused)
                rivals, limit = [], min(limit, candidate.cost + margin)
        has_tried_all = time.thread_time() < end
        for rival in sorted(rivals or (), key=lambda x: x.fix_cost):
            if not rival.suspect.fix and sum(bool(x.fix) for x in suspects) < _MAX_FIXES:
                self._verify_as_fix(rival, shrunk, suspects)
        for fixed in [x for x in suspects if x.fix and not x.launch]:
            self._try_launch_arguments(fixed, shrunk, suspects)
        self.has_tried_rivals = has_tried_all and time.thread_time() < self._deadline

    def _try_launch_arguments(
        self, fixed: Suspect, shrunk: ReplayableCase, suspects: Sequence[Suspect]
    ) -> None:
        """See whether other launch arguments would do instead of a fix inside the kernel.

        Only arguments that the fix replaces are changed. If that works, the bug may as well be in
        the host code, so the fix is marked as movable and the launch's edit is verified too.
        """
        changed = set(re.findall(r"\w+", fixed.fix.old if fixed.fix else ""))
        # Suspects with the same `variables` belong to the same function, so these launch its
        # kernel.
        for launch in (x for x in suspects if x.launch and x.variables is fixed.variables):
            for edit in sorted(launch.edits(), key=lambda edit: edit.cost):
                if changed.isdisjoint(edit.old.split(", ")) or time.thread_time() > self._deadline:
                    continue
                if self._both_pass(shrunk, replacement_for(edit)):
                    fixed.is_fix_movable = True
                    if not launch.fix:
                        self._verify_as_fix(Candidate(edit.cost, launch, edit), shrunk, suspects)
                    return

    def _passes_replays(
        self, candidate: Candidate, shrunk: ReplayableCase, queue: EditQueue
    ) -> bool:
        """Return whether the shrunk case and the larger one pass with an edit, when replayed.

        An edit that passes only the shrunk case is noted as a partial fix, and its variants are
        queued.
        """
        try:
            replacement = replacement_for(candidate.edit)
        except (SyntaxError, ValueError):
            return False
        if not shrunk.passes_with(replacement):
            return False
        if (larger := self._larger_case) and not larger.passes_with(replacement):
            candidate.suspect.note_partial_fix(candidate.edit, 1)
            queue.add_variants(candidate)
            return False
        return True

    def _verify_as_fix(
        self, candidate: Candidate, shrunk: ReplayableCase, suspects: Sequence[Suspect]
    ) -> bool:
        """Try an edit in real calls, and return whether it is now its suspect's fix.

        If only some cases pass with it, it is noted as a partial fix.
        """
        suspect, edit = candidate.suspect, candidate.edit
        passed, is_fix = self._verifier.verify(replacement_for(edit))
        if not is_fix:
            suspect.note_partial_fix(edit, passed)
            return False
        suspect.fix, suspect.fix_cost, suspect.other_cases = edit, candidate.fix_cost, passed - 1
        names_in_fix = names_in(ast.parse(edit.new))
        suspect.leaves_unused = any(
            other.variables is suspect.variables and other.assigns_unused_float
            for other in suspects
            if other.unused_variable not in names_in_fix
        )
        suspect.is_fix_movable = self._is_movable(suspect, edit, shrunk)
        return True

    def _is_movable(self, suspect: Suspect, edit: Edit, shrunk: ReplayableCase) -> bool:
        """Return whether the same change could as well be made on another line.

        It could if it is to a launch or a constant `if`, adds a statement, or wraps all that a
        statement assigns. If it wraps one variable, it is tried where that variable is assigned.
        """
        if suspect.launch or suspect.editor.is_constant_if() or not edit.old:
            return True
        if edit.old not in edit.new:  # it changes the statement, and does not just add to it
            return False
        if edit.old == suspect.editor.assigned_text:
            return True
        earlier = suspect.variables.assignments.get(edit.old, [])
        for definition in [x for x in earlier if x.line.line < suspect.statement.line.line][-1:]:
            moved = Replacement(definition, definition.compile(f"{edit.old} = {edit.new}"), True)
            return self._both_pass(shrunk, moved)
        return False

    def _try_other_branches(self, shrunk: ReplayableCase, suspects: Sequence[Suspect]) -> None:
        """Invert each `if` on a launch's constants. If the case then passes, mark its statements.

        The launch of that kernel is marked too, since it may have passed the wrong constant.
        """
        constant_ifs = [x for x in suspects if not x.launch and x.editor.is_constant_if()]
        for constant_if in self._while_time_remains(_BRANCHES_SHARE, constant_ifs):
            perturbation = constant_if.editor.perturbation()
            if perturbation and self._both_pass(shrunk, replacement_for(perturbation)):
                inside = set(walk([*constant_if.statement.body, *constant_if.statement.orelse]))
                for suspect in suspects:
                    is_its_launch = suspect.launch and suspect.variables is constant_if.variables
                    if is_its_launch or suspect.statement in inside:
                        suspect.bad_branch = constant_if.statement

    def _perturb_larger_case(self, suspects: Sequence[Suspect]) -> None:
        """Perturb each statement, and note how much the change in the results is like the error."""
        if not (larger := self._larger_case) or not larger.fails:
            return
        for suspect in self._while_time_remains(1, suspects):
            if perturbation := suspect.editor.perturbation():
                suspect.larger_case_effect = larger.effect_of(replacement_for(perturbation))
            for scaling in itertools.islice(suspect.editor.scalings(), _MAX_SCALINGS):
                if effect := larger.effect_of(replacement_for(scaling)):
                    # The alignment is the absolute cosine between the change and the error.
                    suspect.alignment = max(suspect.alignment, effect.alignment)
