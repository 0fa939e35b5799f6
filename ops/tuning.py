"""Plans that `harness tune` has found for a card, and the plans that it tries.

A table is a JSON file for one kind of card. Problems that are alike share an entry.
"""

import contextlib
import dataclasses
import functools
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .integers import next_power_of_2
from .plans import Plan, Problem, allows, choose, neighbours
from .targets import Target

FORMAT = 1


@dataclass(eq=False)
class Trial:
    """Calls under it use the plan at `index` in `neighbours`, and note here what they met."""

    index: int
    key: str = ""
    plans: tuple[dict[str, Any], ...] = ()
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
    if tried is None:
        tuned = table.get(_key(problem)) if (table := _table(_path(target))) else None
        return tuned if tuned and allows(tuned, problem, target) else choose(problem, target)
    plans = neighbours(problem, target)
    tried.key, tried.table = _key(problem), _path(target)
    tried.plans = tuple(map(dataclasses.asdict, plans))
    return plans[min(tried.index, len(plans) - 1)]


def _key(problem: Problem) -> str:
    """Stored tables hold these words, so they stay as they are."""
    words = {
        "across": problem.outer_dim,
        "dense": problem.dense and not problem.outer_dim,
        "strided": not (problem.dense or problem.outer_dim),
        "turned": problem.channels_last,
        "mixed": problem.mixed and not problem.channels_last,
        "ragged": problem.ragged,
        "gapless": problem.is_one_run,
        problem.alignment: bool(problem.alignment),
    }
    kind = " ".join(word for word, holds in words.items() if holds)
    family = "product" if problem.multiplies else problem.family
    sizes = (min(problem.rows, 2048), min(problem.inner, 64), problem.length)
    rows, inner, length = map(next_power_of_2, sizes)
    return (
        f"{family} {kind} bytes={problem.element_bytes}"
        f"/{problem.accumulator_bytes} rows={rows} inner={inner} length={length}"
    )


def _path(target: Target) -> Path:
    folders = os.environ.get("TRITON_OP_HARNESS_PLANS"), os.environ.get("XDG_CACHE_HOME")
    return _path_in(*folders, f"{target.name} {target.cores}")


@functools.lru_cache(maxsize=64)
def _path_in(folder: str | None, cache: str | None, card: str) -> Path:
    usual = Path(cache or Path.home() / ".cache", "triton-op-harness", "plans")
    return Path(folder or usual, re.sub(r"\W+", "-", card) + ".json")


def _read(path: Path) -> dict[str, Plan]:
    try:
        stored = json.loads(path.read_text("utf-8-sig"))
        if stored["format"] != FORMAT:
            raise ValueError(f"it has format {stored['format']}, not {FORMAT}")
        plans = {key: Plan(**fields) for key, fields in stored["plans"].items()}
        if not all(isinstance(n, int) for p in plans.values() for n in dataclasses.astuple(p)):
            raise ValueError("a plan holds something other than whole numbers")
        return plans
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        warnings.warn(f"ops ignores the tuned plans in {path}: {error}", stacklevel=2)
        return {}


_table = functools.cache(_read)


def save(path: Path, found: Mapping[str, Mapping[str, Any]]) -> None:
    """Add to the table at `path`. Processes that start later use it."""
    plans = {**{key: dataclasses.asdict(plan) for key, plan in _read(path).items()}, **found}
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps({"format": FORMAT, "plans": plans}, indent=1) + "\n")
    draft.replace(path)
