import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from harness.cli.app import app
from harness.project.implementations import resolve
from harness.runs.executing.checker import ask_verdict
from harness.runs.executing.executor import Executor
from harness.service.requests import Judge
from harness.workers.pool import Pool
from harness.workers.setup import Setup
from harness.workers.worker import Worker

torch.set_num_threads(1)  # tests run side by side

ROOT = Path(__file__).resolve().parent.parent
KERNELS = ROOT / "tests" / "kernels"
EXAMPLE = ROOT / "examples" / "rms_norm.py"
ON_THE_EXAMPLE = ("--spec", EXAMPLE, "--impl", EXAMPLE, "--op", "rms_norm")
HARNESS = [sys.executable, "-P", "-m", "harness"]

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
os.environ["TRITON_INTERPRET"] = "0" if DEVICE == "cuda" else "1"  # before anything imports triton
os.environ.pop("PYTEST_ADDOPTS", None)  # some tests start a pytest of their own


@pytest.fixture(scope="session")
def ops():
    """Return `ops` in this process: on the GPU, or in Triton's own interpreter."""
    import ops

    return ops


@pytest.fixture(autouse=True)
def _gpu_memory_is_given_back():
    """The cases past 2^31 elements need what the tests beside them would keep in torch's cache."""
    yield
    torch.cuda.empty_cache()


_LONGEST = (
    "every_ascend_plan",
    "loses_a_node",
    "right_implementation",
    "ops_of_its_own",
    "catalogue_has",
)


# The ids of the tests that only `make test-slow` runs begin with one of these.
_SLOW = (
    "test_a_cluster_that_loses_a_node",
    "test_a_definition_is_a_spec",
    "test_kernelbench_solutions_share_the_references_weights",
    "test_the_command_grades_folders_and_resumes",
    "test_time_and_memory_are_limited",
    "test_a_solution_gets_its_verdict[half_precision]",
    "test_a_time_that_is_unsure_clears_no_commit",
    "test_more_memory_has_its_own_commit",
    "test_pytest_gives_the_same_verdict_across_its_processes",
    "test_a_right_program_passes",
    "test_the_commands_of_a_page_print_what_it_shows[port-a-model",
    "test_a_librarys_own_tests_become_cases",
    "test_a_large_call_is_judged_at_its_ends",
    "test_torchscript_and_higher_order_ops_work_under_the_tracer",
    "test_biased_samplers_are_found",
    "test_the_compiled_peer_is_timed",
    "test_every_ascend_plan_lowers",
    "test_the_gradients_kernels_lower_for_ascend",
    "test_each_failing_test_is_shown_its_own_cause",
    "test_what_a_check_found_is_tried_again",
    "test_a_traced_program_is_checked_and_timed",
    "test_it_runs_from_a_project_with_an_ops_of_its_own",
    "test_a_repro_runs_elsewhere_and_says_when_it_cannot[torch.empty_like",
    "test_the_schedules_of_large_shapes_are_right_on_small_ones[0-",
    "test_repro_fails_until_the_fault_is_fixed[faulty_torch-plan_cached",
    "test_repro_fails_until_the_fault_is_fixed[faulty_torch-caches_by_address",
    "test_repro_fails_until_the_fault_is_fixed[faulty_torch-wrong_now_and_then",
    "test_a_fault_is_shrunk_and_its_script_fails_until_it_is_fixed[layer_norm",
    "test_a_fault_is_shrunk_and_its_script_fails_until_it_is_fixed[attention",
    "test_a_fault_is_shrunk_and_its_script_fails_until_it_is_fixed[gather",
    "test_a_fault_is_shrunk_and_its_script_fails_until_it_is_fixed[top_k",
    "test_repro_fails_until_the_fault_is_fixed[faulty_torch-maximum_drops_nan",
    "test_repro_fails_until_the_fault_is_fixed[faulty_torch-asserts_on_dim",
    "test_findings_give_the_sizes_at_which_they_begin",
    "test_a_faulty_kernel_breaks_its_own_invariant[block_by_padding]",
    "test_right_implementation_passes[serial_sums]",
    "test_a_fault_and_a_slowdown_have_a_commit_each",
    "test_a_comparison_makes_its_missing_runs",
    "test_a_library_is_judged_on_what_it_registers",
    "test_a_failing_suite_shows_the_smallest_input",
    "test_the_commands_of_a_page_print_what_it_shows[benchmark]",
    "test_the_commands_of_a_page_print_what_it_shows[grade-generated",
    "test_flat_slabs_are_right[shape2-",
    "test_strips_are_right_whether_or_not_a_wait_ends[shape4-",
)


def pytest_collectstart():
    """Seed the examples that a test file makes when it is imported."""
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Seed each test and its fixtures, so that none depends on luck or on earlier tests."""
    torch.manual_seed(0)


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make test`; see `make test-slow`")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the slow tests, and run the longest first, so that two processes end together."""
    for item in items:
        if item.name.startswith(_SLOW):
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: not any(word in item.name for word in _LONGEST))


class Project:
    """An empty folder in which a user runs the command."""

    def __init__(self, folder):
        self.folder = folder

    def configure(self, text):
        (self.folder / "pyproject.toml").write_text(f"[tool.harness]\n{text}\n")

    def run(self, *args):
        """Run the command in this process, to spare an import of torch. Kernels run in workers."""
        done = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
        return SimpleNamespace(returncode=done.exit_code, stdout=done.stdout, stderr=done.stderr)

    def json(self, *args):
        done = self.run(*args, "--json")
        answer = json.loads(done.stdout)
        assert answer["exit_status"] == done.returncode
        return answer

    def check(self, impl, *args, vendor="cpu"):
        """Check values only. The invariants have tests of their own."""
        flags = ("--vendor", vendor, "--jobs", 1, "--no-invariants")
        return self.json("check", "--impl", impl, *flags, *args)

    def script(self, path, tries=None):
        """Run a repro script. With `tries`, it says "fixed" after so many calls, and not 100."""
        if tries:
            text = Path(path).read_text().replace("tries=100", f"tries={tries}")
            Path(path).write_text(text.replace("in range(99)", f"in range({tries - 1})"))
        return subprocess.run([sys.executable, path], capture_output=True, text=True)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    begin = Executor.__init__

    def mocked(self, *args, **kwargs):
        begin(self, *args, **kwargs)
        self.on_gpu, self.evidence = True, "measured"

    monkeypatch.setattr(Executor, "__init__", mocked)


def records_of(answer):
    lines = Path(answer["folder"], "records.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def kinds_of(answer):
    return {fault["kind"] for fault in answer["faults"]}


def golden(name):
    return json.loads((ROOT / "tests" / "golden" / f"{name}.json").read_text())


def outcomes(path, cases, vendor="cpu", emulate=False, timeout_s=30.0, **names):
    with Pool([Worker(Setup(tuple(resolve([str(path)])), vendor, emulate, names=names))]) as pool:
        for case in cases:
            yield pool.submit(ask_verdict, Judge(path.stem, case), timeout_s).result()
