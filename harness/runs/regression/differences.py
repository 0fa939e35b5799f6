"""What differs between two timings of one case, with the likeliest cause of their gap first.

Only recorded facts are listed. They are grouped by kernel, and the kernel whose time moved furthest
in the direction of the whole comes first. Within a kernel, the facts that are costly by themselves,
such as spills, come before the settings that may have led to them.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from reports.groups import abbreviated_list
from reports.kernels import bytes_text, grid_text

from ...model.faults import Flag
from ...model.kernels import CompiledCode, LaunchedKernel, SpeedLimit
from ...model.record import Record
from .memory import is_markedly_more

_MOST_FACTS = 8
_MOST_CONSTANTS = 4
_NOTABLE_FACTOR = 1.2  # for registers and instructions, which change a little with any edit
# Host time is mentioned only if it has grown by both this factor and this margin.
_HOST_FACTOR, _HOST_MARGIN_US = 2.0, 10.0

Pair = tuple[LaunchedKernel | None, LaunchedKernel | None]  # before and now


class _Facts(NamedTuple):
    """Some differences in words, with the microseconds that were added along with them."""

    added_us: float
    texts: list[str]


def what_changed(before: Record | None, now: Record) -> str:
    """Return a text such as "spills 0 to 96 bytes; num_warps 8 to 4", or "" if nothing is known."""
    if before is None or not (before.time_us and now.time_us):
        return ""
    groups = list(_kernel_facts(before, now)) if before.kernels and now.kernels else []
    waited, waits = (Flag.SYNCHRONISES in record.flags for record in (before, now))
    if waits != waited:
        text = "waits for the device, and did not" if waits else "no longer waits for the device"
        in_kernels_us = sum(group.added_us for group in groups)
        groups.append(_Facts(now.time_us - before.time_us - in_kernels_us, [text]))
    direction = 1 if now.time_us >= before.time_us else -1
    groups.sort(key=lambda group: -direction * group.added_us)
    facts = [*(text for group in groups for text in group.texts), *_call_facts(before, now)]
    if not facts and before.launches and now.launches:
        return "the same kernels, with the same grids and resources"
    return "; ".join(facts[:_MOST_FACTS])


def _pairs(before: Sequence[LaunchedKernel], now: Sequence[LaunchedKernel]) -> list[Pair]:
    """Pair kernels by name and grid, and then by name. If one of each is left, they are a pair."""
    old, new, pairs = list(before), list(now), list[Pair]()
    rules: tuple[Callable[[LaunchedKernel, LaunchedKernel], bool], ...] = (
        lambda a, b: (a.name, a.grid) == (b.name, b.grid),
        lambda a, b: a.name == b.name,
        lambda a, b: len(old) == len(new) == 1,
    )
    for matches in rules:
        for kernel in list(new):
            if partner := next((other for other in old if matches(other, kernel)), None):
                pairs.append((partner, kernel))
                old.remove(partner)
                new.remove(kernel)
    return [*pairs, *((kernel, None) for kernel in old), *((None, kernel) for kernel in new)]


def _added_us(pair: Pair) -> float:
    old_us, new_us = ((kernel and kernel.time_us) or 0.0 for kernel in pair)
    return new_us - old_us


def _kernel_facts(before: Record, now: Record) -> Iterator[_Facts]:
    """Yield the facts about which kernels are launched, and then those of each kernel."""
    pairs = _pairs(before.kernels, now.kernels)
    # The kernels that are new, are gone, or are launched another number of times.
    recounted = [(a, b) for a, b in pairs if not (a and b and a.launches == b.launches)]
    if text := _launch_fact(before, now, recounted):
        yield _Facts(sum(map(_added_us, recounted)), [text])
    total_us = abs((now.time_us or 0) - (before.time_us or 0))
    for old, new in pairs:
        if not (old and new):
            continue
        added_us = 0.0 if old.launches != new.launches else _added_us((old, new))
        texts = list(_resource_facts(old, new, now.limit))
        if len(pairs) > 1 and (texts or abs(added_us) > total_us / 2):
            times = (
                f" ({old.time_us:.4g} to {new.time_us:.4g} us)"
                if old.time_us and new.time_us
                else ""
            )
            texts[:1] = [f"{texts[0] if texts else 'nothing but the time'} in {new.name}{times}"]
        yield _Facts(added_us, texts)


def _launch_fact(before: Record, now: Record, recounted: Sequence[Pair]) -> str:
    """Describe a change in the number of launches, with the kernels that came and went."""
    names = collections.defaultdict(list)
    for old, new in recounted:
        if old and new:
            names["more of" if new.launches > old.launches else "fewer of"].append(new.name)
        elif kernel := old or new:
            names["gone" if old else "new"].append(kernel.name)
    listed = "; ".join(f"{how}: {abbreviated_list(group, 3)}" for how, group in names.items())
    if before.launches and now.launches and before.launches != now.launches:
        count = f"{now.launches:,} {'launch' if now.launches == 1 else 'launches'}"
        return f"{count}, was {before.launches:,}" + (f" ({listed})" if listed else "")
    # Without a count, only Triton's kernels were seen, and the other record may list more.
    is_comparable = (before.launches is None) == (now.launches is None)
    return f"other kernels ({listed})" if listed and is_comparable else ""


def _moved(
    name: str,
    old: Any,
    new: Any,
    text: Callable[[Any], str] = str,
    unit: str = "",
    factor: float = 1,
) -> list[str]:
    """Return `["name OLD to NEW"]` if both are known, and differ by more than `factor`."""
    if old is None or new is None or text(old) == text(new):
        return []
    if factor > 1 and max(old, new) <= factor * min(old, new):
        return []
    return [f"{name} {text(old)} to {text(new)}{unit}"]


def _resource_facts(old: LaunchedKernel, new: LaunchedKernel, limit: str | None) -> Iterator[str]:
    """Yield how one kernel's code, grid and resources have changed, the costliest first.

    `limit` is what limits the speed of the newer call, if that is known.
    """
    # `triton` describes the compiled code of a Triton kernel. Unless both have it, both get blanks.
    was, code = (old.triton, new.triton) if old.triton and new.triton else (CompiledCode(),) * 2
    if old.name != new.name:
        yield f"runs {new.name}, was {old.name}"
    grid = _moved("grid", old.grid or None, new.grid or None, grid_text)
    if grid and limit == SpeedLimit.TOO_FEW_PROGRAMS:
        yield f"{grid.pop()} (too few programs)"
    if was.instructions and code.instructions:  # `uses` lists features, such as tensor cores
        if lost := [use for use in was.uses if use not in code.uses]:
            yield f"no longer uses {' or '.join(lost)}"
        if gained := [use for use in code.uses if use not in was.uses]:
            yield f"now uses {' and '.join(gained)}"
    yield from _moved("spills", was.spill_bytes, code.spill_bytes, unit=" bytes")
    constants = [
        text
        for name, value in code.constants.items()
        for text in _moved(name, was.constants.get(name), value)
    ]
    if constants:
        chooser = "autotune config: " if code.autotune_config != was.autotune_config else ""
        yield chooser + abbreviated_list(constants, _MOST_CONSTANTS)
    yield from _moved("loads of", was.load_bytes, code.load_bytes, unit=" bytes")
    yield from _moved("stores of", was.store_bytes, code.store_bytes, unit=" bytes")
    yield from grid
    if not code.constants:  # or else `num_warps` has said it
        yield from _moved("threads", old.threads, new.threads)
    yield from _moved("instructions", was.instructions, code.instructions, factor=_NOTABLE_FACTOR)
    yield from _moved("occupancy", old.occupancy, new.occupancy, "{:.0%}".format)
    yield from _moved("registers", old.registers, new.registers, factor=_NOTABLE_FACTOR)
    yield from _moved("shared memory", old.shared_bytes, new.shared_bytes, bytes_text)


def _call_facts(before: Record, now: Record) -> Iterator[str]:
    """Yield the facts about the whole call, which follow from those of its kernels."""
    if before.extra_bytes is not None and now.extra_bytes is not None:
        less, more = sorted((before.extra_bytes, now.extra_bytes))
        if is_markedly_more(more, less, now):
            yield from _moved("extra memory", before.extra_bytes, now.extra_bytes, bytes_text)
    waits = Flag.SYNCHRONISES in (*before.flags, *now.flags)
    if before.host_us and now.host_us and before.aten_host_us and now.aten_host_us and not waits:
        # If aten's host time has grown too, the CPU is slower, and that much growth is expected.
        expected_us = before.host_us * max(1, now.aten_host_us / before.aten_host_us)
        if now.host_us > max(_HOST_FACTOR * expected_us, expected_us + _HOST_MARGIN_US):
            yield from _moved("host time", before.host_us, now.host_us, "{:,.0f}".format, " us")
    # Launch overhead comes and goes with the noise of host times.
    if len({now.limit, before.limit} - {None, SpeedLimit.LAUNCH_OVERHEAD}) == 2:
        yield f"limited by {now.limit}, was {before.limit}"
