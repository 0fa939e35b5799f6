"""The table of tiles that is in force on a card, and how `harness tune` makes it again."""

import collections
import contextlib
import dataclasses
import functools
import os
import re
import statistics
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import tile_sizes
from .plans import Plan, Problem, allows, choose
from .targets import Target
from .tile_sizes import BUILT_IN, Kind, Table, Tile, entry_for, fields_of

_LEAST_GAIN = 1.02

Times = Mapping[tuple[Any, ...], float | None]  # by a tile's fields; a wrong one has none
Timed = tuple[tuple[Any, ...], Times]  # of a case, after the fields of its kind


@dataclass(eq=False)
class Trial:
    """Calls under it use the candidate at `index`, and note here what they met."""

    index: int
    kind: tuple[Any, ...] = ()
    plans: dict[tuple[Any, ...], dict[str, Any]] = dataclasses.field(default_factory=dict)
    table: Path | None = None


trial: Trial | None = None


@contextlib.contextmanager
def trying(which: Trial) -> Iterator[None]:
    global trial
    trial = which
    try:
        yield
    finally:
        trial = None


def plan_for(problem: Problem, target: Target, tried: Trial | None) -> Plan:
    kind, plan = choose(problem, target, table := _table(path := _path(target)))
    if table is not BUILT_IN and not allows(plan, problem, target):
        kind, plan = choose(problem, target, table := BUILT_IN)
    if tried is None or kind is None:
        return plan
    plans = candidates(problem, target, kind, table)
    tried.kind, tried.table = tuple(kind), path
    tried.plans = {tuple(tile): dataclasses.asdict(plan) for tile, plan in plans.items()}
    return [*plans.values()][min(tried.index, len(plans) - 1)]


def candidates(problem: Problem, target: Target, kind: Kind, table: Table) -> dict[Tile, Plan]:
    """The tile in force, those that it would fall back on, and its neighbours."""
    listed = [table[each] for each in kind.fallbacks() if each in table]
    plans: dict[Tile, Plan] = {}
    for tile in (*listed, *_neighbours(listed[0])):
        plan = choose(problem, target, {**table, kind: tile})[1]
        if allows(plan, problem, target) and (tile in listed or plan not in plans.values()):
            plans[tile] = plan
    return plans


def _neighbours(tile: Tile) -> Iterator[Tile]:
    """Those that differ by a factor of two in a size or two, or in a switch."""
    yield tile._replace(hints=not tile.hints)
    yield tile._replace(keeps=not tile.keeps)
    yield tile._replace(overlaps=bool(tile.lag) and not tile.overlaps)
    changes = ("warps", "elements", "elements warps", "rows", "depth", "fill", "lag")
    for names in map(str.split, changes):
        for factor in (2, 0.5):
            sizes = {name: getattr(tile, name) for name in names}
            scaled = tile._replace(**{name: type(n)(n * factor) for name, n in sizes.items()})
            if scaled.is_valid:
                yield scaled


def _mean_time(cases: Sequence[Times], tile: tuple[Any, ...] | None) -> float:
    times = [each.get(tile or ()) or 0 for each in cases]
    return statistics.geometric_mean(times) if all(times) else float("inf")


def finalists(path: Path, kind: tuple[Any, ...], cases: Sequence[Times]) -> list[tuple[Any, ...]]:
    """The tile in force, two that may gain enough on it, and those that may make it needless."""
    table, time_of = _table(path), functools.partial(_mean_time, cases)
    in_force, *fallbacks = (tuple(table[k]) for k in Kind(*kind).fallbacks() if k in table)
    faster = [tile for tile in cases[0] if time_of(tile) * _LEAST_GAIN < time_of(in_force)]
    close = [tile for tile in fallbacks if time_of(tile) < _LEAST_GAIN**2 * time_of(in_force)]
    return [*dict.fromkeys([in_force, *sorted(faster, key=time_of)[:2], *close])]


def _particularity(kind: Kind) -> int:
    return len([*kind.fallbacks()])


def revised(table: Table, timed: Sequence[Timed], prunes: bool) -> tuple[Table, dict[Kind, float]]:
    """With each kind's best tile, if that gains enough; and the gains.

    If the cases cover the table, it `prunes` the entries that gain too little on all of them.
    """
    cases = collections.defaultdict(list)
    for fields, times in timed:
        cases[Kind(*fields)].append(times)

    def time_of(kind: Kind, tile: Tile | None) -> float:
        return _mean_time(cases[kind], tile)

    def time_under(kind: Kind, tiles: Table) -> float:
        return time_of(kind, tiles[entry] if (entry := entry_for(kind, tiles)) else None)

    found, gains = dict(table), {}
    for kind in sorted(cases, key=_particularity):
        best = min(map(Tile._make, cases[kind][0]), key=functools.partial(time_of, kind))
        if time_under(kind, found) > _LEAST_GAIN * time_of(kind, best):
            found[kind] = best
        gain = time_under(kind, table) / time_under(kind, found)
        gains[kind] = gain if gain < float("inf") else 1.0
    for entry in sorted(found, key=_particularity, reverse=True) if prunes else ():
        rest = {kind: tile for kind, tile in found.items() if kind != entry}
        served = [kind for kind in cases if entry_for(kind, found) == entry]
        idle = all(time_under(k, rest) < _LEAST_GAIN * time_under(k, found) for k in served)
        if served and idle and entry_for(entry, rest):
            found = rest
    return found, gains


def save(path: Path, timed: Sequence[Timed], prunes: bool) -> list[dict[str, Any]]:
    """Revise the table at `path`, for processes that start later. It tells of each kind."""
    table, gains = revised(_table(path), timed, prunes)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(tile_sizes.text_of(table))
    draft.replace(path)
    return [
        {"kind": kind._asdict(), "tile": table[entry]._asdict(), "gain": gain}
        | {"problem": ", ".join(f"{name}={n}" for name, n in fields_of(kind).items())}
        for kind, gain in gains.items()
        if (entry := entry_for(kind, table))
    ]


def _path(target: Target) -> Path:
    folders = os.environ.get("TRITON_OP_HARNESS_PLANS"), os.environ.get("XDG_CACHE_HOME")
    return _path_in(*folders, f"{target.name} {target.cores}")


@functools.lru_cache(maxsize=64)
def _path_in(folder: str | None, cache: str | None, card: str) -> Path:
    usual = Path(cache or Path.home() / ".cache", "triton-op-harness", "plans")
    return Path(folder or usual, re.sub(r"\W+", "-", card) + ".json")


@functools.lru_cache(maxsize=64)
def _table(path: Path) -> Table:
    try:
        own = tile_sizes.read(path)
    except FileNotFoundError:
        return BUILT_IN
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        warnings.warn(f"ops ignores the tuned plans in {path}: {error}", stacklevel=2)
        return BUILT_IN
    return {kind: tile for kind, tile in BUILT_IN.items() if not entry_for(kind, own)} | {**own}
