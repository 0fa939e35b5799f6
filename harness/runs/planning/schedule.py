"""The order in which cases run, and which case a worker takes next.

A *group* is a class of an op's cases that a pass must cover, such as "float16" or "strided inputs".
"""

import collections
import threading
from collections.abc import Callable, Sequence

from ...inputs.op_inputs import OpInputs
from ...inputs.traits import traits_of
from ...model.case import ATEN, STORED, Case
from ...model.groups import LARGEST_TILE, Group, groups_of

_OPS_PER_WORKER = 4  # with more ops than this for each worker, an op stays with one


def most_varied_first(inputs: OpInputs, cases: Sequence[Case]) -> list[Case]:
    """Return the cases, sorted so that those least like the ones before them come first.

    Those fail most often. Cases are compared by dtype, values, rough sizes, and properties such as
    "a strided x". The cases of aten's operators are in such an order already.
    """
    if not cases or cases[0].op.startswith(ATEN):
        return list(cases)
    # A case's rank is how many earlier cases have had its rarest feature.
    seen, ranks = collections.Counter[object](), {}
    for case in (case for case in cases if inputs.elements(case)):
        # Sizes count as alike within a factor of about 8.
        sizes = (
            (name, size.bit_length() // 3)
            for name, size in inputs.signature(case).extents(case).items()
        )
        features = [*traits_of(inputs, case), *sizes, case.dtype, case.values, case.scenario]
        ranks[case] = min(seen[feature] for feature in features)
        seen.update(features)
    return sorted(cases, key=lambda case: ranks.get(case, 1))


def groups_by_case(cases: Sequence[Case]) -> dict[Case, set[tuple[str, Group]]]:
    """Return the groups of each case, each paired with its op."""
    by_op = collections.defaultdict(list)
    for case in cases:
        by_op[case.op].append(case)
    return {
        case: {(op, group) for group in groups}
        for op, its_cases in by_op.items()
        for case, groups in zip(its_cases, groups_of(its_cases), strict=True)
    }


def each_group_first(cases: Sequence[Case]) -> list[Case]:
    """Return the cases in their order, but with the first of each group ahead of all the others.

    The user's own example moves ahead too. Among the cases that move, the very large come last,
    since one of them may take most of a budget.
    """
    groups, reached, leading = groups_by_case(cases), set[object](), set()
    for case in cases:
        if case.values == STORED or not groups[case] <= reached:
            reached |= groups[case]
            leading.add(case)
    large = {case for case in leading if max(case.shape, default=0) > LARGEST_TILE}
    return sorted(cases, key=lambda case: (case not in leading, case in large))


def has_many_ops(ops: int, workers: int) -> bool:
    """Return whether there are so many ops that each should stay with one worker."""
    return ops > max(_OPS_PER_WORKER * workers, 12)


class Schedule:
    """A queue of cases that several workers take from.

    When there are many ops, a worker stays with one, whose kernels it has already built and tuned.
    """

    def __init__(self, cases: Sequence[Case], workers: int) -> None:
        self._by_op = has_many_ops(len({case.op for case in cases}), workers)
        self._queues: dict[str, collections.deque[Case]] = collections.defaultdict(
            collections.deque
        )
        for case in cases:
            self._queues[case.op if self._by_op else ""].append(case)
        self._postponed: collections.deque[Case] = collections.deque()
        self._op_of_worker: dict[object, str] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        with self._lock:
            return sum(map(len, self._queues.values())) + len(self._postponed)

    def take(self, worker: object) -> Case | None:
        """Remove and return the next case for this worker, or None if there are no more."""
        with self._lock:
            if not self._queues.get(self._op_of_worker.get(worker, "")):
                left = [name for name, queue in self._queues.items() if queue]
                if not left:
                    return self._postponed.popleft() if self._postponed else None
                self._op_of_worker[worker] = next(
                    (n for n in left if n not in self._op_of_worker.values()), left[0]
                )
            return self._queues[self._op_of_worker.get(worker, "")].popleft()

    def requeue(self, case: Case) -> None:
        """Queue a case again, after all those that have not been postponed."""
        with self._lock:
            self._postponed.appendleft(case)

    def bring_forward(self, op: str, is_wanted: Callable[[Case], bool]) -> None:
        """Move the op's smallest queued case for which `is_wanted` holds to the front."""
        with self._lock:
            queue = self._queues[op if self._by_op else ""]
            wanted = (case for case in queue if case.op == op and is_wanted(case))
            if case := min(wanted, key=lambda case: case.numel, default=None):
                queue.remove(case)
                queue.appendleft(case)

    def postpone(self, op: str, is_alike: Callable[[Case], bool], drop: bool = False) -> None:
        """Move the op's matching cases to the end or, if `drop`, drop them."""
        with self._lock:
            queue = self._queues[op if self._by_op else ""]
            alike = dict.fromkeys(case for case in queue if case.op == op and is_alike(case))
            self._queues[op if self._by_op else ""] = collections.deque(
                c for c in queue if c not in alike
            )
            self._postponed.extend(() if drop else alike)
