"""Labelling the cause of a finding in words that findings in other ops share."""

from collections.abc import Sequence

from ...inputs.traits import Topic, Trait
from ...model.faults import Fault, Kind

# A fault of one of these kinds is labelled by its kind, which says more than its input does.
_LABELLED_BY_KIND = (
    *(Kind.MASKED_LOAD, Kind.STRAY_WRITE, Kind.WRONG_DTYPE, Kind.WRONG_SHAPE, Kind.HANG),
    *(Kind.OFFSET_OVERFLOW, Kind.NONDETERMINISTIC, Kind.BATCH_VARIANT),
)


def label_of(fault: Fault, needs: Sequence[Trait]) -> str:
    """Return a label for the fault's cause, such as "half precision".

    `needs` are the properties that the smallest failing input could not do without, such as "a
    strided x". Each may have a `Topic`, a broad heading, and the first in that enum's order is
    used.
    """
    needed = {need.topic for need in needs}
    topic = next((topic for topic in Topic if topic in needed), None)
    if fault.kind == Kind.RAISED:
        return f"it refuses {topic}" if topic else f"it raises {fault.exception or 'an error'}"
    if fault.kind in _LABELLED_BY_KIND or topic is None:
        return Kind(fault.kind).meaning
    return f"{topic} are ignored" if topic is Topic.STRIDES else topic.value
