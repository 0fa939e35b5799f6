"""Choosing other values for an example's flags and numbers, and for the reference's defaults.

A `Probe` holds the description of the op's inputs, and calls its reference. A `Scalar` is a fixed
argument, and a `Choice` one with several values ("labels"), where None means the usual one.
"""

import dataclasses
from typing import Any

from ....inputs.parameters import Choice, Scalar
from .probe import Probe, are_equal

_MAX_OTHER_VALUES = 2
# These defaults of torch's own functions are deprecated, or change what the call is.
_NEVER_VARIED = ("inplace", "size_average", "reduce", "sparse", "non_blocking")


def vary_scalars(probe: Probe) -> None:
    """Turn each flag and number that changes the reference's results into an argument to vary."""
    parameters = probe.signature.parameters
    given = {parameter.name for parameter in parameters} | set(probe.argument_names)
    candidates = [
        Choice(p.name, (None,), usual=p.value) for p in parameters if isinstance(p, Scalar)
    ]
    candidates += [
        Choice(name, (None,), usual=default, is_default=True)
        for name, default in probe.definition.defaults.items()
        if name not in given and name not in _NEVER_VARIED
    ]
    for choice in candidates:
        if others := _nearby_values(choice.usual):
            before = probe.signature
            probe.set_choice(choice)
            labels = [value for value in others if _matters(probe, choice.name, value)]
            probe.set_choice(
                dataclasses.replace(choice, labels=(None, *labels[:_MAX_OTHER_VALUES]))
            )
            if not labels:
                probe.signature = before


def _nearby_values(value: Any) -> list[Any]:
    """Return values to try in place of `value`. A power of two, such as a block size, stays one."""
    if type(value) is bool:
        return [not value]
    if type(value) is int:
        if value >= 4 and value.bit_count() == 1:
            return [value // 2, value * 2]
        return [value + 1, value - 1] if value > 1 else [value + 1, value + 2]
    if type(value) is float:
        return [value * 0.75 if abs(value) > 1e-3 else 0.125]
    return []


def _matters(probe: Probe, name: str, value: Any) -> bool:
    """Return whether this value of an argument changes the results, with no error and no NaN."""
    for sizes in (None, probe.example_sizes if probe.is_example_small else None):
        results = probe.results(sizes, arguments={name: value})
        gives_numbers = isinstance(results, list) and not any(x.isnan().any() for x in results)
        if gives_numbers and not are_equal(results, probe.results(sizes)):
            return True
    return False
