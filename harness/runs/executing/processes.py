"""Comparing the bits of a call between processes, in which seeds, hashes and tuning may differ."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

from ...model.case import Case
from ...model.faults import Kind, Outcome, Status, failed
from ...workers.worker import Worker

_HASH_SEEDS = ("1", "2")  # values of PYTHONHASHSEED


def _new_processes(worker: Worker, varies_hashes: bool) -> Iterator[Worker]:
    """Yield workers whose process has made no call yet.

    The first is `worker`, restarted. It is forked from the same Python as before, and so hashes
    strings alike. With `varies_hashes`, workers with other values of PYTHONHASHSEED follow, each of
    which has to import torch again.
    """
    worker.restart()
    yield worker
    for seed in _HASH_SEEDS if varies_hashes and worker.is_local else ():
        environment = (*worker.setup.environment, ("PYTHONHASHSEED", seed))
        setup = dataclasses.replace(worker.setup, environment=environment)
        with contextlib.closing(Worker(setup)) as other:
            yield other


def compare_processes(
    worker: Worker,
    cases: Sequence[Case],
    ask: Callable[[Worker, Case], Outcome],
    varies_hashes: bool,
) -> dict[Case, Outcome]:
    """Return, for each case, the verdict on whether new processes give the same bits.

    `ask` runs a case in a worker, and returns an outcome whose `digest` is a hash of the results.
    `varies_hashes` also tries processes with other values of PYTHONHASHSEED.
    """
    first_outcomes = {case: ask(worker, case) for case in cases}
    outcomes, processes = dict(first_outcomes), 1
    for other in _new_processes(worker, varies_hashes):
        processes += 1
        for case in (case for case in cases if outcomes[case].status is Status.PASS):
            if (later := ask(other, case)).status is not Status.PASS:
                outcomes[case] = later
            elif later.digest != first_outcomes[case].digest:
                actual = "a new process gives other bits"
                outcomes[case] = failed(Kind.NONDETERMINISTIC, actual, "the same bits")
            else:
                outcomes[case] = Outcome(
                    Status.PASS, reason=f"the same bits in {processes} processes"
                )
    return outcomes
