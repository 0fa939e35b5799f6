"""How a kernel uses its variables, and which expressions it has.

A dropped statement or a mistyped name often leaves a variable that is never used, or never updated.
A dropped term can often be found elsewhere in the kernel, since kernels repeat themselves.
"""

import ast
import collections
import functools
from collections.abc import Collection, Iterator

from ...devices.triton_internals.interpreting.statements import Source, Statement, names_in, walk


def terms_of(node: ast.expr) -> list[ast.expr]:
    """Return the terms of a sum. Any other expression is its own only term."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return [*terms_of(node.left), *terms_of(node.right)]
    return [node]


def _count_uses(statements: list[Statement]) -> collections.Counter[str]:
    """Count the statements that read each variable. To update a variable is not to use it."""
    return collections.Counter(name for x in statements for name in x.reads - x.assigns)


class Variables:
    """How one function uses its variables. `ran` holds the statements that the failing call ran."""

    def __init__(self, source: Source, ran: Collection[Statement]) -> None:
        self.statements = list(walk(source.body))
        self.ran = [statement for statement in self.statements if statement in ran]
        self._uses, self._uses_that_ran = _count_uses(self.statements), _count_uses(self.ran)
        self.assignments = collections.defaultdict(list)
        for statement in self.ran:
            for name in statement.assigns:
                self.assignments[name].append(statement)
        # Each statement whose value nothing reads, even in code that did not run.
        self.unused_results = {
            statement: name
            for statement in self.ran
            for name in (statement.assigns if len(statement.assigns) == 1 else ())
            if not name.startswith("_")
            and not statement.body
            and self._is_never_read(statement, name)
        }

    def _is_never_read(self, statement: Statement, name: str) -> bool:
        """Return whether the value that a statement computes for a variable is never read.

        A statement's `parent` is the `if` or loop around it, and `loop` is the innermost loop
        around it. A read anywhere in the outermost loop counts, since it may come in a later
        iteration.
        """
        if not self._uses[name]:
            return statement is self.assignments[name][-1]
        if not statement.reads - {"tl", "float"}:  # a default, which a branch may replace
            return False
        loop = statement.loop
        while loop and loop.loop:
            loop = loop.loop
        if loop and any(name in x.reads for x in walk([loop]) if x is not statement):
            return False
        blocks = (statement.parent.body, statement.parent.orelse) if statement.parent else ()
        siblings = next((block for block in blocks if statement in block), [])
        for other in self.statements[self.statements.index(statement) + 1 :]:
            if name in other.reads:
                return False
            if name in other.assigns and (other in siblings or not other.parent):
                return True
        return True

    def unused_score(self, name: str) -> float:
        """Return how surely a variable is unused, from 0 to 1.

        It is 1 if no statement uses the variable, 0.75 if one of its values is never read, and 0.5
        if only statements that did not run use it.
        """
        if not self._uses[name]:
            return 1.0
        if name in self.unused_results.values():
            return 0.75
        return 0.5 if not self._uses_that_ran[name] and self.assignments.get(name) else 0.0

    def has_one_use(self, name: str) -> bool:
        """Return whether exactly one of the statements that ran uses the variable."""
        return self._uses_that_ran[name] == 1

    def lacks_update(self, name: str, loop: Statement | None) -> bool:
        """Return whether `loop` never updates a variable that looks meant to be updated there.

        A variable looks so if it starts at zero or as `tl.full`, if the loop loads or stores
        through it with no offset, or if it is set just before the loop and used only there.
        """
        if not loop:
            return False
        inside, assignments = list(walk(loop.body)), self.assignments.get(name, [])
        earlier = [x for x in assignments if x.line.line < loop.line.line]
        if not earlier or any(x in inside for x in assignments):
            return False
        start = ast.unparse(getattr(earlier[-1].node, "value", earlier[-1].node))
        is_address = any(f"{x}({name}," in y.text for y in inside for x in ("load", "store"))
        readers = (x for x in self.ran if name in x.reads)
        is_set_just_for_loop = (
            "load" not in start
            and self.ran[self.ran.index(loop) - 1] is earlier[-1]
            and all(x in inside for x in readers)
        )
        return (
            is_address
            or is_set_just_for_loop
            or start in ("0", "0.0")
            or start.startswith(("tl.zeros", "tl.full"))
        )

    @functools.cached_property
    def _binary_operations(self) -> dict[str, dict[str, None]]:
        """Return the text of each binary operation, in an ordered set for each operand's text."""
        by_operand: dict[str, dict[str, None]] = collections.defaultdict(dict)
        for node in (node for statement in self.statements for node in ast.walk(statement.node)):
            if isinstance(node, ast.BinOp):
                for operand in (node.left, node.right):
                    by_operand[ast.unparse(operand)][ast.unparse(node)] = None
        return by_operand

    @functools.cached_property
    def comparisons(self) -> dict[str, ast.Compare]:
        """Return the function's comparisons, by their text."""
        nodes = (node for statement in self.ran for node in ast.walk(statement.node))
        return {ast.unparse(node): node for node in nodes if isinstance(node, ast.Compare)}

    @functools.cached_property
    def limits(self) -> set[str]:
        """Return the variables that something is compared with, or that end a loop."""
        compared = (name for x in self.comparisons.values() for name in names_in(x.comparators[0]))
        return {
            *compared,
            *(name for x in self.ran if isinstance(x.node, ast.For) for name in x.reads),
        }

    def binary_operations_on(self, operand: str) -> list[str]:
        """Return the function's binary operations that have this text as an operand."""
        return list(self._binary_operations.get(operand, ()))

    def terms_near(self, target: Statement) -> Iterator[str]:
        """Yield the terms of the sums in other statements that read many of the same variables."""
        for other in self.statements:
            shared_variables = len(other.reads & target.reads)
            if other is not target and 2 * shared_variables >= max(len(target.reads), 3):
                sums = (x for x in ast.walk(other.node) if isinstance(x, ast.BinOp))
                for terms in (terms for x in sums if len(terms := terms_of(x)) > 1):
                    yield from (ast.unparse(x) for x in terms if names_in(x))
