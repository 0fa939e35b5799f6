"""The margin between correct algorithms that round differently, and faults of a similar size.

    python benchmarks/precision.py [--profile quick] [--only WORD]

For each function and dtype it prints the largest error of any result outside its bound, as a share
of the limit at which that result fails. A correct function must stay below 1, and a faulty one must
get above it. The functions are in tests/kernels/other_algorithms.py.
"""

import argparse
import collections
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from harness.devices.vendors.adapters import adapter_for, detect
from harness.judging.checks.calls import FunctionUnderTest
from harness.judging.checks.judge import judge
from harness.judging.oracles import values
from harness.judging.spec import Spec
from harness.model.faults import Kind
from harness.model.settings import Settings
from harness.runs.planning import selection

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "kernels"))
from other_algorithms import CORRECT, FAULTY  # type: ignore[import-not-found]

_MAX_WORK = 2**17


def measure(spec: Spec, function: Callable[..., Any], dtype: str, settings: Settings) -> str:
    """Return the cells of one row: how many cases got each verdict, and the largest error."""
    ratios, second_opinion = [0.0], values.second_opinion

    def noting_ratio(*args: Any) -> Any:
        """Stand in for the test that a result gets if it is outside its bound."""
        if (closeness := second_opinion(*args)) is not None:
            ratios.append(closeness.imprecise_ratio)
        return closeness

    listed = selection.fixed_cases(settings, spec) + selection.gradient_cases(settings, spec)
    small = (case for case in listed if case.numel and spec.inputs.work(case) <= _MAX_WORK)
    cases = {case.replace(dtype=dtype) for case in small if not case.layouts}
    under_test = FunctionUnderTest(spec, function, adapter_for(detect()))
    counts = collections.Counter[str]()
    with mock.patch.object(values, "second_opinion", noting_ratio):
        for case in sorted(cases, key=lambda case: case.id):
            if case.scenario in ("", "gradient"):
                outcome = judge(under_test, case)
                counts["imprecise" if outcome.fault(Kind.IMPRECISE) else outcome.status] += 1
    return f"{counts['pass']} | {counts['imprecise']} | {counts['fault']} | {max(ratios):.2g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="quick")
    parser.add_argument("--only", default="")
    given = parser.parse_args()
    print(f"| Function | Dtype | Pass | Imprecise | Fail | Largest error |\n{'|---' * 6}|")
    for name, (spec, function, dtypes) in (CORRECT | FAULTY).items():
        for dtype in dtypes if given.only in name else ():
            cells = measure(spec, function, dtype, Settings(profile=given.profile))
            print(f"| {name} | {dtype} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
