"""Each invariant has a kernel that breaks only it, and a correct twin."""

import contextlib
import itertools
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

import harness
from conftest import KERNELS, needs_gpu, records_of
from harness.devices.vendors.adapters import adapter_for
from harness.inputs.hollow import HollowTensors
from harness.judging.checks.calls import FunctionUnderTest
from harness.judging.checks.streams import judge_streams
from harness.judging.invariants import batches, graphs
from harness.judging.invariants.isolation import judge_isolation
from harness.judging.invariants.judge import judge_invariant
from harness.judging.invariants.rows import IndependentSizes
from harness.judging.prepared_case import CPU, prepare_case
from harness.model.faults import CaseEndedError, Obstacle, skipped
from harness.model.settings import Settings
from harness.runs.executing.job import open_job
from harness.runs.planning.invariants import InvariantCases
from harness.runs.planning.plan import Plan
from harness.runs.planning.supports import Support
from harness.runs.stages.invariants import InvariantCheck

SPEC = KERNELS / "serving_invariants.py"
# For each faulty kernel: the invariant that it breaks, the kind, and a part of the first line.
FAULTY = {
    "row_offset": ("large_sizes", "offset_overflow", "# overflows"),
    "running_offset": ("large_sizes", "offset_overflow", "# grows past 2^31"),
    "page_offset": ("large_sizes", "offset_overflow", "# a page's start overflows"),
    "rows_on_axis_1": ("large_sizes", "launch_limit", "# launches"),
    "atomic_sum": ("deterministic", "nondeterministic", ""),
    "order_by_process": ("new_process", "nondeterministic", ""),
    "block_by_batch": ("batch_invariant", "batch_variant", "# sums"),
    "block_by_padding": ("batch_invariant", "batch_variant", "# sums"),
    "tiles_by_position": ("batch_invariant", "batch_variant", ""),
    "masks_by_product": ("isolation", "non_finite", ""),
    "frees_what_it_saved": ("training", "raised", ""),
    "changes_what_it_saved": ("training", "wrong_value", ""),
    "saves_in_a_global": ("training", "wrong_value", ""),
    "returns_its_workspace": ("training", "wrong_value", ""),
    "mixes_up_what_is_needed": ("training", "wrong_value", ""),
    "keeps_a_length": ("cuda_graph", "wrong_value", ""),
}
CORRECT = {
    "row_offset_ok": "large_sizes",
    "running_offset_ok": "large_sizes",
    "page_offset_ok": "large_sizes",
    "guarded_by_the_host_ok": "large_sizes",
    "sum_ok": "new_process",
    "packed_ok": "batch_invariant",
    "padded_ok": "batch_invariant",
    "product_ok": "training",
    "synchronises_ok": "cuda_graph",
}


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    """Return a function that judges an op's invariants, taking its other cases to be right."""
    store = str(tmp_path_factory.mktemp("store"))
    plan = Plan(Settings(spec=(str(SPEC),), store=store, profile="quick", jobs=1))
    with open_job(plan, "check") as job:
        checker = job.executor.checker(SPEC.stem)

        def judge(op):
            cases = plan.accuracy_cases(SPEC.stem, [op])
            has_backward = "training" in {**FAULTY, **CORRECT}.get(op, ())
            check = InvariantCheck(
                job, checker, {op: cases}, lambda _, case: has_backward or not case.scenario
            )
            return list(check.judged([op]))

        yield judge


def needs_its_device(op, invariant):
    return pytest.param(op, marks=[needs_gpu] if invariant == "cuda_graph" else [])


@pytest.mark.parametrize("op", [needs_its_device(op, what[0]) for op, what in FAULTY.items()])
def test_a_faulty_kernel_breaks_its_own_invariant(judged, op):
    invariant, kind, line = FAULTY[op]
    faults = [(case.invariant, fault) for case, outcome in judged(op) for fault in outcome.faults]
    gating = [(name, fault) for name, fault in faults if not fault.excused]
    assert invariant in {name for name, _ in gating}
    assert {fault.kind for _, fault in gating} == {kind}
    assert not line or line in gating[0][1].where[0].source


@pytest.mark.parametrize("op", [needs_its_device(*item) for item in CORRECT.items()])
def test_its_correct_twin_passes(judged, op):
    outcomes = judged(op)
    assert not [case.id for case, outcome in outcomes if outcome.has_failed]
    assert "pass" in {x.status for case, x in outcomes if case.invariant == CORRECT[op]}


def test_sizes_that_are_declared_out_of_range_are_no_fault(judged):
    assert not any(outcome.faults for _, outcome in judged("declared_small_ok"))


def check(project, *ops):
    flags = ("--spec", SPEC, "--profile", "quick", "--jobs", 1, "--op", ",".join(ops))
    return project.json("check", *flags)


def test_findings_give_the_sizes_at_which_they_begin_and_facts_do_not_gate(project):
    answer = check(project, "row_offset", "toy_offset", "order_by_config", "unpromised_ok")
    found = {fault["op"]: fault for fault in answer["faults"]}
    assert {op: (f["kind"], f["gates"], f["repro_status"]) for op, f in found.items()} == {
        "row_offset": ("offset_overflow", True, 1),
        "toy_offset": ("offset_overflow", False, 1),
        "order_by_config": ("nondeterministic", True, 1),
    }
    rows, width = found["row_offset"]["case"]["shape"]
    assert (rows - 2) * width < 2**31 <= (rows - 1) * width
    assert "BLOCK=16" in found["order_by_config"]["config"]
    facts = {(fact["op"], fact["invariant"]): fact for fact in answer["invariants"]}
    variant = facts["unpromised_ok", "batch_invariant"]
    assert (variant["holds"], variant["promised"]) == (False, False)
    assert "from M=11 to M=12" in variant["detail"] and "BLOCK 256 to 512" in variant["detail"]
    huge = [r for r in records_of(answer) if r["case_id"].endswith("large_sizes")]
    assert {record["evidence"] for record in huge} == {"emulated"}
    assert answer["coverage"]["largest_elements"] < 2**31

    project.json("report")
    (file,) = project.folder.glob("results/report/*/invariants.csv")
    holds = pd.read_csv(file).set_index(["op", "invariant"])["holds"]
    assert holds["unpromised_ok", "batch_invariant"] == "no"
    passed = pd.read_csv(file.with_name("coverage.csv")).groupby("op")["passed"].sum()
    plain = [r for r in records_of(answer) if not r["case"].get("invariant")]
    assert passed["unpromised_ok"] <= sum(r["op"] == "unpromised_ok" for r in plain)


def test_wrong_values_hide_no_overflow_and_no_fact(project):
    flags = ("--spec", SPEC, "--profile=quick", "--jobs=1", "--dtype=fp32", "--budget=2")
    answer = project.json("check", *flags, "--op=wrong_and_overflowing")
    assert {"wrong_value", "offset_overflow"} <= {fault["kind"] for fault in answer["faults"]}
    holds = {fact["invariant"]: fact["holds"] for fact in answer["invariants"]}
    assert (holds["deterministic"], holds["isolation"]) == (True, None)


def test_a_promise_that_cannot_be_checked_is_no_pass(project):
    answer = check(project, "has_no_batch")
    assert answer["exit_status"] == 2
    assert "promises batch_invariant, which was not checked" in answer["inconclusive"][0]


@needs_gpu
def test_a_call_that_cannot_be_captured_is_a_fact_with_its_line(project):
    answer = check(project, "synchronises_ok")
    (fact,) = (fact for fact in answer["invariants"] if fact["invariant"] == "cuda_graph")
    assert (answer["exit_status"], fact["holds"]) == (0, False)
    assert "# waits for the GPU" in fact["detail"]


def test_hollow_tensors_have_real_shapes_and_small_ones_have_real_values():
    with HollowTensors():
        huge = (torch.randn(2**20, 2**13, dtype=torch.half).t() * 2).contiguous()
        indices = torch.arange(5).flip(0)
    assert (huge.shape, huge.stride(), huge[-1, -1]) == ((2**13, 2**20), (2**20, 1), 0)
    assert indices.tolist() == [4, 3, 2, 1, 0]


def test_a_stale_count_of_chunks_is_found_though_the_reference_bears_only_short_inputs(
    monkeypatch,
):
    """The stand-in for a graph calls the function again, with what it cached on the host."""
    cached = {}

    def reference(x, offsets):
        rows = list(x)
        for start, end in itertools.pairwise(offsets.tolist()):
            for row in range(start + 1, end):
                rows[row] = rows[row - 1] + x[row]
        return torch.stack(rows)

    def chunked(x, offsets):
        chunks = cached.get("chunks", (offsets.diff() + 255) // 256)
        y = x.clone()
        for start, end, count in zip(offsets[:-1], offsets[1:], chunks.clamp(min=1), strict=True):
            rows = slice(start, min(end, start + 256 * count))
            y[rows] = x[rows].cumsum(0)
        cached["latest"] = chunks
        return y

    def capture(_, call):
        results, chunks = call(), cached["latest"]

        def replay():
            cached["chunks"] = chunks
            results.copy_(call())
            cached.clear()

        return SimpleNamespace(results=results, replay=replay)

    def make(T, dtype):
        return torch.randn(T, 2, dtype=dtype), harness.inputs.offsets(3, total=T)

    monkeypatch.setattr(graphs, "Gpu", object)
    monkeypatch.setattr(graphs.cuda_graphs, "has_graphs", lambda _: True)
    monkeypatch.setattr(graphs.cuda_graphs, "capture", capture)
    spec = harness.Op("scan", reference, make=make, dtypes=["float32"])
    short = spec.inputs.with_sizes(spec.inputs.signatures[0].case(), {"T": 67})
    chooser = InvariantCases(
        spec, Support(), True, [short], lambda _: True, lambda _: IndependentSizes()
    )
    under_test = FunctionUnderTest(spec, chunked, adapter_for("cpu"))
    statuses = {
        case.sizes["T"]: judge_invariant(under_test, case).status
        for case in chooser.cases()
        if case.invariant == "cuda_graph"
    }
    assert statuses == {67: "pass", 515: "fault"}


def test_isolation_does_not_pass_if_the_reference_cannot_say_what_is_finite():
    def finite_only(x):
        assert x.isfinite().all()
        return x * 2

    spec = harness.Op("double", finite_only, {"x": "M N"}, dtypes=["float32"])
    case = spec.inputs.with_sizes(spec.inputs.signatures[0].case(), {"M": 4, "N": 3})
    leaking = FunctionUnderTest(spec, lambda x: x * 2 + 0 * x.sum(), adapter_for("cpu"))
    with pytest.raises(CaseEndedError) as ended:
        judge_isolation(leaking, prepare_case(spec, case, leaking.adapter))
    assert ended.value.outcome.status == "not_checked"


def test_each_stream_is_given_its_own_scalars():
    def scaled(x, factor):
        return x * factor

    def make(N, dtype):
        return torch.randn(N, dtype=dtype), torch.rand(()).item()

    stream = SimpleNamespace(wait_stream=lambda _: None)
    module = SimpleNamespace(Stream=lambda: stream, stream=contextlib.nullcontext)
    gpu = SimpleNamespace(device=CPU, module=module, synchronize=list, hold=list)
    spec = harness.Op("scaled", scaled, make=make, dtypes=["float32"])
    prepared = prepare_case(spec, spec.inputs.signatures[0].case(), adapter_for("cpu"))
    assert prepared.call.leaves[1] != prepared.reseeded.call.leaves[1]
    under_test = FunctionUnderTest(spec, scaled, prepared.adapter)
    assert judge_streams(under_test, gpu, prepared).status == "pass"


def test_a_python_number_that_changes_is_not_deterministic():
    drift = itertools.count()
    spec = harness.Op("total", lambda x: x.sum().item(), {"x": "N"}, dtypes=["float32"])
    drifting = FunctionUnderTest(
        spec, lambda x: x.sum().item() + next(drift) * 1e-9, adapter_for("cpu")
    )
    case = spec.inputs.signatures[0].case("float32", {"N": 33}).replace(invariant="deterministic")
    assert judge_invariant(drifting, case).fault("nondeterministic")


def test_sequences_are_the_batch_when_queries_and_keys_have_their_own_offsets():
    def attention(q, k, cu_q, cu_k):
        out = torch.empty_like(q)
        for i in range(len(cu_q) - 1):
            rows, keys = slice(cu_q[i], cu_q[i + 1]), k[cu_k[i] : cu_k[i + 1]]
            weights = torch.einsum("qhd,khd->qhk", q[rows], keys).softmax(-1)
            out[rows] = torch.einsum("qhk,khd->qhd", weights, keys)
        return out

    def leaks_between_sequences(q, k, cu_q, cu_k):
        return attention(q, k, cu_q, cu_k) + 0 * k.sum(0)

    def depends_on_the_batch(q, k, cu_q, cu_k):
        return attention(q, k, cu_q, cu_k) * (1 + 2**-23 * (len(cu_q) > 3))

    offsets = torch.tensor([0, 3, 7, 12]), torch.tensor([0, 6, 11, 20])
    example = (torch.randn(12, 2, 8), torch.randn(20, 2, 8), *offsets)
    spec = harness.Op("attention", attention, example=example, dtypes=["float32"])
    (signature,) = spec.inputs.signatures
    case = signature.case(sizes={size.name: size.example for size in signature.sizes})

    def status(function, invariant):
        under_test = FunctionUnderTest(spec, function, adapter_for("cpu"))
        return judge_invariant(under_test, case.replace(invariant=invariant)).status

    assert status(attention, "isolation") == status(attention, "batch_invariant") == "pass"
    assert status(leaks_between_sequences, "isolation") == "fault"
    assert status(depends_on_the_batch, "batch_invariant") == "fault"


def test_a_batch_that_needs_a_gpu_hides_no_fault_in_the_padding(monkeypatch):
    def masked_sum(x, lengths):
        return x.masked_fill(torch.arange(x.shape[1]) >= lengths[:, None], 0).sum(1)

    def check(under_test, calls, sizes, real=batches._check_growing_batches):
        if calls.rows.is_padding:
            return real(under_test, calls, sizes)
        return skipped(Obstacle.NO_GPU, "needs a GPU")

    def make(B, S, dtype):
        return torch.randn(B, S, dtype=dtype), harness.inputs.lengths(B, S)

    monkeypatch.setattr(batches, "_check_growing_batches", check)
    spec = harness.Op("masked_sum", masked_sum, make=make, dtypes=["float32"])
    case = spec.inputs.signatures[0].case(sizes={"B": 4, "S": 40})

    def status(function):
        under_test = FunctionUnderTest(spec, function, adapter_for("cpu"))
        return judge_invariant(under_test, case.replace(invariant="batch_invariant")).status

    assert status(masked_sum) == "not_checked"
    assert status(lambda x, n: masked_sum(x, n) * (1 + 2**-23 * (x.shape[1] > 8))) == "fault"
