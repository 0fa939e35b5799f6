"""How many planted faults the default check finds in the example kernels.

    python benchmarks/mutants.py [--vendor cpu] [--profile quick] [--op NAME]

A mutant that passes is then run beside its original, on the quick cases and 60 others. It counts
as missed if any bit of a result or a gradient differs. One that only raises is not counted.
"""

import argparse
import collections
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace
from mutations import Mutant, mutants_of

from harness.model.case import HUGE, Case
from harness.model.faults import Fault
from harness.model.settings import Settings
from harness.runs.executing.executor import Executor
from harness.runs.planning import selection
from harness.runs.planning.plan import Plan

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
OPS = {
    "matmul": "matmul.py",
    "attention": "flash_attention.py",
    "cross_entropy": "cross_entropy.py",
    "quantise": "quantise.py",
    "paged_attention": "paged_attention.py",
    "packed_scan": "packed_scan.py",
    "grouped_matmul": "grouped_matmul.py",
}
CAUGHT, MISSED, HARMLESS = "caught", "missed", "alters nothing"
INVALID = "does not run"

# An implementation that fails if any bit of the mutant's results differs from the original's.
_BESIDE_THE_ORIGINAL = """
import torch, original, {mutant}
from harness.inputs.bits import same_bits
SUPPORTS = getattr(original, "SUPPORTS", {{}})

def results(function, args, kwargs):
    result = function(first := args[0].detach().requires_grad_(), *args[1:], **kwargs)
    found = list(result) if isinstance(result, tuple) else [result]
    if found[0].requires_grad:
        found += torch.autograd.grad(result.sum() * 0.7, first)
    return [each.detach() for each in found]

def {op}(*args, **kwargs):
    sides = (results(module.{op}, args, kwargs) for module in (original, {mutant}))
    assert all(map(same_bits, *sides)), "a result is altered"
    return original.{op}(*args, **kwargs)
"""


def first_fault(plan: Plan, name: str, cases: Sequence[Case]) -> Fault | None:
    with Executor(plan) as executor:
        checker = executor.checker(name, 1)
        outcomes = (checker.pool.submit(checker.judge, case).result() for case in cases)
        return next((o.faults[0] for o in outcomes if o.status == "fault"), None)


def verdicts(op: str, mutants: Sequence[Mutant], settings: Settings, folder: Path) -> list[str]:
    """Return for each mutant whether it is caught, missed, harmless or invalid."""
    (folder / "original.py").write_text((EXAMPLES / OPS[op]).read_text())
    for number, mutant in enumerate(mutants):
        (folder / f"mutant_{number}.py").write_text(mutant.source)
        comparing = _BESIDE_THE_ORIGINAL.format(op=op, mutant=f"mutant_{number}")
        (folder / f"comparing_{number}.py").write_text(comparing)
    files, spec = tuple(map(str, folder.glob("*.py"))), (str(EXAMPLES / OPS[op]),)
    plan = Plan(replace(settings, impl=files, op=(op,), spec=spec, store=str(folder)))
    inputs = plan.specs[op].inputs
    with Executor(plan) as executor:
        cases = executor.checker("original", 1).inside_declarations(
            plan.accuracy_cases("original", [op])
        )
    # The mutants share one GPU, so the largest cases are left out.
    cases = [case for case in cases if inputs.elements(case) < HUGE // 16]
    cases.sort(key=inputs.work)
    longer = replace(plan.settings, profile="long", seed=1)
    drawn = selection.generated_cases(longer, plan.specs[op])
    others = [case for case in drawn if inputs.work(case) <= 2**16][:60]
    others += [case for case in cases if plan.specs[op].is_quick(case) and not case.scenario]
    if fault := first_fault(plan, "original", cases):
        raise SystemExit(f"{op} itself fails: {fault}")

    def verdict(number: int) -> str:
        if fault := first_fault(plan, f"mutant_{number}", cases):
            return INVALID if fault.kind in ("raised", "compile_error") else CAUGHT
        return MISSED if first_fault(plan, f"comparing_{number}", others) else HARMLESS

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        return list(threads.map(verdict, range(len(mutants))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vendor", default="")
    parser.add_argument("--profile", default="default")
    parser.add_argument("--op", choices=list(OPS), action="append")
    given = parser.parse_args()
    settings = Settings(vendor=given.vendor, profile=given.profile)
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for op in given.op or OPS:
        mutants = list(mutants_of((EXAMPLES / OPS[op]).read_text()))
        with tempfile.TemporaryDirectory() as folder:
            found = verdicts(op, mutants, settings, Path(folder))
        for mutant, verdict in zip(mutants, found, strict=True):
            for row in (mutant.kind, "all"):
                counts[row][verdict] += 1
            if verdict != CAUGHT:
                where = f"{OPS[op]}:{mutant.line}"
                print(f"{verdict}: {where}: {mutant.before} -> {mutant.after}", flush=True)
    print(f"\n| Change | Caught | Missed | Alters nothing |\n{'|---' * 4}|")
    for kind, count in sorted(counts.items(), key=lambda row: row[0] == "all"):
        print(f"| {kind} | {count[CAUGHT]} | {count[MISSED]} | {count[HARMLESS]} |")


if __name__ == "__main__":
    main()
