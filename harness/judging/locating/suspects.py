"""Weighing all that is known for and against each statement of a failing call.

A blamed line is one that a rule of this package has picked out from the call's trace. A fix is an
edit that makes the failing case pass, and other cases too. The shrunk case is the smallest failing
one.

A statement has two scores, and for both, lower means more suspect: `search_penalty` orders the
search for a fix, and `rank_score` orders the lines in the end. Their weights were chosen on the
tuning half of benchmarks/library_lines.py.
"""

import ast
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...devices.triton_internals.interpreting.kernel_trace import Line, Operation
from ...devices.triton_internals.interpreting.statements import Source, Statement, type_of
from ...devices.triton_internals.interpreting.stepping import Replacement
from .added_statements import additions_after
from .candidate_edits import Editor
from .dependencies import producers_behind
from .evidence import BlamedLine, TraceEvidence, launch_line
from .launch_arguments import argument_edits
from .reference_values import ReferenceAgreement
from .replayable_case import EditEffect, ReplayableCase
from .statement_editor import Edit
from .variables import Variables

# Above this cosine with the error, a change in the results is a multiple of the error.
_ALIGNED_COSINE = 0.9995
_SCORE_OF_A_FIX = -30.0  # lower than any score that other evidence can give
# For a fix that only makes up for a `bad_branch`: it ranks just after that branch.
_SCORE_OF_A_COMPENSATION = -9.0


@dataclass(eq=False)
class Suspect:
    """A statement that ran, with the evidence on it. In the comments, "it" is the statement."""

    statement: Statement
    editor: Editor  # proposes edits of it
    variables: Variables  # those of its function; all of that function's suspects share this object
    scope_after: dict[str, Any]  # the variables just after it ran; for a launch, the arguments
    is_in_small_helper: bool  # its function is no kernel, and has fewer than four statements
    launch: Line | None = None  # if given, the suspect is this launch of the statement's kernel
    feeds_wrong_element: bool = False  # the worst wrong element was computed from it
    is_empty_loop: bool = False  # it is a loop whose body never ran
    has_returned: bool = False  # it is an `if` that has made a program return
    feeds_bad_access: float = 0.0  # 1 if only wrong loads or stores use it, 0.4 if others do too
    blamed: BlamedLine | None = None  # the first blamed line that lies in it
    blame_rank: int = 0  # that line's position among all blamed lines, from 0
    unused_variable: str = ""  # the variable that it assigns, if nothing uses that
    follows_unused: str = ""  # an unused float that the statement before it assigns
    is_known_right: bool = False  # a value that the reference has too is computed from it
    is_diverging: bool = False  # its operands match the reference's, but not its result
    feeds_diverging: bool = False  # a diverging statement is computed from it
    effect: EditEffect | None = None  # what perturbing its value does to the shrunk case's results
    larger_case_effect: EditEffect | None = None  # the same, in a larger case
    alignment: float = 0.0  # in that case, the best `EditEffect.alignment` from scaling a term
    bad_branch: Statement | None = None  # an `if` around it; the case passes if that is inverted
    partial_fix: Edit | None = None  # it makes the shrunk case pass, but not all the others
    cases_fixed: int = 0  # how many cases pass with `partial_fix`
    fix: Edit | None = None
    other_cases: int = 0  # how many other cases pass with `fix`
    fix_cost: float = 0.0  # the cost of `fix`, plus half of `search_penalty`
    is_fix_movable: bool = False  # the same change would also work on another line
    is_compensating: bool = False  # `fix` may only make up for a `bad_branch` elsewhere
    leaves_unused: bool = False  # with that fix, a float in its function is still never read

    @property
    def assigns_unused_float(self) -> bool:
        """Return whether the statement assigns a float that nothing reads."""
        return type_of(self.scope_after.get(self.unused_variable)).category == "float"

    @property
    def search_penalty(self) -> float:
        """Return what is added to the cost of its edits, from the evidence other than a fix."""
        if self.launch:
            return 0.0
        is_blamed_access = bool(self.blamed and self.blamed.is_wrong_access)
        blame_weight = 0.0
        if self.blamed:
            blame_weight = 1.0 if self.blame_rank < 3 else 0.5
        weighted = [
            (2.0, self.is_known_right and not is_blamed_access),
            (2.0, self.editor.is_constant_if()),
            (1.0, self.is_in_small_helper),
            (-1.0, max(self.is_diverging, self.feeds_diverging / 2)),
            (-1.0, max(self.feeds_bad_access, blame_weight)),
            (-1.5, bool(self.bad_branch)),
            (-1.5, self.has_returned),
        ]
        return self._irrelevance + sum(weight * evidence for weight, evidence in weighted)

    @property
    def _irrelevance(self) -> float:
        """Return a score that is higher the less the statement affects the wrong elements."""
        if self.unused_variable or self.is_empty_loop:  # having no effect may be the very bug
            return -1.0
        if self.effect and self.effect.share_of_wrong_changed:
            return 1.5 * self.effect.spoils_right_result + (1 - self.effect.share_of_wrong_changed)
        if self.feeds_wrong_element or self.feeds_bad_access:
            return 0.5
        return 3.0 if self.effect else 1.5

    @property
    def rank_score(self) -> float:
        """Return the final score: the lower it is, the likelier the statement is the cause."""
        if self.fix and self.is_compensating:
            return _SCORE_OF_A_COMPENSATION
        if self.fix:
            return _SCORE_OF_A_FIX + self.fix_cost + 1.5 * self.leaves_unused
        larger, partial = self.larger_case_effect, self.partial_fix
        overlap_with_errors = 0.0
        if larger:
            overlap_with_errors = math.sqrt(
                larger.share_of_wrong_changed * larger.share_of_changed_wrong
            )
        weighted = [
            (8.0, bool(self.bad_branch)),
            (4.0, bool(self.blamed and self.blamed.differs_from_reference)),
            (4.0, bool(self.unused_variable)),
            (3.5, bool(self.follows_unused)),
            (3.0, self.alignment > _ALIGNED_COSINE),
            (2.5, max(1 - self.blame_rank / 5, 0.2) if self.blamed else 0),
            (2.0, overlap_with_errors),
            (1.5, self.feeds_bad_access),
            (1.25, min(self.cases_fixed - 1, 4) if partial else 0),
            (1.5, max(1 - partial.cost / 4.5, 0.1) if partial else 0),
            (1.0, self.alignment),
        ]
        return self.search_penalty - sum(weight * evidence for weight, evidence in weighted)

    def note_partial_fix(self, edit: Edit, cases_fixed: int) -> None:
        """Keep `edit` as the partial fix, if it makes more cases pass than the one so far."""
        if cases_fixed > self.cases_fixed:
            self.partial_fix, self.cases_fixed = edit, cases_fixed

    def edits(self) -> Iterator[Edit]:
        """Return the edits to try: of the statement or, for a launch, of its arguments."""
        if self.launch:
            return argument_edits(self.statement, self.scope_after, self.launch)
        return self.editor.edits()

    def additions(self) -> Iterator[Edit]:
        """Yield the edits that add a statement after this one."""
        if not self.launch:
            yield from additions_after(self.statement, self.scope_after, self.variables)

    def contains(self, blamed: BlamedLine) -> bool:
        """Return whether a blamed line is part of this statement. A launch contains none."""
        return not self.launch and _contains(self.statement, blamed)

    def reason(self) -> BlamedLine | None:
        """Return the line with the strongest evidence other than a fix, or None if it has none."""
        line = self.statement.line
        if self.bad_branch:
            header = self.bad_branch.text.partition(":\n")[0]
            return BlamedLine(
                self.launch or line, f"the case passes if `{header}` goes the other way"
            )
        if self.launch:
            is_near = self.cases_fixed > 1
            return (
                BlamedLine(self.launch, "other arguments make some cases pass") if is_near else None
            )
        if self.unused_variable:
            return BlamedLine(line, f"nothing reads this value of `{self.unused_variable}`")
        if self.follows_unused:
            return BlamedLine(
                line, f"nothing reads `{self.follows_unused}`, so a step may be missing here"
            )
        if self.blamed:
            return self.blamed
        if self.alignment > _ALIGNED_COSINE:
            return BlamedLine(
                line, "the error is a multiple of what one term here adds to the result"
            )
        if self.is_diverging:
            return BlamedLine(
                line, "the values part from the reference's intermediate results here"
            )
        if self.partial_fix:
            return BlamedLine(
                line, "a change here makes this case pass, but others do not confirm it"
            )
        is_involved = self.feeds_wrong_element or (
            self.effect and self.effect.share_of_wrong_changed
        )
        return BlamedLine(line, "the wrong elements depend on this") if is_involved else None


def replacement_for(edit: Edit) -> Replacement:
    """Compile an edit into code that the interpreter can run."""
    # An edit with no `old` text adds a statement after this one.
    return Replacement(edit.statement, edit.statement.compile(edit.text), not edit.old)


def _contains(statement: Statement, blamed: BlamedLine) -> bool:
    """Return whether a blamed line is in the statement, or in the header of an `if` or a loop."""
    node = statement.node
    header = getattr(node, "test", None) or getattr(node, "iter", None) or node
    is_inside = node.lineno <= blamed.line.line <= (header.end_lineno or 0)
    return is_inside and statement.line.file == blamed.line.file


def _address_operations(
    replayable: ReplayableCase, evidence: TraceEvidence, blamed_lines: Sequence[BlamedLine]
) -> tuple[set[Operation], set[Operation]]:
    """Return the operations that compute addresses and masks, as two sets.

    The first is for the loads and stores that are blamed as wrong, and the second for all others.
    """
    blamed_operations = {
        operation
        for statement, operations in replayable.recording.stepper.operations.items()
        if any(blamed.is_wrong_access and _contains(statement, blamed) for blamed in blamed_lines)
        for operation in operations
    }
    bad, good = list[Any](), list[Any]()
    for access in evidence.accesses.values():
        values = bad if access.operation in blamed_operations else good
        values += [access.pointers, access.mask]
    return producers_behind(bad), producers_behind(good)


def suspects_in(
    replayable: ReplayableCase, sources: Sequence[Source], blamed_lines: Sequence[BlamedLine]
) -> list[Suspect]:
    """Return a suspect for each statement that ran, with the evidence that needs no replay."""
    # The stepper has run the kernels statement by statement, and its `scopes` has an entry for each
    # statement that ran. `rerun.wrong` describes the wrong elements, and its `result` is "" if
    # there are none.
    stepper, rerun = replayable.recording.stepper, replayable.rerun
    evidence = TraceEvidence(replayable.recording.trace, rerun.wrong.addresses)
    agreement = ReferenceAgreement(evidence, rerun.prepared) if rerun.wrong.result else None
    kernels = {launch.kernel: launch for launch in evidence.trace.launches}
    behind_bad, behind_good = _address_operations(replayable, evidence, blamed_lines)
    suspects: list[Suspect] = []
    for source in sources:
        variables = Variables(source, stepper.scopes)
        unused_results = variables.unused_results
        is_kernel = source.function.__name__ in kernels
        is_small = len(variables.statements) < 4 and not is_kernel
        for statement in variables.statements:
            is_docstring = isinstance(getattr(statement.node, "value", None), ast.Constant)
            if statement not in stepper.scopes or (is_docstring and not statement.code.writes):
                continue
            editor = Editor(statement, stepper.scopes[statement], variables)
            scope_after = stepper.scopes_after.get(statement, {})
            suspect = Suspect(statement, editor, variables, scope_after, is_small)
            suspect.unused_variable = unused_results.get(statement, "")
            if (
                suspects
                and suspects[-1].variables is variables
                and suspects[-1].assigns_unused_float
            ):
                suspect.follows_unused = suspects[-1].unused_variable
            is_loop = isinstance(statement.node, ast.For | ast.While)
            suspect.is_empty_loop = is_loop and statement.body[0] not in stepper.scopes
            returns = (x for x in statement.body if isinstance(x.node, ast.Return))
            suspect.has_returned = is_kernel and any(x in stepper.scopes for x in returns)
            if feeding := behind_bad.intersection(stepper.operations[statement]):
                suspect.feeds_bad_access = 1.0 if behind_good.isdisjoint(feeding) else 0.4
            ranked = enumerate(blamed for blamed in blamed_lines if not blamed.is_guess)
            suspect.blame_rank, suspect.blamed = next(
                (pair for pair in ranked if _contains(statement, pair[1])), (0, None)
            )
            behind = [x for x in stepper.operations[statement] if x in evidence.lanes]
            suspect.feeds_wrong_element = bool(behind)
            if agreement and behind:
                suspect.is_known_right = agreement.known_right.issuperset(behind)
                suspect.is_diverging = not agreement.diverging.isdisjoint(behind)
                suspect.feeds_diverging = not agreement.before_diverging.isdisjoint(behind)
            suspects.append(suspect)
        if is_kernel and (first := source.body[0]) in stepper.scopes:
            arguments, line = stepper.scopes[first], launch_line(kernels[source.function.__name__])
            editor = Editor(first, arguments, variables)
            suspects.append(Suspect(first, editor, variables, arguments, False, line))
    return suspects
