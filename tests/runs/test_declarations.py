"""How `supports` steers a check, `function=`, and the run of every autotune config."""

import json
import subprocess

from conftest import HARNESS, records_of

SPEC = """
import torch, triton, triton.language as tl, harness
if not torch.cuda.is_available():
    raise ImportError("this library needs a GPU")

@triton.autotune([triton.Config({"BLOCK": n}) for n in (8192, 16384, 64)], key=[])
@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr):
    offs = tl.arange(0, BLOCK)
    tl.store(out, tl.sum(tl.load(x + offs, offs < n), 0))  # one tile, and no `other`

def total(x):
    out = x.new_empty(())
    kernel[(1,)](x, out, len(x))
    x.zero_()
    return out

def doubled(x):
    out = torch.zeros(x.shape)
    out[:64, :192] = x[:64, :192] * 2
    return out

OPS = [
    harness.Op("total", torch.sum, {"x": "N"}, sizes={"N": [3, 70]}, function=total),
    harness.Op("doubled", lambda x: x * 2, {"x": "M N"}, function=doubled),
]
SUPPORTS = {
    "total": {"masked_lanes_are_zero": True, "overwrites": ["x"], "layouts": ["contiguous"]},
    "doubled": {"sizes": {"N": [96, 100, 192]}, "non_empty": True},
}
"""


def test_declarations_steer_the_cases_and_every_config_is_run(project):
    (project.folder / "mine.py").write_text(SPEC)
    flags = ("--spec=mine.py", "--op=total,doubled", "--profile=quick", "--dtype=fp32", "--json")
    # The spec needs the fake GPU, which must not stay in this process.
    answer = json.loads(
        subprocess.run([*HARNESS, "check", "--vendor=cpu", *flags], capture_output=True).stdout
    )
    findings = {finding["op"]: finding for finding in answer["faults"]}
    assert {finding["class"] for finding in answer["faults"]} == {"value"}
    assert findings["doubled"]["case"]["shape"] == [65, 96]
    assert "BLOCK=64" in findings["total"]["config"] and findings["total"]["repro_status"] == 1
    assert "total of mine was judged with 3 of 3 autotune configs." in answer["notes"]
    columns = [r["case"]["shape"][1] for r in records_of(answer) if r["op"] == "doubled"]
    assert {96, 100, 192} <= set(columns)
    assert 0 < sum(n not in (96, 100, 192) for n in columns) <= 4
    assert "wrong with no exception, outside the declared layouts" in answer["unsupported"]


def test_a_function_is_found_by_its_dotted_name_or_the_name_is_refused(project):
    def check(name):
        (project.folder / f"{name}_spec.py").write_text(
            "import harness, torch\n"
            f"OP = harness.Op('negated', torch.neg, {{'x': 'N'}}, function='operator.{name}')"
        )
        return project.json("check", "--spec", f"{name}_spec.py", "--op=negated", "--shape=5")

    answer = check("neg")
    assert answer["exit_status"] == 0 and answer["accuracy"][0]["pass"]
    answer = check("negate")
    assert answer["exit_status"] == 2 and "cannot import operator.negate" in answer["error"]


def test_a_function_that_may_overwrite_its_input_is_timed(project):
    (project.folder / "mine.py").write_text(
        "SUPPORTS = {'log_softmax': {'overwrites': ['x']}}\n"
        "def log_softmax(x, dim):\n"
        "    result = x.log_softmax(dim)\n"
        "    x.zero_()\n"
        "    return result\n"
    )
    chosen = ("--op=log_softmax", "--shape=2x9", "--dtype=fp32", "--jobs=1")
    answer = project.json("bench", "--impl=mine.py", "--vendor=cpu", *chosen)
    (record,) = records_of(answer)
    assert (answer["exit_status"], record["status"], "time_us" in record) == (0, "pass", True)
