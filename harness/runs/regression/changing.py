"""Whether an op has become dearer on changing shapes. A host's times scatter, so it takes much."""

from ...model.record import Seen

_HOST_FACTOR, _HOST_US = 1.5, 5.0
_FIRST_FACTOR, _FIRST_US = 3.0, 500_000.0


def has_figures(record: Seen) -> bool:
    return "builds" in record and record.get("aten_changing_host_us", 0) > 0


def how_worse(before: Seen, now: Seen) -> str:
    """Empty if it is not."""
    if now["builds"] > before["builds"]:
        return f"changing shapes take {now['builds']} builds, and took {before['builds']}"
    machine = max(1.0, now["aten_changing_host_us"] / before["aten_changing_host_us"])
    for name, what, factor, least_us in (
        ("changing_host_us", "a call on a new shape", _HOST_FACTOR, _HOST_US),
        ("first_call_us", "the first call", _FIRST_FACTOR, _FIRST_US),
    ):
        old, new = before.get(name, 0), now.get(name, 0)
        if new > max(factor * old * machine, old * machine + least_us):
            return f"{what} takes the host {new:,.0f} us, and took {old:,.0f}"
    return ""
