"""Each row of the table of idioms gives what it gave on a GPU, here and in the interpreter."""

import json
import os
import subprocess
import sys

import pytest

from conftest import KERNELS, golden, needs_gpu

# Triton's back end for sm_90 fails on a float64 clamp between -c and c, after its front end.
PAST_THE_FRONT_END = "failed to translate module to LLVM IR"


def results_of(tmp_path, interpreted, shares):
    environment = {**os.environ, "TRITON_INTERPRET": str(int(interpreted))}
    files = [tmp_path / f"{share}.json" for share in range(shares)]
    commands = ([KERNELS / "idioms.py", file, file.stem, str(shares)] for file in files)
    for process in [subprocess.Popen([sys.executable, *c], env=environment) for c in commands]:
        assert process.wait() == 0
    return {name: result for file in files for name, result in json.loads(file.read_text()).items()}


def agrees(name, actual, expected):
    (kind, *values), (expected_kind, *expected_values) = actual.split(), expected.split()
    if kind != expected_kind or not kind.startswith(("int", "float")):
        return actual == expected or PAST_THE_FRONT_END in expected
    if "[nan," in name and ("tl.arg" in name or "return_indices" in name):
        # With NaN, the threads of a GPU disagree among themselves. Its first one stores a scalar.
        values, expected_values = values[:1], expected_values[:1]
    if kind == "int8:":  # out of range, a GPU's register holds more than the byte that is stored
        return [int(x) % 256 for x in values] == [int(x) % 256 for x in expected_values]
    # A GPU's exp, division and square root are approximate. The sign of a zero counts.
    return all(
        a == b or (kind[0] == "f" and float(b) and abs(float(a) / float(b) - 1) < 1e-6)
        for a, b in zip(values, expected_values, strict=True)
    )


@pytest.mark.parametrize("interpreted", [True, pytest.param(False, marks=needs_gpu)])
def test_each_idiom_gives_what_it_gave_on_a_gpu(tmp_path, interpreted):
    results, recorded = results_of(tmp_path, interpreted, 1 if interpreted else 6), golden("idioms")
    assert results.keys() == recorded.keys()
    differing = {
        name: (actual, recorded[name])
        for name, actual in results.items()
        if not agrees(name, actual, recorded[name])
    }
    assert differing == {}
    assert sum(PAST_THE_FRONT_END in result for result in recorded.values()) == 2
