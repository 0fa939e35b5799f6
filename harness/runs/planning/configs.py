"""The cases that run every autotune config, and the count of the configs that ran.

In the other cases each autotuner builds one config, which keeps compiling short. Here a few cases
that passed are run again with each config in turn, so that the workers build those in parallel.

Configs are numbered from 1, and a case whose `config` is 0 names none. The parameter `work`
estimates how many terms the reference computes for a case.
"""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence

from ...model.case import GRADIENT, Case
from ...model.faults import Status
from ...model.groups import TILE
from ...model.record import Record

_MAX_WORK = 2**24  # a case with more work than this is not run again, unless the op has no smaller


def config_cases(
    records: Sequence[Record], work: Callable[[Case], int], is_quick: bool
) -> Iterator[Case]:
    """Yield a few of each op's cases with each config number.

    The cases are chosen from the forward and gradient cases in `records` that passed and that
    launched an autotuned kernel.
    """
    passed: dict[str, dict[Case, Record]] = collections.defaultdict(dict)
    for record in records:
        if record.configs and record.status == Status.PASS and record.compared_values:
            case = record.to_case()
            if not case.config and case.scenario in ("", GRADIENT):
                passed[record.op][case] = record
    for of_op in passed.values():
        max_work = max(_MAX_WORK, min(map(work, of_op)))
        by_case = {case: record for case, record in of_op.items() if work(case) <= max_work}
        untried = set().union(*map(_unpruned_configs, by_case.values()))
        for case in _representative_cases(by_case, work, is_quick):
            # A `use` is one autotuned kernel of the call, and `total` is its number of configs.
            total = max(use.total for use in by_case[case].configs)
            yield from (case.replace(config=number) for number in range(1, total + 1))
            untried -= _unpruned_configs(by_case[case])
        # An autotuner may prune some configs at those cases' sizes, so they need other cases.
        ranked = most_tiled_first(by_case, work)
        while untried:
            case = max(ranked, key=lambda case: len(untried & _unpruned_configs(by_case[case])))
            numbers = {number for _, number in untried & _unpruned_configs(by_case[case])}
            yield from (case.replace(config=number) for number in sorted(numbers))
            untried -= _unpruned_configs(by_case[case])


def _unpruned_configs(record: Record) -> set[tuple[str, int]]:
    """Return each kernel that a call launched, with each config number that it did not prune."""
    return {
        (use.kernel, number)
        for use in record.configs
        for number in range(1, use.total + 1)
        if number not in use.pruned
    }


def _forced_configs(record: Record) -> set[tuple[str, int]]:
    """Return each launched kernel with the config number that the case forces, unless pruned."""
    forced = record.to_case().config
    return {(kernel, number) for kernel, number in _unpruned_configs(record) if number == forced}


def most_tiled_first(cases: Iterable[Case], work: Callable[[Case], int]) -> list[Case]:
    """Return the cases, sorted so that those that exercise a kernel's tiling most come first.

    Those have the most sizes that are above `TILE` and no multiple of 16, and so end in a partial
    tile. Ties go to more large sizes, then to normal values, and then to less work.
    """

    def key(case: Case) -> tuple[object, ...]:
        ragged = sum(size > TILE and size % 16 != 0 for size in case.shape)
        large = sum(size > TILE for size in case.shape)
        return (-ragged, -large, case.values != "normal", work(case), case.id)

    return sorted(cases, key=key)


def configs_with_other_bits(records: Iterable[Record]) -> list[Case]:
    """Return the cases whose result differs in its bits from that of the first autotune config.

    A record's `digest` is a hash of its result. Of configs with equal digests, one is returned.
    """
    by_digest: dict[Case, dict[str, Case]] = collections.defaultdict(dict)
    digests = [(record.to_case(), record.digest) for record in records if record.digest]
    for case, digest in sorted(digests, key=lambda pair: (pair[0].config, pair[0].id)):
        if case.config:
            by_digest[case.replace(config=0)].setdefault(digest, case)
    return [case for cases in by_digest.values() for case in list(cases.values())[1:]]


def _representative_cases(
    by_case: dict[Case, Record], work: Callable[[Case], int], is_quick: bool
) -> list[Case]:
    """Return cases that span several tiles, and that between them launch every autotuned kernel."""
    ranked, chosen, kernels = most_tiled_first(by_case, work), [], set[str]()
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
    by_op = collections.defaultdict(list)
    for record in (record for record in records if record.compared_values and record.configs):
        by_op[record.op, record.impl].append(record)
    for (op, impl), its_records in by_op.items():
        uses = [use for record in its_records for use in record.configs]
        total = sum({use.kernel: use.total for use in uses}.values())
        ran = {(use.kernel, use.number) for use in uses}
        note = f"{op} of {impl} was judged with {len(ran)} of {total} autotune configs."
        if pruned := total - len(ran.union(*map(_unpruned_configs, its_records))):
            note += f" Its kernels prune {pruned} at every size that was tried."
        # An autotuner runs another config in place of a forced one that it cannot use.
        forced = set().union(*map(_forced_configs, its_records))
        if replaced := len(forced - ran):
            note += f" Its autotuners passed over {replaced}, as they do if one does not fit."
        yield note
