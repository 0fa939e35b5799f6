"""From a fault of logic to its line, and from a line to whether it is a fact."""

import pytest

from conftest import KERNELS
from harness.frontends.loading import load_specs
from harness.judging.oracles.oracle import Tolerance
from harness.model.header import GUESS
from harness.project.implementations import resolve
from harness.service.requests import Judge, Locate
from harness.workers.pool import Pool
from harness.workers.setup import Setup
from harness.workers.worker import Worker

SPEC = KERNELS / "decayed_sum.py"
FAULTS = {
    "dropped": ("        state *= gate\n", ""),
    "returns": ("    mask = cols", "    if batch > 0:\n        return\n    mask = cols"),
    "swapped": ("state += x", "state += gate"),
    "formula": ("total * scale", "total / scale"),
    "prefix": ("row % steps + width - steps", "row % steps"),
    "host": ("width, scale, block)", "width, 1 / scale, block)"),
    "no_kernel": (
        "    return out",
        "    return out\n\n\ndef decayed_sum(x, decay, scale):\n    return x.sum(-1)",
    ),
}


@pytest.fixture(scope="module")
def located(tmp_path_factory):
    """Yield a function that returns the places of a fault at some sizes, or else its note."""
    folder, inputs = (
        tmp_path_factory.mktemp("faults"),
        load_specs((str(SPEC),))["decayed_sum"].inputs,
    )
    for name, (old, new) in FAULTS.items():
        assert SPEC.read_text().count(old) == 1
        (folder / f"{name}.py").write_text(SPEC.read_text().replace(old, new))
    implementations = tuple(resolve([str(folder / f"{name}.py") for name in FAULTS]))

    def ask(name, **sizes):
        case = inputs.case_of_shape({"B": 1, "T": 1, "D": 1} | sizes, "float32")
        fault, *_ = pool.ask(Judge(name, case), 60).faults
        places, note = pool.ask(Locate(name, case, Tolerance(), fault), 60)
        assert all(place.certain != place.why.startswith(GUESS) for place in places)
        assert not any(place.certain for place in places[1:])
        assert bool(places) != bool(note)
        return places or note

    with Pool([Worker(Setup(implementations, "cpu", spec_files=(str(SPEC),)))]) as pool:
        yield ask


def test_a_swapped_variable_is_a_fact_although_torch_works_on_the_result(located):
    (place,) = located("swapped")
    assert (place.source, place.kernel, place.certain) == ("state += gate", "scan", True)
    assert "with `x` for `gate`, this case and" in place.why


def test_an_early_return_is_named(located):
    place, *_ = located("returns", B=2)
    assert place.source in ("if batch > 0:", "return")


def test_a_dropped_statement_is_written_out_but_its_place_is_no_fact(located):
    place, *_ = located("dropped", T=2, D=2)
    assert place.source.startswith("gate = ")
    assert "with `state *= gate` after it" in place.why
    assert not place.certain


def test_an_edit_that_fixes_only_the_shrunk_case_is_not_offered(located):
    places = located("prefix", D=2)  # here `+ 1` would do in place of `+ width - steps`
    assert places[0].source == "is_earlier = cols <= row % steps"
    assert not any("+ 1`" in place.why for place in places)


@pytest.mark.parametrize("name", ["formula", "host"])
def test_no_line_is_a_fact_if_the_kernel_and_its_launch_could_each_be_wrong(located, name):
    places = located(name)
    starts = {place.source.split("(")[0] for place in places}
    assert {"tl.store", "earlier_sum["} <= starts
    assert not places[0].certain


def test_a_fault_with_no_kernel_says_so(located):
    assert "no Triton kernel runs" in located("no_kernel")


def test_an_argument_that_is_passed_by_its_address_is_not_called_ignored(project):
    (project.folder / "mine.py").write_text(
        "import torch, harness, triton, triton.language as tl\n"
        "@triton.jit\ndef kernel(table, n):\n"
        "    x_ptr, at = tl.load(table).to(tl.pointer_type(tl.float32)), tl.arange(0, 8)\n"
        "    tl.store(x_ptr + at, 0.0, at < n - 1)\n"
        "def clear(x):\n"
        "    kernel[(1,)](torch.tensor([x.data_ptr()], device=x.device), len(x))\n"
        "def reference(x):\n    x.zero_()\n"
        "SPEC = harness.Op('clear', reference, {'x': 'N'}, dtypes=['float32'])\n"
    )
    faults = project.check("mine.py", "--spec", "mine.py", "--shape", "N=1")["faults"]
    assert faults[0]["where"] and not faults[0]["where_note"]


def test_an_ignored_out_is_put_down_to_the_host(project):
    (project.folder / "mine.py").write_text(
        "import torch, harness\n"
        "def double(x, out):\n    return 2 * x\n"
        "def reference(x, out):\n    return torch.mul(x, 2, out=out)\n"
        "SPEC = harness.Op('double', reference, {'x': 'N', 'out': 'N'}, dtypes=['float32'])\n"
    )
    faults = project.check("mine.py", "--spec", "mine.py", "--shape", "N=3")["faults"]
    assert faults[0]["where_note"].startswith("host code ignores `out`")
