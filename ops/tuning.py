"""Chooses the tuning table for a device, and revises it for `harness tune`.

The harness does the timing. It runs a case under `trying(TileTrial(index))` for each candidate
tile, asks for the `finalists`, checks and times those in full, and gives the times to `save`.

A "tile" here is a table's whole entry, which like a `triton.Config` includes the warps and other
options. The table's key is a kind of shape. A kind's fallbacks are the more general kinds, whose
entries apply if it has none of its own.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import re
import statistics
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import tile_sizes
from .geometry import RowGeometry
from .plans import LaunchPlan, allows, choose
from .targets import Target
from .tile_sizes import BUILT_IN, ShapeKind, Table, Tile, entry_for, non_default_fields

_MIN_SPEEDUP = 1.02  # A tile must be this much faster to replace another.
_MIN_NEW_ENTRY_SPEEDUP = 1.15  # If the whole table is tuned, a further entry must gain this much.
_MAX_SLOWDOWN = 1.01  # On no case may it be more than this much slower.

Fields = tuple[Any, ...]  # a `ShapeKind` or a `Tile` as a plain tuple, as the harness holds them
Times = Mapping[Fields, float | None]  # one case's time with each tile; None if it was wrong
TimedCase = tuple[Fields, Times]  # a case's kind, and its times


@dataclass(eq=False)
class TileTrial:
    """A request to run calls with one candidate tile. A call fills in the other fields.

    Attributes:
        index: Which of the `candidates` to use. The tile in the current table is 0.
        most_candidates: If given, only this many of the `candidates` are offered.
        kind: The kind of the call's shape.
        plans: The plan of each candidate, by its tile.
        table: The path of the device's tuning table.
    """

    index: int
    most_candidates: int | None = None
    kind: Fields = ()
    plans: dict[Fields, dict[str, Any]] = dataclasses.field(default_factory=dict)
    table: Path | None = None


trial: TileTrial | None = None  # set only inside `trying`


@contextlib.contextmanager
def trying(new_trial: TileTrial) -> Iterator[None]:
    """Make calls inside the block use the candidate tile that `new_trial` selects."""
    global trial
    trial = new_trial
    try:
        yield
    finally:
        trial = None


def plan_for(geometry: RowGeometry, target: Target, active_trial: TileTrial | None) -> LaunchPlan:
    """Return the plan for `geometry` from the device's table, or the plan that a trial selects.

    If a saved table gives a plan that the kernels cannot run, the built-in table is used instead.

    `geometry` gives the call's sizes and how its rows lie in memory, and `target` is the device. A
    trial is ignored on a device that uses no table, for which the kind is None.
    """
    path = _path(target)
    table = _table(path)
    kind, plan = choose(geometry, target, table)
    if table is not BUILT_IN and not allows(plan, geometry, target):
        table = BUILT_IN
        kind, plan = choose(geometry, target, table)
    if active_trial is None or kind is None:
        return plan
    offered = candidates(geometry, target, kind, table)
    plans = dict(itertools.islice(offered, active_trial.most_candidates))
    active_trial.kind, active_trial.table = tuple(kind), path
    active_trial.plans = {tuple(tile): dataclasses.asdict(plan) for tile, plan in plans.items()}
    return [*plans.values()][min(active_trial.index, len(plans) - 1)]


def candidates(
    geometry: RowGeometry, target: Target, kind: ShapeKind, table: Table
) -> Iterator[tuple[Tile, LaunchPlan]]:
    """Yield the tiles to try, with their plans: the current one, its neighbours, its fallbacks."""
    current, *fallbacks = dict.fromkeys(table[key] for key in kind.fallbacks() if key in table)
    seen_plans = set()
    for tile in dict.fromkeys([current, *_neighbours(current), *fallbacks]):
        plan = choose(geometry, target, {**table, kind: tile})[1]
        if allows(plan, geometry, target) and (tile in fallbacks or plan not in seen_plans):
            seen_plans.add(plan)
            yield tile, plan


def _neighbours(tile: Tile) -> Iterator[Tile]:
    """Yield the tiles that differ from `tile` by a factor of two in a size, or in one switch."""
    # These are fields of `Tile`, which explains each. "elements warps" scales both together.
    changes = ("elements", "warps", "elements warps", "lag", "fill", "rows", "depth")
    for names in map(str.split, changes):
        for factor in (2, 0.5):
            sizes = {name: getattr(tile, name) for name in names}
            scaled = tile._replace(**{name: type(n)(n * factor) for name, n in sizes.items()})
            if scaled.is_valid:
                yield scaled
    yield tile._replace(hints=not tile.hints)
    yield tile._replace(keeps=not tile.keeps)
    yield tile._replace(overlaps=bool(tile.lag) and not tile.overlaps)


def _slows_a_case(cases: Sequence[Times], tile: Fields, current: Fields | None, by: float) -> bool:
    """Return whether, on some case, `tile` takes over `by` times as long as `current`."""
    pairs = ((case.get(tile), case.get(current or ())) for case in cases)
    return any(new and old and new > by * old for new, old in pairs)


def _mean_time(cases: Sequence[Times], tile: Fields | None) -> float:
    """Return the geometric mean of a tile's times, or infinity if any case has none."""
    times = [case.get(tile or ()) or 0 for case in cases]
    return statistics.geometric_mean(times) if all(times) else float("inf")


def finalists(path: Path, kind: Fields, cases: Sequence[Times]) -> list[Fields]:
    """Return the tiles that are worth checking and timing in full.

    `path` is the table's file, and `cases` has the times of each case of `kind`. The finalists are
    the current tile, the two fastest that beat it, and any fallback that is nearly as fast, since
    that may make the current entry needless.
    """
    table, time_of = _table(path), functools.partial(_mean_time, cases)
    current, *fallbacks = (tuple(table[k]) for k in ShapeKind(*kind).fallbacks() if k in table)
    faster = [
        tile
        for tile in cases[0]
        if time_of(tile) * _MIN_SPEEDUP < time_of(current)
        and not _slows_a_case(cases, tile, current, _MIN_SPEEDUP)
    ]
    close = [tile for tile in fallbacks if time_of(tile) < _MIN_SPEEDUP**2 * time_of(current)]
    return [*dict.fromkeys([current, *sorted(faster, key=time_of)[:2], *close])]


def _specificity(kind: ShapeKind) -> int:
    """Return a number that is larger for a more specific kind."""
    return len([*kind.fallbacks()])


def revised(
    table: Table, timed: Sequence[TimedCase], prunes: bool
) -> tuple[Table, dict[ShapeKind, float]]:
    """Return `table` with each kind's fastest tile if that gains enough, and each kind's speedup.

    A tile that slows one of its kind's cases is passed over, whatever it gains on the others.
    With `prunes`, also drop each entry that is hardly faster than its fallback, or whose kinds all
    have more specific entries now. That is only safe if the cases cover the whole table.
    """
    cases = collections.defaultdict(list)
    for fields, times in timed:
        cases[ShapeKind(*fields)].append(times)

    def time_of(kind: ShapeKind, tile: Tile | None) -> float:
        return _mean_time(cases[kind], tile)

    def tile_for(kind: ShapeKind, tiles: Table) -> Tile | None:
        return tiles[entry] if (entry := entry_for(kind, tiles)) else None

    def time_under(kind: ShapeKind, tiles: Table) -> float:
        return time_of(kind, tile_for(kind, tiles))

    new_table = dict(table)
    for kind in sorted(cases, key=_specificity):
        harmless = (
            Tile._make(tile)
            for tile in cases[kind][0]
            if not _slows_a_case(cases[kind], tile, tile_for(kind, table), _MAX_SLOWDOWN)
        )
        best = min(harmless, key=functools.partial(time_of, kind), default=None)
        if best and time_under(kind, new_table) > _MIN_SPEEDUP * time_of(kind, best):
            new_table[kind] = best
    for entry in sorted(new_table, key=_specificity, reverse=True) if prunes else ():
        without_entry = {kind: tile for kind, tile in new_table.items() if kind != entry}
        served_kinds = [kind for kind in cases if entry_for(kind, new_table) == entry]
        least_gain = _MIN_SPEEDUP if entry in table else _MIN_NEW_ENTRY_SPEEDUP
        is_needless = all(
            time_under(k, without_entry) < least_gain * time_under(k, new_table)
            and not _slows_a_case(
                cases[k], tile_for(k, without_entry) or (), tile_for(k, table), _MAX_SLOWDOWN
            )
            for k in served_kinds
        )
        # An entry that has served no case, before or now, may be for another device.
        is_tested = served_kinds or any(entry_for(kind, table) == entry for kind in cases)
        if is_tested and is_needless and entry_for(entry, without_entry):
            new_table = without_entry
    gains = {kind: time_under(kind, table) / time_under(kind, new_table) for kind in cases}
    return new_table, {kind: gain if gain < float("inf") else 1.0 for kind, gain in gains.items()}


def save(path: Path, timed: Sequence[TimedCase], prunes: bool) -> list[dict[str, Any]]:
    """Revise the table at `path`, and return a row for each kind that was timed.

    A row has the kind, its tile, its speedup as "gain", and the kind in words as "problem". The new
    table applies to processes that start later.
    """
    table, gains = revised(_table(path), timed, prunes)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(tile_sizes.to_json(table))
    draft.replace(path)
    return [
        {
            "kind": kind._asdict(),
            "tile": table[entry]._asdict(),
            "gain": gain,
            "problem": ", ".join(
                f"{name}={value}" for name, value in non_default_fields(kind).items()
            ),
        }
        for kind, gain in gains.items()
        if (entry := entry_for(kind, table))
    ]


def _path(target: Target) -> Path:
    """Return where the saved table for `target` is, or would be."""
    folders = os.environ.get("TRITON_OP_HARNESS_PLANS"), os.environ.get("XDG_CACHE_HOME")
    return _path_in(*folders, f"{target.name} {target.cores}")


@functools.lru_cache(maxsize=64)
def _path_in(folder: str | None, cache: str | None, device_name: str) -> Path:
    default_folder = Path(cache or Path.home() / ".cache", "triton-op-harness", "plans")
    return Path(folder or default_folder, re.sub(r"\W+", "-", device_name) + ".json")


@functools.lru_cache(maxsize=64)
def _table(path: Path) -> Table:
    """Return the table saved at `path`, with the built-in tiles for the kinds that it lacks."""
    try:
        saved = tile_sizes.read(path)
    except FileNotFoundError:
        return BUILT_IN
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        warnings.warn(f"ops ignores the tuned plans in {path}: {error}", stacklevel=2)
        return BUILT_IN
    return {kind: tile for kind, tile in BUILT_IN.items() if not entry_for(kind, saved)} | {**saved}
