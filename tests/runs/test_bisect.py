"""`harness bisect`, on a repository with planted commits."""

import itertools
import subprocess
from pathlib import Path

import pytest
from msgspec.structs import replace
from nights import store_night

from harness.judging.timing.measure import Timing
from harness.model.header import Version
from harness.model.settings import Settings
from harness.runs.planning.plan import quietly
from harness.runs.regression import track
from harness.runs.regression.culprits import Culprit, save
from harness.runs.regression.reviews import reviews_in
from harness.runs.regression.search import CommitSearch
from harness.runs.regression.verdicts import CaseVerdict
from harness.runs.stages.bisect import Bisection
from harness.runs.stages.sweep import Sweep
from harness.store.folder import Run, RunWriter

KERNELS = """import time
from kernels.knobs import PAUSE, WRONG
def log_softmax(x, dim):
    return x.log_softmax(dim) + WRONG
def prod(x, **kwargs):
    time.sleep(PAUSE)
    return x.prod(**kwargs)
"""
NIGHT = (
    *("nightly", "--vendor", "cpu", "--jobs", 1, "--impl", "kernels", "--dtype", "fp32"),
    *("--op", "log_softmax,prod", "--shape", "2x3", "--store", "../results"),
)
BISECT = ("bisect", "--store", "../results")


def git(*args):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    return subprocess.run(
        ["git", *identity, *args], check=True, capture_output=True, text=True
    ).stdout.strip()


@pytest.fixture
def commit(project, monkeypatch):
    (package := project.folder / "repo" / "kernels").mkdir(parents=True)
    (package / "__init__.py").write_text(KERNELS)
    (package.parent / ".gitignore").write_text("__pycache__")
    monkeypatch.chdir(package.parent)
    git("init")

    def made(subject, pause=0.02, wrong=0):
        (package / "knobs.py").write_text(f"PAUSE, WRONG = {pause}, {wrong}  # {subject}")
        git("add", ".")
        git("commit", "-m", subject)
        return git("rev-parse", "HEAD")

    return made


def test_a_fault_and_a_slowdown_have_a_commit_each(project, commit, as_if_on_a_gpu):
    commit("first")
    assert project.json(*NIGHT)["exit_status"] == 0
    commit("does not import", wrong="(")
    commit("imports again")
    fault = commit("<b>wrong</b>", wrong=1)
    slow = commit("slow", 0.1, 1)
    commit("unrelated", 0.1, 1)
    (project.folder / "repo" / "notes.txt").write_text("not committed")
    before = (git("status", "--porcelain"), git("reflog"), git("worktree", "list"))
    answer = project.json(*NIGHT, "--bisect")
    assert answer["exit_status"] == 1
    blamed = {
        culprit["commit"]: {case.split("/")[0] for case in culprit["cases"]}
        for culprit in answer["culprits"]
    }
    assert blamed == {fault: {"log_softmax"}, slow: {"prod"}}
    page = (project.folder / "results" / "report" / "index.html").read_text()
    assert f"{fault[:10]} (&lt;b&gt;wrong&lt;/b&gt;) made" in page
    assert before == (git("status", "--porcelain"), git("reflog"), git("worktree", "list"))


@pytest.mark.parametrize("always", [False, True])
def test_a_time_that_is_unsure_clears_no_commit(
    project, commit, as_if_on_a_gpu, monkeypatch, always
):
    commit("first")
    project.json(*NIGHT)
    slow = commit("slow", 0.1)
    commit("unrelated", 0.1)
    assert project.json(*NIGHT)["exit_status"] == 1
    judge, tries = Bisection._judge, itertools.count()

    def on_a_busy_gpu(*args):
        with monkeypatch.context() as noise:
            if always or next(tries) == 1:
                noise.setattr(
                    track, "judge_change", lambda *_: (CaseVerdict.UNSURE, "they scatter")
                )
            return judge(*args)

    monkeypatch.setattr(Bisection, "_judge", on_a_busy_gpu)
    answer = project.json(*BISECT, "--op=prod")
    assert [culprit["commit"] for culprit in answer["culprits"]] == ([] if always else [slow])
    assert ["unsure in 3" in culprit["reason"] for culprit in answer["not_found"]] == [
        True
    ] * always


def test_a_slowdown_is_not_blamed_for_a_later_fault(project, commit, as_if_on_a_gpu, monkeypatch):
    commit("first")
    project.json(*NIGHT)
    commit("right")
    fault = commit("wrong", wrong=1)
    project.json(*NIGHT)
    monkeypatch.setattr(track, "judge_change", lambda *_: (CaseVerdict.SLOWER, ""))
    culprits = project.json(*BISECT, "--op=log_softmax")["culprits"]
    assert [culprit["commit"] for culprit in culprits] == [fault]


def test_more_memory_has_its_own_commit(project, commit, as_if_on_a_gpu, monkeypatch):
    def profiled(sweep, worker, name, case, timing):
        (path,) = (impl.path for impl in sweep._job.plan.implementations if impl.name == name)
        extra_bytes = 10**8 * ("SCRATCH" in Path(path, "knobs.py").read_text())
        return Timing(timing.outcome, timing.figures | {"extra_bytes": extra_bytes})

    monkeypatch.setattr(Sweep, "_profiled", profiled)
    monkeypatch.setattr(track, "judge_change", lambda *_: (CaseVerdict.SAME, ""))
    commit("first")
    project.json(*NIGHT)
    commit("harmless")
    heavier = commit("heavier", wrong="0  # SCRATCH")
    commit("unrelated", wrong="0  # SCRATCH")
    assert project.json(*NIGHT)["exit_status"] == 1
    (culprit,) = project.json(*BISECT, "--op=prod")["culprits"]
    assert (culprit["commit"], culprit["verdict"]) == (heavier, "more memory")
    assert culprit["what_changed"] == "extra memory 0 B to 100 MB"


def test_a_skipped_commit_is_named_and_a_shallow_clone_refused(project, commit, monkeypatch):
    commit("first")
    project.json(*NIGHT)
    assert project.json(*BISECT)["culprits"] == []
    broken, fault = commit("does not import", wrong="("), commit("wrong", wrong=1)
    project.json(*NIGHT)
    (culprit,) = project.json(*BISECT)["culprits"]
    assert (culprit["commit"], culprit["subject"], culprit["or_skipped"]) == (
        fault,
        "wrong",
        [broken],
    )

    (repo := project.folder / "repo").rename(project.folder / "whole")
    git("clone", "--depth=1", (project.folder / "whole").as_uri(), str(repo))
    monkeypatch.chdir(repo)
    assert "the clone is shallow" in project.json(*BISECT)["error"]
    (repo / ".git").rename(project.folder / "gone")
    assert "has no git history" in project.json(*BISECT)["error"]


@pytest.mark.parametrize("culprits", [{"c"}, {"x"}, {"merge"}, {"a", "d"}])
def test_the_search_follows_merges_and_finds_a_second_slowdown_of_one_case(culprits):
    parents = {
        "a": ["good"],
        "c": ["a"],
        "x": ["a"],
        "y": ["x"],
        "merge": ["c", "y"],
        "d": ["merge"],
        "e": ["d"],
    }

    def holds(commit):
        return ({commit} & culprits).union(*map(holds, parents.get(commit, ())))

    def is_worse(base, commit, cases):
        return dict.fromkeys(cases, len(holds(commit)) > len(holds(base)))

    answers = CommitSearch(parents, is_worse).culprits("good", "e", {"case"})
    assert {first_bad.commit for first_bad, _ in answers} == culprits


def test_a_slowdown_on_changing_shapes_is_said_not_to_be_searched(project, commit):
    for day, builds in enumerate((4, 25)):
        version = Version(str(Path("kernels").resolve()), commit(f"{builds} builds"))
        figures = {"builds": builds, "aten_changing_host_us": 8.0}
        header = {"implementations": {"ops": version}, "vendor": "cpu"}
        run = store_night(project.folder / "results", day, more=figures)
        run = Run(run.folder, replace(run.header, **header))
        RunWriter(run).close()
    (entry,) = Bisection(run, "ops", Settings()).culprits(quietly)
    assert (entry.commit, entry.reason) == (None, "bisection does not time changing shapes")


def test_the_report_keeps_both_commits_of_a_slowdown_after_a_failed_search(tmp_path):
    store_night(tmp_path, 0)
    run = store_night(tmp_path, 1, us=70.0)
    cases = ("prod/float32/1/normal",)
    blank = Culprit(impl="ops", commit=None, verdict=CaseVerdict.SLOWER, cases=cases)
    save(run, [replace(blank, commit="outdated")])
    save(run, [replace(blank, commit="first"), replace(blank, commit="second")])
    save(run, [replace(blank, reason="the GPU was busy")])
    store_night(tmp_path, 2, us=70.0)
    (review,) = reviews_in(tmp_path, [])
    assert [culprit["commit"] for culprit in review.culprits] == ["first", "second"]
    assert review.rows[0]["bisected_commit"] == "first"
