"""The catalogue of aten's overloads, and libraries that are judged by it."""

import math
import sys
from types import SimpleNamespace

import pytest
import triton
import yaml
from triton.runtime.autotuner import Autotuner

from conftest import KERNELS, records_of
from harness.devices.triton_internals import hooks
from harness.frontends.aten import catalogue, families
from harness.frontends.aten.op import AtenOp
from harness.frontends.aten.prepared_case import PreparedAtenCase
from harness.frontends.loading import load_specs
from harness.inputs.generator.fixed import fixed_cases
from harness.inputs.traits import traits_of
from harness.judging.contract import Contract
from harness.model.case import Case
from harness.model.errors import HarnessError
from harness.runs.explaining.explain import Explainer
from harness.store.folder import runs_in

LIBRARY = KERNELS / "aten_library.py"
QUICK = ("--profile", "quick")
ONE_OF_EACH_FAMILY = (
    *("div.Tensor_mode", "bitwise_and_.Tensor", "lerp.Scalar_out", "argmax", "cumsum", "sort"),
    *("native_layer_norm", "native_layer_norm_backward", "addmm", "index_put_", "embedding"),
    *("max_pool2d_with_indices", "arange.start_step", "cat", "nonzero", "uniform_", "normal_"),
    *("bernoulli_.float", "native_dropout", "randperm", "multinomial"),
)


def ops(*names):
    return "--op", ",".join(f"aten::{name}" for name in names)


def kinds_by_op(answer):
    found = {}
    for fault in answer["faults"]:
        found.setdefault(fault["op"].removeprefix("aten::"), set()).add(fault["kind"])
    return found


def test_the_catalogue_has_each_overload_or_says_why_not(project):
    answer = project.json("ops", "--op", "aten::*", "--impl", LIBRARY, "--vendor", "cpu")
    listed = {entry["op"]: entry for entry in answer["ops"]}
    reasons = {entry["op"]: entry["reason"] for entry in answer["left_out"]}
    assert len(listed) > 1400
    assert all(reasons.values())
    assert not set(listed) & set(reasons)
    assert reasons["aten::empty_like"] == "its values are unspecified"
    assert sum(bool(entry["provided_by"]) for entry in listed.values()) == 9
    assert len({listed[f"aten::{name}"]["family"] for name in ONE_OF_EACH_FAMILY}) == 11


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("aten::add", "its overloads are .*aten::add.Tensor"),
        ("aten::empty_like", "leaves aten::empty_like out: its values are unspecified"),
        ("aten::sofplus", "aten::softplus"),
    ],
)
def test_an_op_that_the_catalogue_lacks_is_refused_with_advice(pattern, words):
    with pytest.raises(HarnessError, match=words):
        catalogue.matching(pattern)


def test_an_overload_gets_cases_that_its_samples_lack():
    inputs = load_specs()["aten::add.Tensor"].inputs
    cases = list(fixed_cases(inputs))
    traits = {trait.text for case in cases for trait in traits_of(inputs, case)}
    assert {"mixed dtypes", "a number for a tensor", "integers at their ends"} <= traits
    assert {"special values", "a 0-d tensor", "`alpha=`"} <= traits
    assert {0, 1, 37, 4099, 70001} <= {size for case in cases for size in case.shape}
    assert {("stepped",), ("contiguous", "expanded")} <= {case.layouts for case in cases}
    assert families.family_of("aten::add.Tensor") == families.Family.POINTWISE


def test_aten_passes_in_each_family(project):
    answer = project.check("aten", *ops(*ONE_OF_EACH_FAMILY), *QUICK, "--dtype", "fp32,int32")
    assert (answer["exit_status"], answer["faults"]) == (0, [])
    assert all(row["pass"] for row in answer["accuracy"])


def test_a_library_is_judged_on_what_it_registers_and_can_adopt_the_gate(project):
    names = ("abs", "sin", "sum.dim_IntList", "sqrt_", "exp.out", "threshold_backward")
    chosen = (*ops(*names, "mul.Tensor", "neg", "cos"), *QUICK, "--dtype", "fp32")
    answer = project.check(LIBRARY, *chosen)
    rows = {row["op"].removeprefix("aten::"): row for row in answer["accuracy"]}
    # The harness and `neg` call abs, add and sum too, and get aten's.
    assert set(kinds_by_op(answer)) == set(names)
    assert (rows["mul.Tensor"]["falls_back"], rows["neg"]["falls_back"]) == (True, False)
    assert not rows["cos"]["provided"]
    by_cause = {cause["cause"]: cause["ops"] for cause in answer["causes"]}
    assert by_cause["strides or offsets are ignored"] == ["aten::abs", "aten::sin"]
    assert "aten::sum.dim_IntList" in by_cause["sizes past a tile"]
    assert {fault["repro_status"] for fault in answer["faults"]} == {1}

    project.json("known-failures", "--out", "known.yaml")
    entries = yaml.safe_load((project.folder / "known.yaml").read_text())
    assert {entry["op"] for entry in entries} == {f"aten::{name}" for name in names}
    gated = (*chosen, "--known-failures-file", "known.yaml")
    assert "aten::cos" in project.check(LIBRARY, *gated)["inconclusive"][0]
    gated = (*ops(*names, "mul.Tensor", "neg"), *QUICK, "--dtype", "fp32", *gated[-2:])
    assert project.check(LIBRARY, *gated)["exit_status"] == 0
    assert project.check(LIBRARY, *gated, *ops("add.Tensor"))["exit_status"] == 1


def test_a_predicate_that_reads_one_tile_and_a_wrong_comparison_are_found(project):
    (project.folder / "mine.py").write_text(
        "import torch\n"
        "ATEN = {\n"
        "    'any': lambda x: x.flatten()[:256].any(),\n"
        "    'equal': lambda a, b: a.shape == b.shape\n"
        "    and torch.equal(a.flatten()[:16], b.flatten()[:16]),\n"
        "    'threshold': lambda x, limit, value: x.masked_fill(x < limit, value),\n"
        "}"
    )
    answer = project.check("mine.py", *ops("any", "equal", "threshold"), "--dtype", "fp32")
    wrong = {fault["op"] for fault in answer["faults"] if fault["kind"] == "wrong_value"}
    assert wrong == {"aten::any", "aten::equal", "aten::threshold"}


def test_biased_samplers_are_found(project):
    path = KERNELS / "aten_samplers.py"
    names = ("native_dropout", "randperm", "normal_", "multinomial", "uniform_", "bernoulli_.float")
    found = kinds_by_op(project.check(path, *ops(*names), "--dtype", "fp32"))
    assert "wrong_value" in found["native_dropout"]
    assert found["normal_"] & {"repeats", "seeding"}
    for name in ("randperm", "multinomial", "uniform_", "bernoulli_.float"):
        assert "distribution" in found[name]


def test_a_backendbench_folder_is_an_implementation(project):
    for folder, body in (("relu", "x.clamp(min=0)"), ("neg__default", "x"), ("cos", "(")):
        (own := project.folder / "kernels" / folder).mkdir(parents=True)
        text = f"def {folder}_kernel_impl(x):\n    return {body}\n"
        (own / f"{folder}_implementation_v1.py").write_text(text)
    answer = project.check("kernels/", *ops("relu", "neg", "cos"), "--shape", "5x7")
    assert kinds_by_op(answer) == {"neg": {"wrong_value"}, "cos": {"raised"}}
    assert answer["accuracy"][0]["pass"] == 2


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("ATEN = {'add': max}", "'add', which is no overload; there are"),
        ("ATEN = {'abs': 3}", "must be a function"),
        ("ATEN = ['abs']", "must be a dict"),
        ("", "provides none of aten::abs"),
    ],
)
def test_a_binding_that_cannot_work_is_refused(project, source, words):
    (project.folder / "mine.py").write_text(source)
    assert words in project.check("mine.py", *ops("abs"))["error"]


PROGRAM = """
import torch
torch.empty(0).set_(torch.UntypedStorage(2**28))  # as loading weights does
net = torch.nn.Sequential(torch.nn.Embedding(11, 8), torch.nn.Linear(8, 5), torch.nn.GELU())
for _ in range(2):
    net(torch.randint(11, (3, 4))).sum().backward()
"""


def test_a_traced_program_is_checked_and_timed_on_just_its_calls(project):
    (project.folder / "train.py").write_text(PROGRAM)
    project.run("trace", "--op", "aten::*", "--steps", 2, "--", sys.executable, "train.py")
    chosen = ("--cases", "cases.csv", *ops("addmm", "gelu*", "embedding*"))
    answer = project.json("run", "--impl", "aten", "--vendor", "cpu", "--jobs", 1, *chosen)
    assert answer["exit_status"] == 0
    timed = {r["op"].removeprefix("aten::"): r for r in records_of(answer) if "time_us" in r}
    assert set(timed) == {"addmm", "gelu", "gelu_backward", "embedding", "embedding_dense_backward"}
    assert (timed["addmm"]["count"], timed["addmm"]["flops"]) == (1, 2 * 12 * 8 * 5)
    assert answer["workload"][0]["calls"] == 5


def test_nightly_takes_an_overload(project):
    chosen = ("--impl", LIBRARY, "--vendor", "cpu", "--jobs", 1, *ops("neg"), *QUICK)
    answer = project.json("nightly", *chosen, "--dtype", "fp32")
    assert answer["exit_status"] == 0
    assert answer["latency"][0]["pass"] == 1
    large = load_specs()["aten::mm"].timed_cases(0, small=False)
    assert max(case.numel for case in large) >= 2**22


def test_an_autotuner_is_held_to_a_few_configurations_that_work(monkeypatch):
    tried = []

    def bench(tuner, *args, config, **kwargs):
        tried.append(config)
        return [math.inf if len(tried) == 1 else 1.0] * 3

    monkeypatch.setattr(Autotuner, "_bench", bench)
    monkeypatch.setattr(Autotuner, "prune_configs", lambda tuner, kwargs: tuner.configs)
    hooks.limit_autotuning(2)
    tuner = Autotuner.__new__(Autotuner)
    tuner.configs = [triton.Config({"BLOCK": 2**n}) for n in range(9)]
    first, second = (
        [config for config in tuner.prune_configs({}) if tuner._bench(config=config)] for _ in "ab"
    )
    assert (len(first), second) == (3, first[:2])


AS_ATEN_MAY = """
import torch

def upsample(x, *args, **kwargs):  # as if no weight rounded to 0
    result = torch.ops.aten.upsample_bicubic2d(x, *args, **kwargs)
    return result.masked_fill(result.isnan() & ~x.isnan().any(), -torch.inf)

def scatter_add(x, dim, index, src):  # with half-precision atomics, in another order
    x = x.clone()
    for at in reversed(range(index.shape[dim])) if index.numel() and index.dim() else ():
        x.scatter_add_(dim, index.narrow(dim, at, 1), src.narrow(dim, at, 1))
    return x if index.dim() else x.scatter_add_(dim, index, src)

def last_of_equals(op):  # where several values, or several indices, are right
    def flipped(x, dim=-1, keepdim=False):
        values, _ = op(x.flip(dim), dim, True)
        found = (x == values) | (x.isnan() & values.isnan())
        at = found.long().cumsum(dim).argmax(dim, keepdim) if x.numel() else op(x, dim, keepdim)[1]
        return values if keepdim else values.squeeze(dim), at
    return flipped

def mode(x, dim=-1, keepdim=False):  # the largest of the commonest
    if x.dtype in (torch.bool, torch.uint8):
        return torch.mode(x, dim, keepdim)
    turned = torch.neg if x.is_floating_point() else torch.bitwise_not
    values, at = torch.mode(turned(x), dim, keepdim)
    return turned(values), at

def dropout(x, p, train):  # whose mask is of bools even if it is empty
    result, mask = torch.native_dropout(x, p, train)
    return result, mask.bool()

ATEN = {"upsample_bicubic2d": upsample, "scatter_add": scatter_add, "mode": mode}
ATEN["native_dropout"] = dropout
ATEN["nanmedian.dim"] = last_of_equals(torch.nanmedian)
"""


def test_what_atens_own_kernels_allow_themselves_is_no_fault(project):
    (project.folder / "mine.py").write_text(AS_ATEN_MAY)
    names = ("upsample_bicubic2d", "scatter_add", "mode", "nanmedian.dim", "native_dropout")
    chosen = (f"--op=aten::{name}" for name in names)
    answer = project.json("check", "--impl", "mine.py", "--vendor", "cpu", *chosen)
    assert (answer["faults"], answer["exit_status"]) == ([], 0)


@pytest.mark.parametrize(
    ("said", "excused"),
    [("Could not run 'aten::abs' from the 'CUDA' backend", True), ("too much memory", False)],
)
def test_a_call_that_only_the_cpu_takes_may_be_refused_on_a_card(monkeypatch, said, excused):
    spec, gpu = AtenOp("aten::abs"), SimpleNamespace(on_gpu=True, device="a GPU")
    prepared = PreparedAtenCase(spec, next(iter(fixed_cases(spec.inputs))), gpu)
    prepared.contract = Contract()
    refusal = Contract(raises=RuntimeError, message=said)
    monkeypatch.setattr(prepared, "_observe", lambda *_: (refusal, None))
    assert prepared.may_raise(RuntimeError(said)) == excused


def test_an_audit_that_is_interrupted_keeps_its_findings_and_resumes_as_briefly(
    project, monkeypatch
):
    names = "abs neg sin cos tan exp log sqrt ceil floor relu tanh sigmoid"
    (project.folder / "mine.py").write_text(
        f"ATEN = dict.fromkeys({names.split()}, lambda x: x[..., None])"
    )
    explain, briefly = Explainer._findings, []

    def interrupted_once(explainer, *args):
        briefly.append(explainer._is_hurried)
        if len(briefly) == 4:
            raise KeyboardInterrupt
        return explain(explainer, *args)

    monkeypatch.setattr(Explainer, "_findings", interrupted_once)
    monkeypatch.setattr("harness.runs.explaining.explain.locate", lambda *_: ((), ""))
    chosen = ("--op", ",".join(f"aten::{name}" for name in names.split()), "--dtype", "fp32")
    project.run(
        "check", "--impl", "mine.py", "--vendor=cpu", "--profile=quick", "--jobs=1", *chosen
    )
    (run,) = runs_in(project.folder / "results", [])
    assert sum(bool(finding.repro) for finding in run.header.findings) == 3
    assert len(project.json("resume")["faults"]) == 13
    assert all(briefly)


def test_the_rules_about_undefined_calls_can_be_asked_of_every_overload():
    examples = [Case.from_json(x) for each in catalogue.index().examples.values() for x in each]
    undefined = {case.op for case in examples if families.is_undefined(case)}
    assert "aten::repeat_interleave.Tensor" in {case.op for case in examples} - undefined


def test_choosing_large_sizes_allocates_no_result_of_a_small_input():
    inputs = AtenOp("aten::upsample_nearest2d_backward").inputs
    case = next(case for case in fixed_cases(inputs) if case.arg("output_size"))
    huge = case.with_args(output_size=(2**20, 2**20), scales_h=None, scales_w=None)
    grad_output, *_ = inputs.call(huge.replace(invariant="large_sizes")).tensors
    assert grad_output.shape[2:] == (2**20, 2**20)
