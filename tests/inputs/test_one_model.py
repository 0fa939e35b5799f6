"""One generator and one shrinker serve an op from each front end."""

import functools
import importlib

import pytest
import torch

from harness import Op
from harness.frontends.aten.reference import HarnessBugError, Reference
from harness.frontends.loading import load_specs
from harness.inputs.generator import fixed
from harness.inputs.generator.drawn import drawn_cases
from harness.inputs.shrinker import shrink
from harness.inputs.traits import needs
from harness.model.case import Case

FRONT_ENDS = {
    "built in": lambda: load_specs()["log_softmax"],
    "catalogue": lambda: load_specs()["aten::cumsum"],
    "example": lambda: Op("f", lambda x: x.cumsum(1), example=(torch.randn(3, 5),)),
    "named sizes": lambda: Op("f", lambda x: x.cumsum(1), {"x": "M N"}),
    "last dim": lambda: Op("f", lambda x: x.cumsum(-1)),
}
from_each_front_end = pytest.mark.parametrize("front_end", FRONT_ENDS)


@functools.cache
def inputs_of(front_end):
    return FRONT_ENDS[front_end]().inputs


@from_each_front_end
def test_the_generators_cases_are_among_the_fixed_ones(front_end):
    inputs = inputs_of(front_end)
    tensors = [
        inputs.call(c).tensors[0] for c in filter(inputs.is_valid, fixed.fixed_cases(inputs))
    ]
    assert (67, 131) in {tensor.shape[-2:] for tensor in tensors}
    assert {0, 1, 64, 1025, 70001} <= {tensor.shape[-1] for tensor in tensors if tensor.shape}
    assert {"transposed", "stepped", "offset", "expanded"} <= {tensor.layout for tensor in tensors}


@from_each_front_end
def test_drawn_cases_are_valid_seeded_and_survive_json(front_end):
    inputs = inputs_of(front_end)
    first, again, other = (drawn_cases(inputs, 12, 2**12, ["float32"], seed) for seed in (0, 0, 1))
    assert first == again != other
    assert len(first) == 12
    for case in first:
        assert Case.from_json(case.to_json()) == case
        assert inputs.elements(case) <= 2**12
        shapes = [tensor.shape for tensor in inputs.make_tensors(case, torch.device("cpu"))]
        assert shapes == [tensor.shape for tensor in inputs.call(case).tensors]


@from_each_front_end
def test_shrinking_keeps_only_what_the_failure_needs(front_end):
    inputs = inputs_of(front_end)

    def fails(case):
        x = inputs.call(case).tensors[0]
        return x.layout != "contiguous" and max(x.shape) > 40

    start = next(c for c in fixed.fixed_cases(inputs) if c.shape[-1:] == (131,))
    start = start.replace(dtype="float16", layouts=["transposed"], values="wide", seed=7)
    shrunk = shrink(inputs, start, fails, 60)
    x = inputs.call(shrunk).tensors[0]
    assert (x.numel, x.dtype, x.layout, shrunk.values) == (41, "float32", "stepped", "normal")
    layout, size = (need.text for need in needs(inputs, shrunk) if "dim" not in need.text)
    assert layout == f"a strided {x.name}"
    assert "at least 41" in size


def test_a_bug_of_ours_is_not_taken_for_a_refusal_by_aten(monkeypatch):
    aten = Reference(lambda call: call())
    case = Case("aten::mm", (2, 3)).with_args(self="T[2,3]", mat2="T[3,4]")
    assert aten.works(case)
    assert not aten.works(case.with_args(mat2="T[5,4]"))
    monkeypatch.setattr("harness.frontends.aten.values._pool", lambda *args: torch.ones(2).view(3))
    with pytest.raises(HarnessBugError):
        aten.works(case)


def test_the_numbers_in_a_users_modules_do_not_change_the_drawn_cases(project, monkeypatch):
    inputs = inputs_of("named sizes")
    before = drawn_cases(inputs, 40, 2**16, ["float32"], 0)
    (project.folder / "users_numbers.py").write_text(f"NUMBERS = {list(range(101, 999, 7))}")
    monkeypatch.syspath_prepend(project.folder)
    importlib.import_module("users_numbers")
    assert drawn_cases(inputs, 40, 2**16, ["float32"], 0) == before
    assert not (project.folder / ".hypothesis").exists()
