"""How often a finding names the line of a planted fault, for docs/reference/lines.md.

    python benchmarks/mutant_lines.py [EVERY [FIRST]]

Each mutant of the examples gets the quick profile's cases in the interpreter, until one fails. That
case is shrunk and located. With EVERY, only one mutant in EVERY is tried, from number FIRST on.
"""

import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mutants import EXAMPLES, OPS
from mutations import Mutant, mutants_of

from harness.model.settings import Settings
from harness.runs.executing.executor import Executor
from harness.runs.explaining.findings import find_causes
from harness.runs.planning.plan import Plan
from harness.service.requests import Locate
from harness.workers.worker import Worker

_SHRINK_S = 4.0


def rank_of(plan: Plan, op: str, name: str, mutant: Mutant) -> tuple[int, float] | None:
    """Return the rank of the mutant's line among those named, and the seconds spent locating it.

    The rank is 1 for the first line, and 0 if it is not named. Return None if no case fails.
    """

    def work(worker: Worker) -> tuple[int, float] | None:
        outcomes = ((case, checker.judge(worker, case)) for case in plan.accuracy_cases(name, [op]))
        if not (failure := next(({c: o.faults[0]} for c, o in outcomes if o.faults), None)):
            return None
        (cause,) = find_causes(
            plan.specs[op].inputs, failure, lambda c: checker.judge(worker, c), _SHRINK_S
        )
        began = time.monotonic()
        places, note = worker.ask(
            Locate(name, cause.case, checker.tolerance(cause.case), cause.fault, tuple(failure))
        )
        seconds, lines = time.monotonic() - began, [place.line for place in places]
        if lines[:1] != [mutant.line] or seconds > 3:
            change = f"{op}:{mutant.line}: {mutant.before} -> {mutant.after}"
            print(f"{change}: {cause.fault.kind} at {lines} in {seconds:.1f} s", note)
        return lines.index(mutant.line) + 1 if mutant.line in lines else 0, seconds

    with Executor(plan) as executor:
        checker = executor.checker(name, 1)
        return checker.pool.submit(work).result()


def main(every: int = 1, first: int = 0) -> None:
    found = []
    for op, file in OPS.items():
        mutants = list(mutants_of((EXAMPLES / file).read_text()))[first::every]
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as threads:
            paths = [Path(folder, f"mutant_{number}.py") for number in range(len(mutants))]
            for path, mutant in zip(paths, mutants, strict=True):
                path.write_text(mutant.source)
            chosen = {"spec": (str(EXAMPLES / file),), "vendor": "cpu", "profile": "quick"}
            plan = Plan(Settings(tuple(map(str, paths)), (op,), store=folder, **chosen))  # type: ignore[arg-type]
            jobs = [
                threads.submit(rank_of, plan, op, p.stem, m)
                for p, m in zip(paths, mutants, strict=True)
            ]
            found += [result for job in jobs if (result := job.result())]
    ranks, seconds = zip(*found, strict=True)
    firsts, named = ranks.count(1), len(ranks) - ranks.count(0)
    print(f"Of {len(ranks)} caught, the line is first for {firsts}, and named for {named}")
    print(f"Locating took {sum(seconds) / len(seconds):.1f} s, and at most {max(seconds):.1f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
