"""The cases that run every autotune config, and the count of the configs that ran.

In the other cases each autotuner builds one config, which keeps compiling short. Here a few cases
that passed are run again with each config in turn, so that the workers build those in parallel.
"""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence

from ...model.case import GRADIENT, Case
from ...model.faults import ConfigUse, Status
from ...model.groups import TILE
from ...model.record import Record

_MAX_WORK = 2**24


def config_cases(
    records: Sequence[Record], work: Callable[[Case], int], is_quick: bool
) -> Iterator[Case]:
    """Yield a few of each op's cases with each config number. `records` are those of its check."""
    passed: dict[str, dict[Case, Record]] = collections.defaultdict(dict)
    for record in records:
        if record.configs and record.status == Status.PASS and record.compared_values:
            case = record.to_case()
            if not case.config and case.scenario in ("", GRADIENT) and work(case) <= _MAX_WORK:
                passed[record.op][case] = record
    for by_case in passed.values():
        for case in _chosen(by_case, work, is_quick):
            total = max(use.total for use in by_case[case].configs)
            yield from (case.replace(config=number) for number in range(1, total + 1))


def _chosen(by_case: dict[Case, Record], work: Callable[[Case], int], is_quick: bool) -> list[Case]:
    """Return cases that span several tiles, and that between them launch every autotuned kernel."""

    def by_tiles(case: Case) -> tuple[object, ...]:
        is_ragged = sum(size > TILE and size % 16 != 0 for size in case.shape)
        is_large = sum(size > TILE for size in case.shape)
        return (-is_ragged, -is_large, case.values != "normal", work(case), case.id)

    ranked, chosen, kernels = sorted(by_case, key=by_tiles), [], set[str]()
    for case in ranked:
        if not (its_kernels := {use.kernel for use in by_case[case].configs}) <= kernels:
            kernels |= its_kernels
            chosen.append(case)
    if not is_quick:  # a large tile takes more than one step only on a long size
        chosen.append(max(ranked, key=lambda case: max(case.shape, default=0)))
        chosen += [case for case in ranked if case.dtype != ranked[0].dtype][:1]
    return list(dict.fromkeys(chosen))


def config_notes(records: Iterable[Record]) -> Iterator[str]:
    """Yield, for each op with an autotuned kernel, a sentence on how many configs were run."""
    uses: dict[tuple[str, str], set[ConfigUse]] = collections.defaultdict(set)
    for record in records:
        if record.compared_values:
            uses[record.op, record.impl].update(record.configs)
    for (op, impl), its_uses in uses.items():
        if total := sum({use.kernel: use.total for use in its_uses}.values()):
            yield f"{op} of {impl} was judged with {len(its_uses)} of {total} autotune configs."
