"""What is recorded to explain a time: from traces and PTX written here, and on a real GPU."""

from types import SimpleNamespace

import pytest
import torch
from judging.test_timing import SPEC, MockGpu

from conftest import needs_gpu
from harness.devices.cuda_graphs import capture
from harness.devices.gpu_trace import launches_in, short_name
from harness.devices.triton_internals.compiled_launches import read_ptx
from harness.devices.vendors import occupancy
from harness.devices.vendors.adapters import adapter_for
from harness.judging.checks.calls import FunctionUnderTest
from harness.judging.timing.kernels import joined, per_call
from harness.judging.timing.limits import limit_of
from harness.judging.timing.measure import Timing, time_case
from harness.judging.timing.profiling import profile
from harness.model.faults import Outcome, failed
from harness.model.kernels import CompiledCode, LaunchedKernel
from harness.runs.stages.sweep import Sweep
from harness.workers.watch import WorkerLostError


def profiled(function, gpu, shape=(64, 512)):
    timing = time_case(
        {"it": FunctionUnderTest(SPEC, function, gpu)}, SPEC.case(shape), kept=(kept := {})
    )
    return timing["it"].figures | profile(kept["it"])


def test_overlapping_kernels_share_no_time_and_a_trace_with_a_gap_is_dropped():
    def kernel(name, start, correlation):
        details = {"correlation": correlation, "grid": [8, 1, 1], "block": [32, 4, 1]}
        return {"cat": "kernel", "name": name, "ts": start, "dur": 30, "args": details}

    def launch(correlation):
        return {
            "cat": "cuda_driver",
            "name": "cuLaunchKernelEx",
            "args": {"correlation": correlation},
        }

    events = [kernel("second", 1010, 2), kernel("first", 1000, 1), launch(1), launch(2)]
    mine = LaunchedKernel("second", grid=(8, 1, 1), triton=CompiledCode(spill_bytes=8))
    first, second = per_call(joined(launches_in(events), [mine]) * 3, 3)
    assert (first.share, first.threads, first.triton) == (0.75, 128, None)
    assert (second.time_us, second.launches, second.triton.spill_bytes) == (10, 1, 8)
    assert launches_in([*events, launch(3)]) is None


def test_a_kernel_of_aten_is_named_by_its_functor():
    name = (
        "void at::native::vectorized_elementwise_kernel<8, at::native::AUnaryFunctor<c10::Half, "
        "at::native::binary_internal::MulFunctor<float> >, std::array<char*, 2ul> >(int)"
    )
    assert short_name(name) == "vectorized_elementwise_kernel<MulFunctor>"
    assert short_name("void (anonymous namespace)::softmax_warp<float>(float*)") == "softmax_warp"
    assert short_name("Memcpy DtoD (Device -> Device)") == "Memcpy DtoD"


def test_ptx_gives_the_widths_that_move_most_bytes():
    code = read_ptx(
        "\t.reg .b32 %r<9>;\n\t// atom.global.add.f64 is only a comment;\n"
        "\t@%p1 ld.global.L1::evict_first.v4.b32 { %r1, %r2, %r3, %r4 }, [ %rd1 + 0 ];\n"
        "\tld.global.b16 { %rs1 }, [ %rd2 + 0 ];\n\tld.global.b16 { %rs2 }, [ %rd3 + 0 ];\n"
        "\tmma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 { %r5 }, { %r6 };\n"
        "\t@!%p2 st.global.b16 [ %rd4 + 0 ], { %rs1 };\n"
    )
    uses = ("tensor cores", "tf32")
    assert code == CompiledCode(instructions=5, load_bytes=16, store_bytes=2, uses=uses)


def test_occupancy_follows_registers_shared_memory_and_the_limit_on_programs(monkeypatch):
    hopper = SimpleNamespace(major=9, minor=0, max_threads_per_multi_processor=2048)
    hopper.regs_per_multiprocessor, hopper.shared_memory_per_multiprocessor = 65536, 233472
    monkeypatch.setattr(occupancy, "_properties", lambda gpu: hopper)
    kernels = [(256, 128, 0), (128, 32, 100_000), (32, 16, 0), (128, 32, 0)]
    shares = [occupancy.occupancy_of(adapter_for("cuda"), *kernel) for kernel in kernels]
    assert shares == [0.25, 0.125, 0.5, 1]
    assert occupancy.occupancy_of(adapter_for("rocm"), *kernels[0]) is None


@pytest.mark.parametrize(
    ("figures", "limit"),
    [
        ({}, None),
        ({"gbps": 2400}, "memory"),
        ({"gbps": 2400, "flags": ("warm_cache",)}, None),
        ({"gbps": 2100, "share_of_roofline": 0.7}, None),
        ({"share_of_roofline": 0.7}, "arithmetic"),
        ({"gbps": 2400, "host_us": 200}, "launch overhead"),
        ({"host_us": 200, "flags": ("synchronises",)}, None),
        ({"time_us": 300, "flags": ("synchronises",)}, "launch overhead"),
        ({"programs": 16}, "too few programs"),
        ({"programs": 16, "share": 0.2}, None),
    ],
)
def test_a_limit_is_named_only_where_a_figure_shows_it(figures, limit):
    grid = (figures.get("programs", 4096), 1, 1)
    kernel = LaunchedKernel("k", 1, 99.0, figures.get("share", 1.0), grid, 128)
    usual = {"time_us": 100, "host_us": 20, "gbps": 600, "flags": (), "launches": 1}
    found = limit_of(usual | {"kernels": (kernel,)} | figures, 3000, 132)
    assert (found and found[0]) == limit


def test_a_device_with_no_profiler_and_no_graphs_gets_no_such_figures(monkeypatch):
    monkeypatch.setattr(occupancy, "_properties", lambda gpu: None)
    monkeypatch.setattr("harness.judging.timing.rounds._BUDGET_S", 0.02)
    figures = profiled(torch.log_softmax, MockGpu())
    assert (figures["kernels"], figures["launches"], figures["extra_bytes"]) == ((), None, None)
    assert "graph_time_us" not in figures


def test_a_time_stands_if_profiling_costs_the_worker_and_that_is_tried_once():
    def ask(request, timeout_s):
        asked.append(request)
        raise WorkerLostError(failed("crash", "a segmentation fault"))

    sweep, asked = Sweep.__new__(Sweep), []
    sweep._job = SimpleNamespace(plan=SimpleNamespace(settings=SimpleNamespace(timeout=1)))
    sweep._profile_failures, timing = {}, Timing(Outcome("pass"), {"gbps": 5.0})
    for size in (1, 2):
        kept = sweep._profiled(SimpleNamespace(ask=ask), "it", SPEC.case((size,)), timing)
        assert (kept.outcome.status, kept.figures["gbps"], len(asked)) == ("pass", 5.0, 1)
        assert "segmentation fault" in kept.figures["profile_note"]


@needs_gpu
def test_a_copy_shows_as_a_launch_and_as_extra_memory(ops):
    figures = profiled(lambda x, dim: ops.log_softmax(x.clone(), dim), adapter_for("cuda"))
    assert (figures["launches"], figures["extra_bytes"]) == (2, 64 * 512 * 4)
    assert figures["aten_extra_bytes"] == 0
    (ours,) = (kernel for kernel in figures["kernels"] if kernel.triton)
    assert (ours.name, ours.triton.spill_bytes, ours.triton.load_bytes) == ("single_pass", 0, 16)
    assert 0 < ours.share < 1
    assert 0 < figures["graph_time_us"] < figures["host_us"]
    assert figures["limit"] == "launch overhead"


@needs_gpu
def test_a_replay_that_misses_the_work_gets_no_time():
    def idle_in_a_graph(x, dim):
        is_capturing = torch.cuda.is_current_stream_capturing()
        return x.clone() if is_capturing else x.log_softmax(dim)

    figures = profiled(idle_in_a_graph, adapter_for("cuda"))
    assert ("graph_time_us" in figures, "wrong" in figures["graph_note"]) == (False, True)


@needs_gpu
def test_the_gpu_works_after_a_capture_that_fails():
    gpu, x = adapter_for("cuda"), torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match="captur"):
        capture(gpu, lambda: (x + torch.rand_like(x)).sum().item())
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand_like(x).max() < 1
    torch.cuda.empty_cache()
    captured = capture(gpu, lambda: x * 2)
    x.fill_(3)
    captured.replay()
    assert captured.results.tolist() == [6] * 4
