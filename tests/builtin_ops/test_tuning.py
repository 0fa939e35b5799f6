"""The table of tiles, and how `harness tune` makes it again."""

import contextlib
import json
import math
import random
import sys
from types import SimpleNamespace

import pytest
import torch

from harness.frontends.loading import load_specs
from harness.judging.prepared_case import META, PreparedCase
from harness.judging.timing.plans import Candidates, TileTimes, try_plans
from harness.runs.stages import tune
from harness.runs.workloads import workload


@pytest.fixture
def internals(ops):
    names = ("geometry", "plans", "targets", "tuning", "rowwise", "tile_sizes", "launch")
    return SimpleNamespace(**{name: sys.modules[f"ops.{name}"] for name in names})


@pytest.fixture
def planned(ops, internals, monkeypatch):
    """Return a function that plans a call for an H100, and gives its kind and its loads' width."""

    def recording_plan_for(geometry, *others):
        widths.append(geometry.vector)
        return plan_for(geometry, *others)

    def kind_and_width(function, *arguments):
        with internals.tuning.trying(trial := internals.tuning.TileTrial(0, 3)):
            function(*arguments)
        assert len(trial.plans) in (0, 3)
        return trial.kind and (internals.tile_sizes.ShapeKind(*trial.kind), widths[-1])

    widths, plan_for = [], internals.tuning.plan_for
    gpu = internals.targets.Target("nvidia", 132, nvidia=True, has_gather=True)
    monkeypatch.setattr(internals.tuning, "plan_for", recording_plan_for)
    monkeypatch.setattr(internals.rowwise, "target_of", lambda device: gpu)
    monkeypatch.setattr(internals.launch.Build, "through_triton", lambda *_: None)
    # This lets a meta tensor reach the planner.
    monkeypatch.setattr("ops.registered.needs_dispatcher", lambda *_: False)
    return kind_and_width


@pytest.fixture
def tuned(ops, planned):
    """Return the kind and the width of loads of each built-in case of `harness tune`."""
    specs, found = load_specs(), set()
    for case in workload.from_file(tune.CASES, specs, ()).counts:
        prepared = PreparedCase(specs[case.op], case, SimpleNamespace(device=META))
        found.add(planned(prepared.bind(getattr(ops, case.op), prepared.tensors(META))))
        assert () not in found, f"{case.id} takes no tile"
    return found


def test_most_shapes_over_a_middle_dim_have_a_tuning_case_like_them(ops, planned, tuned):
    """Tuning may give a kind a tile that is slow at any width of loads that it does not time."""
    draw, drawn = random.Random(0), []
    backward = lambda x, dim: ops.log_softmax_backward(x, x, dim, x.dtype)  # noqa: E731
    for function in (ops.log_softmax, backward, ops.logsumexp, ops.prod_dim) * 200:
        length, inner = (round(2 ** draw.uniform(1, 12)) for _ in range(2))
        dtype = draw.choice((torch.bfloat16, torch.float32))
        x = torch.empty(2**25 // (length * inner), length, inner, dtype=dtype, device=META)
        drawn.append(planned(function, x, 1))
    is_covered = [found in tuned for found in drawn if found]
    assert sum(is_covered) > 0.95 * len(is_covered) > 300


def test_the_shipped_table_is_as_tuning_writes_it_and_each_entry_has_a_case(internals, tuned):
    tiles = internals.tile_sizes
    with open(tiles.__file__.replace("tile_sizes.py", "tiles.json")) as file:
        assert file.read() == tiles.to_json(tiles.BUILT_IN)
    reached = {tiles.entry_for(kind, tiles.BUILT_IN) for kind, _ in tuned}
    # These entries serve rows that would be packed, on a Triton that has no `tl.gather`.
    unpacked = {kind[:5] for kind in set(tiles.BUILT_IN) - reached}
    assert unpacked <= {("last dim", "short", "odd", False, False)}


def test_a_saved_table_is_used_and_a_bad_one_is_not(internals, monkeypatch, tmp_path):
    tuning, target = internals.tuning, internals.targets.Target("gpu", 8)
    geometry = internals.geometry.RowGeometry("normalise", 64, 64, 1000, 4, 4, False, True, False)
    monkeypatch.setenv("TRITON_OP_HARNESS_PLANS", str(tmp_path))
    built_in = tuning.plan_for(geometry, target, trial := tuning.TileTrial(0))

    def loaded():
        tuning._table.cache_clear()
        return tuning.plan_for(geometry, target, None)

    *_, fastest = trial.plans
    times = dict.fromkeys(trial.plans, 10.0) | {fastest: 5.0}
    (row,) = tuning.save(trial.table, [(trial.kind, times)], False)
    assert row["gain"] == pytest.approx(2)
    assert loaded() == internals.plans.LaunchPlan(**trial.plans[fastest]) != built_in
    odd = {"kind": row["kind"], "tile": {"elements": 1000, "warps": 4}}
    misspelt = {"kind": row["kind"] | {"layout": "lastdim"}, "tile": row["tile"]}
    for text, cause in (
        ("{", "Expecting"),
        ('{"format": 2, "tiles": []}', "`harness tune` writes 3"),
        (json.dumps({"format": 3, "tiles": [odd]}), "no kernel takes Tile"),
        (json.dumps({"format": 3, "tiles": [misspelt]}), "no kernel takes ShapeKind"),
    ):
        trial.table.write_text(text)
        with pytest.warns(UserWarning, match=f"ignores the tuned plans.*{cause}"):
            assert loaded() == built_in
    tuning._table.cache_clear()


@pytest.mark.parametrize(("wrong", "judged"), [({1}, 2), ({0, 1}, 3)])
def test_a_wrong_plan_gets_no_time_and_others_are_judged_if_no_finalist_is_right(
    internals, wrong, judged
):
    from judging.test_timing import SPEC, FunctionUnderTest, MockGpu

    def function(x, dim):
        trial = internals.tuning.trial
        trial.kind, trial.plans = ("k",), {(n,): {} for n in range(4)}
        if trial.index == 3:
            raise RuntimeError("out of shared memory")
        return torch.log_softmax(x, dim) + (trial.index in wrong)

    case = Candidates(
        FunctionUnderTest(SPEC, function, MockGpu()), internals.tuning, SPEC.case((64, 512))
    )
    (tried,) = try_plans([case], SimpleNamespace(finalists=lambda *_: [(0,), (1,)]))
    assert [time is None for time in tried.brief.values()] == [False, False, False, True]
    assert [time is None for time in tried.judged.values()] == [n in wrong for n in range(judged)]


def test_tuning_goes_on_after_a_stop_and_writes_a_whole_table(
    internals, monkeypatch, project, as_if_on_a_gpu
):
    """The workers are a stand-in, whose time for a tile is least at 16 warps."""
    tiles, tuning, table = internals.tile_sizes, internals.tuning, project.folder / "gpu-8.json"
    monkeypatch.setenv("TRITON_OP_HARNESS_PLANS", str(project.folder))
    target, timed = internals.targets.Target("gpu", 8), []

    def trial_of(case):
        rows, length = case.shape
        geometry = internals.geometry.RowGeometry(
            "normalise", rows, rows, length, 4, 4, False, True, False
        )
        tuning.plan_for(geometry, target, trial := tuning.TileTrial(0))
        return trial

    def ask(request, timeout_s=0):
        if isinstance(request, tune.FindKind):
            return trial_of(request.case).kind, trial_of(request.case).table
        if isinstance(request, tune.SavePlans):
            return tuning.save(request.path, request.timed, request.prunes)
        if isinstance(request, tune.TryPlans):
            timed.append(request.cases[0].shape)
            plans = trial_of(request.cases[0]).plans
            times = {tile: 10 + abs(math.log2(tiles.Tile(*tile).warps) - 4) for tile in plans}
            return [TileTimes(plans, times, times)]

    def each(work, items):
        return ((item, work(pool, item)) for item in items)

    def submit(work, item):
        return SimpleNamespace(result=lambda: work(pool, item))

    pool = SimpleNamespace(ask=ask, each=each, submit=submit)
    monkeypatch.setattr(tune.Executor, "pool", lambda *_: contextlib.nullcontext(pool))
    chosen = ("--vendor", "cpu", "--op", "log_softmax", "--dtype", "fp32", "--jobs", 1)
    command = ("tune", *chosen, "--shape", "64x1024", "--shape", "64x64", "--seconds", 0)
    while (answer := project.json(*command))["remaining"]:
        assert not table.exists()
        assert len(timed) == answer["remaining"] == 1
    assert timed == [(64, 1024), (64, 64)]
    for row in answer["plans"]:
        kind = tiles.ShapeKind(**row["kind"])
        before = tiles.BUILT_IN[tiles.entry_for(kind, tiles.BUILT_IN)]
        assert tiles.read(table)[kind].warps == 2 * before.warps == row["tile"]["warps"]
    assert tiles.read(table).keys() >= tiles.BUILT_IN.keys()
    assert not list(project.folder.rglob("tuning-*"))
    tuning._table.cache_clear()


def test_a_function_with_no_tiles_has_none_to_try(internals):
    from judging.test_timing import SPEC, FunctionUnderTest, MockGpu

    untiled = FunctionUnderTest(SPEC, torch.log_softmax, MockGpu())
    case = Candidates(untiled, internals.tuning, SPEC.case((4, 8)))
    assert try_plans([case], internals.tuning) == []


def test_the_finalists_may_gain_on_every_case_or_make_an_entry_needless(internals, monkeypatch):
    current, fallback, *others = (internals.tile_sizes.Tile(2**n, 1) for n in range(5, 12))
    root = internals.tile_sizes.ShapeKind("last dim", family="reduce")
    kind = root._replace(bytes=2)
    monkeypatch.setattr(internals.tuning, "_table", lambda path: {kind: current, root: fallback})
    first = {current: 10, fallback: 10.3} | dict(zip(others, (9, 5, 8, 7, 9.9), strict=True))
    cases = [first, first | {others[1]: None}]
    assert internals.tuning.finalists(None, kind, cases) == [
        current,
        others[3],
        others[2],
        fallback,
    ]
    assert internals.tuning.finalists(
        None, kind, [{current: 10, fallback: 11, others[0]: 9.9}]
    ) == [current]


@pytest.mark.parametrize("prunes", [False, True])
def test_an_entry_is_right_on_every_case_and_gains_enough(internals, prunes):
    a, b, c = (internals.tile_sizes.Tile(1024, warps) for warps in (1, 2, 4))
    root = internals.tile_sizes.ShapeKind("last dim", family="reduce")
    new, near, idle, useful, mixed, slight = (root._replace(cols=2**n) for n in range(6))
    timed = [
        (new, {a: 10, b: 5, c: 8}),
        (new, {a: 10, b: None, c: 8}),
        (near, {a: 10, b: 9.9}),
        (idle, {b: 9.95, a: 10}),
        (useful, {b: 9, a: 10}),
        (mixed, {a: 10, b: 5}),
        (mixed, {a: 10, b: 10.5}),
        (slight, {a: 10, b: 9}),
    ]
    table, gains = internals.tuning.revised({root: a, idle: b, useful: b}, timed, prunes)
    assert table == {root: a, new: c, useful: b} | ({} if prunes else {idle: b, slight: b})
    expected = {new: 1.25, near: 1, idle: 1, useful: 1, mixed: 1, slight: 10 / 9}
    assert gains == pytest.approx(expected | ({slight: 1, idle: 0.995} if prunes else {}))


def test_an_entry_goes_once_its_only_kind_has_a_better_one(internals):
    a, b, c = (internals.tile_sizes.Tile(1024, warps) for warps in (1, 2, 4))
    root = internals.tile_sizes.ShapeKind("last dim", family="reduce")
    shadowed, untimed = root._replace(bytes=2), root._replace(bytes=4)
    kind = shadowed._replace(cols=8)
    timed = [(kind, {a: 20, b: 10, c: 5})]
    table, _ = internals.tuning.revised({root: a, shadowed: b, untimed: b}, timed, prunes=True)
    assert table == {root: a, kind: c, untimed: b}
