"""The repro scripts of aten's operators: plain torch where the fault allows, and true."""

import contextlib
import json
import subprocess
import sys

import pytest

from harness.judging.oracles.oracle import Tolerance
from harness.model.case import Case
from harness.model.faults import Kind
from harness.model.header import Finding
from harness.project.implementations import resolve
from harness.runs.explaining.repros import ask_for_script
from harness.service.requests import Judge, WriteRepro
from harness.workers.setup import Setup
from harness.workers.worker import Worker

FAULTY = """
import os
import torch

def dense(x):
    return x.as_strided(x.shape, torch.empty(x.shape, device="meta").stride())

def sum_of_a_tile(x):
    return x.flatten()[:4096].sum()

def first_row_only(x):
    out = torch.empty_like(x)
    out[0] = x[0].sin()
    return out

def refuses(x, dim, keepdim=False):
    raise ValueError(f"see {__file__}")

def dies(x):
    os._exit(3)

ATEN = {
    "relu": lambda x: torch.where(x > 0, x, 0),
    "abs": lambda x: dense(x).abs(),
    "sum": sum_of_a_tile,
    "sin": first_row_only,
    "exp.out": lambda x, *, out: x.exp(),
    "fill_.Scalar": lambda x, value: dense(x).fill_(value),
    "max.dim": refuses,
    "prod": lambda x: x.prod().to(x.dtype),
    "mean": lambda x: x.mean().view(1),
    "neg": lambda x: x.neg_().clone(),
    "t": lambda x: x.t().clone(),
    "expm1": lambda x: x.exp() - 1,
    "argmax": lambda x: x.flatten()[:256].argmax(),
    "cat": lambda tensors, dim=0: torch.cat(tensors[::-1], dim),
    "equal": lambda a, b: True,
    "uniform_": lambda x, *ends, generator=None: x.uniform_().square_(),
    "_local_scalar_dense": lambda x: x.item() + 1,
    "cos": dies,
}
"""
# Where it can, the fixed library rounds otherwise than aten does.
FIXED = """
import torch

class Kernels(dict):
    def __missing__(self, name):
        packet, _, overload = name.partition(".")
        return getattr(getattr(torch.ops.aten, packet), overload or "default")

ATEN = Kernels(
    expm1=lambda x: x.double().expm1().to(x.dtype),
    sum=lambda x: x.flip(-1).cumsum(-1)[-1],
)
"""
# Runs each script in a process of its own, in which the harness cannot be imported.
RUNNER = """
import json, os, runpy, sys, torch
torch.testing.assert_close(torch.ones(1), torch.ones(1))  # first calls import much
torch.use_deterministic_algorithms(False)
sys.modules["harness"], statuses = None, []
for folder, script in json.loads(sys.argv[1]):
    if not (child := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.chdir(folder)
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as ended:
            os._exit(ended.code)
        except Exception:
            os._exit(1)
        os._exit(0)
    statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
print(json.dumps(statuses))
"""


def case(op, shape, dtype="float32", values="normal", layouts=(), **args):
    tensor = f"T[{','.join(map(str, shape))}]"
    args = args if "tensors" in args else {"self": tensor, **args}
    return Case(f"aten::{op}", shape, dtype, layouts=layouts, values=values).with_args(**args)


PLAIN = [
    (case("relu", (1, 5), values="specials"), "non_finite"),
    (case("abs", (2, 3), layouts=("stepped",)), "stray_read"),
    (case("sum", (4099,)), "wrong_value"),
    (case("sin", (2, 3), "float16"), "unwritten"),
    (case("exp.out", (2,)), "non_finite"),
    (case("fill_.Scalar", (2, 3), layouts=("stepped",), value=1), "stray_write"),
    (case("max.dim", (2, 3), dim=1), "raised"),
    (case("prod", (2,), "int32"), "wrong_dtype"),
    (case("mean", (2,)), "wrong_shape"),
    (case("neg", (2,), "bfloat16"), "input_changed"),
    (case("t", (2, 3)), "not_a_view"),
    (case("expm1", (4,), values="tiny"), "wrong_value"),
    (case("argmax", (70001,)), "wrong_value"),
    (case("cat", (2,), tensors=("T[2]", "T[2]")), "wrong_value"),
    (case("equal", (2,), other="T[2]"), "wrong_value"),
    (case("_local_scalar_dense", (1,)), "wrong_value"),
    (case("uniform_", (300,)), "distribution"),
]
CRASH = (case("cos", (2,)), "crash")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A project with the faulty library, and the path and the `Script` of each of its faults."""
    folder, scripts = tmp_path_factory.mktemp("project"), {}
    (folder / "kernels").mkdir()
    (repros := folder / "results" / "run" / "repros").mkdir(parents=True)
    (folder / "kernels" / "mylib.py").write_text(FAULTY)
    (library,) = resolve([str(folder / "kernels" / "mylib.py")])
    setup = Setup((library,), "cpu", catalogue=tuple(each.op for each, _ in [*PLAIN, CRASH]))
    with contextlib.closing(Worker(setup)) as worker:
        for failing, kind in [*PLAIN, CRASH]:
            fault = kind != "crash" and worker.ask(Judge("mylib", failing)).fault(kind)
            assert fault is not None, failing.id
            finding = Finding(
                impl="mylib",
                op=failing.op,
                kind=Kind(kind),
                category=Kind(kind).fault_class,
                case=failing.to_json(),
                exception=(fault and fault.exception) or "",
                repro="",
            )
            path = repros / f"{failing.op.replace('::', '.')}.py"
            arguments = (finding, Tolerance(), 30, library, (), "/harness", str(folder))
            script = ask_for_script(worker, WriteRepro(*arguments, script_path=str(path)))
            path.write_bytes(script.text)
            scripts[failing.op] = path, script
    return folder, scripts


def test_a_script_is_short_and_holds_no_absolute_path(written):
    folder, scripts = written
    for op, (_, script) in scripts.items():
        text = script.text.decode()
        assert script.needs_harness == (op == "aten::cos"), op
        assert str(folder.parent) not in text
        assert "/harness" not in text
        assert len(text) < 2200, op


def test_a_plain_script_fails_without_the_harness_until_the_fault_is_fixed(written, tmp_path):
    _, scripts = written
    paths = [scripts[failing.op][0] for failing, _ in PLAIN]
    pasted, elsewhere, fixed = tmp_path / "pasted.py", tmp_path, tmp_path / "fixed"
    pasted.write_text(paths[0].read_text())
    (fixed / "kernels").mkdir(parents=True)
    (fixed / "kernels" / "mylib.py").write_text(FIXED)
    # Outside a project, a script finds the library from where it was written, or says it cannot.
    runs = [(str(folder), str(path)) for folder in (elsewhere, fixed) for path in [*paths, pasted]]
    command = [sys.executable, "-B", "-c", RUNNER, json.dumps(runs)]
    statuses = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert statuses == [1] * len(paths) + [2] + [0] * len(paths) + [0]
