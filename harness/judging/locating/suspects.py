"""Weighing all that is known for and against each statement of a failing call.

A clue is a source line that one of this package's rules has picked out, with the reason. A fix is
an edit that makes the failing case pass, and other cases too. The shrunk case is the smallest
failing one. `Trials` is a recording of a case, which can be replayed with an edit.

A statement has two scores, and for both, lower means more suspect: `prior` orders the search for a
fix, and `doubt` orders the lines in the end. Their weights were chosen on the tuning half
of benchmarks/library_lines.py.
"""

import ast
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...devices.triton_internals.interpreting.statements import Source, Statement, type_of
from ...devices.triton_internals.interpreting.stepping import Replacement
from ...devices.triton_internals.interpreting.tape import Line, Operation
from .added_statements import additions_after
from .candidate_edits import Edit, Editor
from .dependencies import producers_behind
from .evidence import Clue, TapeEvidence, launch_line
from .launch_arguments import argument_edits
from .reference_values import Agreement
from .trials import Effect, Trials
from .variables import Variables

_ALIGNED = 0.9995  # above this cosine with the error, a change in the results is a multiple of it
_DOUBT_OF_A_FIX = -30.0  # lower than any doubt that other evidence can give
# For a fix that only makes up for a `bad_branch`: it ranks just after that branch.
_DOUBT_OF_A_COMPENSATION = -9.0


@dataclass(eq=False)
class Suspect:
    """A statement that ran, with the evidence on it. In the comments, "it" is the statement."""

    statement: Statement
    editor: Editor
    variables: Variables
    scope_after: dict[str, Any]  # the variables just after it ran; for a launch, the arguments
    is_in_small_helper: bool  # its function is no kernel, and has fewer than four statements
    launch: Line | None = None  # if given, the suspect is this launch of the statement's kernel
    is_behind: bool = False  # the worst wrong element was computed from it
    is_empty_loop: bool = False  # it is a loop whose body never ran
    has_returned: bool = False  # it is an `if` that has made a program return
    feeds_bad_access: float = 0.0  # 1 if only wrong loads or stores use it, 0.4 if others do too
    clue: Clue | None = None  # the first clue that points at it
    clue_rank: int = 0  # that clue's position among all clues, from 0
    unused: str = ""  # the variable that it assigns, if nothing uses that
    follows_unused: str = ""  # an unused float that the statement before it assigns
    is_cleared: bool = False  # a value that the reference has too is computed from it
    is_parting: bool = False  # its operands agree with the reference, and its result does not
    feeds_parting: bool = False  # a parting statement uses its value, and no agreeing one does
    effect: Effect | None = None  # what disturbing its value does to the shrunk case's results
    wider_effect: Effect | None = None  # the same, in a larger case
    alignment: float = 0.0  # in that case, the best `Effect.alignment` from scaling a term
    bad_branch: Statement | None = None  # an `if` around it, whose other branch passes
    partial_fix: Edit | None = None  # it makes the shrunk case pass, but not all the others
    cases_fixed: int = 0  # how many cases pass with `partial_fix`
    fix: Edit | None = None
    other_cases: int = 0  # how many other cases pass with `fix`
    fix_cost: float = 0.0  # the cost of `fix`, plus half of the prior
    is_fix_movable: bool = False  # the same change would do on another line
    is_compensating: bool = False  # the fix is movable, and a bad branch is elsewhere
    leaves_unused: bool = False  # with that fix, a float in its function is still never read

    @property
    def has_lost_a_float(self) -> bool:
        """Return whether the statement assigns a float that nothing reads."""
        return type_of(self.scope_after.get(self.unused)).kind == "float"

    @property
    def prior(self) -> float:
        """Return what is added to the cost of its edits, from the evidence that needs no search."""
        if self.launch:
            return 0.0
        is_named_access = bool(self.clue and self.clue.is_of_access)
        of_clue = 0.0 if not self.clue else 1.0 if self.clue_rank < 3 else 0.5
        weighted = [
            (2.0, self.is_cleared and not is_named_access),
            (2.0, self.editor.is_a_flag()),
            (1.0, self.is_in_small_helper),
            (-1.0, max(self.is_parting, self.feeds_parting / 2)),
            (-1.0, max(self.feeds_bad_access, of_clue)),
            (-1.5, bool(self.bad_branch)),
            (-1.5, self.has_returned),
        ]
        return self._remoteness + sum(weight * evidence for weight, evidence in weighted)

    @property
    def _remoteness(self) -> float:
        """Return how little the statement has to do with the wrong elements."""
        if self.unused or self.is_empty_loop:  # that it has no effect may be the very fault
            return -1.0
        if self.effect and self.effect.reach:
            return 1.5 * self.effect.spreads + (1 - self.effect.reach)
        if self.is_behind or self.feeds_bad_access:
            return 0.5
        return 3.0 if self.effect else 1.5

    @property
    def doubt(self) -> float:
        """Return the final score: the lower it is, the likelier the statement is the cause."""
        if self.fix and self.is_compensating:
            return _DOUBT_OF_A_COMPENSATION
        if self.fix:
            return _DOUBT_OF_A_FIX + self.fix_cost + 1.5 * self.leaves_unused
        wider, partial = self.wider_effect, self.partial_fix
        weighted = [
            (8.0, bool(self.bad_branch)),
            (4.0, bool(self.clue and self.clue.is_strong)),
            (4.0, bool(self.unused)),
            (3.5, bool(self.follows_unused)),
            (3.0, self.alignment > _ALIGNED),
            (2.5, max(1 - self.clue_rank / 5, 0.2) if self.clue else 0),
            (2.0, math.sqrt(wider.reach * wider.aim) if wider else 0),
            (1.5, self.feeds_bad_access),
            (1.25, min(self.cases_fixed - 1, 4) if partial else 0),
            (1.5, max(1 - partial.cost / 4.5, 0.1) if partial else 0),
            (1.0, self.alignment),
        ]
        return self.prior - sum(weight * evidence for weight, evidence in weighted)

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

    def contains(self, clue: Clue) -> bool:
        return not self.launch and _contains(self.statement, clue)

    def reason(self) -> Clue | None:
        """Return the strongest evidence other than a fix as a clue, or None if there is none."""
        line = self.statement.line
        if self.bad_branch:
            header = self.bad_branch.text.partition(":\n")[0]
            return Clue(self.launch or line, f"the case passes if `{header}` goes the other way")
        if self.launch:
            is_near = self.cases_fixed > 1
            return Clue(self.launch, "other arguments make some cases pass") if is_near else None
        if self.unused:
            return Clue(line, f"nothing reads this value of `{self.unused}`")
        if self.follows_unused:
            return Clue(
                line, f"nothing reads `{self.follows_unused}`, so a step may be missing here"
            )
        if self.clue:
            return self.clue
        if self.alignment > _ALIGNED:
            return Clue(line, "the error is a multiple of what one term here adds to the result")
        if self.is_parting:
            return Clue(line, "the values part from the reference's intermediate results here")
        if self.partial_fix:
            return Clue(line, "a change here makes this case pass, but others do not confirm it")
        is_involved = self.is_behind or (self.effect and self.effect.reach)
        return Clue(line, "the wrong elements depend on this") if is_involved else None


def replacement_for(edit: Edit) -> Replacement:
    """Compile an edit into the form in which the interpreter can run it."""
    return Replacement(edit.statement, edit.statement.compile(edit.text), not edit.old)


def _contains(statement: Statement, clue: Clue) -> bool:
    """Return whether a clue's line is in the statement or, for an `if` or a loop, in its header."""
    node = statement.node
    header = getattr(node, "test", None) or getattr(node, "iter", None) or node
    is_inside = node.lineno <= clue.line.line <= (header.end_lineno or 0)
    return is_inside and statement.line.file == clue.line.file


def _behind_addresses(
    trials: Trials, evidence: TapeEvidence, clues: Sequence[Clue]
) -> tuple[set[Operation], set[Operation]]:
    """Return the operations that compute addresses and masks, as two sets.

    The first is for the loads and stores that a clue calls wrong, and the second for all others.
    """
    named = {
        operation
        for statement, operations in trials.recording.stepper.operations.items()
        if any(clue.is_of_access and _contains(statement, clue) for clue in clues)
        for operation in operations
    }
    bad, good = list[Any](), list[Any]()
    for access in evidence.accesses.values():
        (bad if access.operation in named else good).extend([access.pointers, access.mask])
    return producers_behind(bad), producers_behind(good)


def suspects_in(trials: Trials, sources: Sequence[Source], clues: Sequence[Clue]) -> list[Suspect]:
    """Return a suspect for each statement that ran, with the evidence that needs no replay."""
    stepper, rerun = trials.recording.stepper, trials.rerun
    evidence = TapeEvidence(trials.recording.tape, rerun.wrong.addresses)
    agreement = Agreement(evidence, rerun.prepared) if rerun.wrong.result else None
    kernels = {launch.kernel: launch for launch in evidence.tape.launches}
    behind_bad, behind_good = _behind_addresses(trials, evidence, clues)
    suspects: list[Suspect] = []
    for source in sources:
        variables = Variables(source, stepper.scopes)
        unused = variables.unused_results
        is_kernel = source.function.__name__ in kernels
        is_small = len(variables.statements) < 4 and not is_kernel
        for statement in variables.statements:
            is_docstring = isinstance(getattr(statement.node, "value", None), ast.Constant)
            if statement not in stepper.scopes or (is_docstring and not statement.code.writes):
                continue
            editor = Editor(statement, stepper.scopes[statement], variables)
            scope_after = stepper.scopes_after.get(statement, {})
            suspect = Suspect(statement, editor, variables, scope_after, is_small)
            suspect.unused = unused.get(statement, "")
            if suspects and suspects[-1].variables is variables and suspects[-1].has_lost_a_float:
                suspect.follows_unused = suspects[-1].unused
            is_loop = isinstance(statement.node, ast.For | ast.While)
            suspect.is_empty_loop = is_loop and statement.body[0] not in stepper.scopes
            returns = (x for x in statement.body if isinstance(x.node, ast.Return))
            suspect.has_returned = is_kernel and any(x in stepper.scopes for x in returns)
            if feeding := behind_bad.intersection(stepper.operations[statement]):
                suspect.feeds_bad_access = 1.0 if behind_good.isdisjoint(feeding) else 0.4
            ranked = enumerate(clue for clue in clues if not clue.is_guess)
            suspect.clue_rank, suspect.clue = next(
                (pair for pair in ranked if _contains(statement, pair[1])), (0, None)
            )
            behind = [x for x in stepper.operations[statement] if x in evidence.lanes]
            suspect.is_behind = bool(behind)
            if agreement and behind:
                suspect.is_cleared = agreement.cleared.issuperset(behind)
                suspect.is_parting = not agreement.parting.isdisjoint(behind)
                suspect.feeds_parting = not agreement.before_parting.isdisjoint(behind)
            suspects.append(suspect)
        if is_kernel and (first := source.body[0]) in stepper.scopes:
            arguments, line = stepper.scopes[first], launch_line(kernels[source.function.__name__])
            editor = Editor(first, arguments, variables)
            suspects.append(Suspect(first, editor, variables, arguments, False, line))
    return suspects
