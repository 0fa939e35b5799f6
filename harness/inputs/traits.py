"""The traits that any case may have, in the words of a finding."""

from collections.abc import Iterable

from ..model.case import GRADIENT, OTHER_DEVICE, STREAMS, Case
from ..model.groups import special_values_in
from .call import Call


def common_traits(case: Case, call: Call, recipes: Iterable[str]) -> list[str]:
    found = [
        f"a misaligned {arg.name}" if arg.layout == "offset" else f"a strided {arg.name}"
        for arg in call.tensors
        if arg.layout != "contiguous"
    ]
    found += special_values_in(recipes)
    conditions = {
        "a strided grad_output": len(case.layouts) > len(call.tensors),
        "half precision": case.dtype in ("float16", "bfloat16"),
        "float64": case.dtype == "float64",
        "an empty tensor": any(not arg.numel for arg in call.tensors),
        "a seed past 32 bits": case.seed >= 2**32,
        "side streams": case.scenario == STREAMS,
        "another card": case.scenario == OTHER_DEVICE,
        "a backward pass": case.scenario == GRADIENT,
    }
    return found + [trait for trait, holds in conditions.items() if holds]
