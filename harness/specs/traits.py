"""The traits that any case may have, in the words of a finding."""

from collections.abc import Iterable

from ..model.call import Call
from ..model.case import GRADIENT, OTHER_DEVICE, STREAMS, Case

_SPECIAL_VALUES = {
    "NaN in the input": ("nan", "nan_masked", "nan_inf", "nan_factor"),
    "+inf in the input": ("inf", "nan_inf", "inf_factor"),
    "-inf in the input": (
        *("masked", "masked_equal", "masked_but_one", "masked_rows", "nan_masked", "masked_start"),
    ),
    "large magnitudes": (
        *("wide", "offset", "negative", "far", "full_range", "masked_lowest", "swing", "overflow"),
        "thousands",
    ),
    "equal values": ("ties", "constant"),
    "rows of zeros": ("zero_rows",),
    "values near zero": ("tiny",),
    "values at .5": ("halves",),
    "repeated indices": ("repeated",),
    "an ignored index": ("ignored", "all_ignored"),
    "a negative index": ("from_the_end",),
}


def common_traits(case: Case, call: Call, recipes: Iterable[str]) -> list[str]:
    found = [
        f"a misaligned {arg.name}" if arg.layout == "offset" else f"a strided {arg.name}"
        for arg in call.tensors
        if arg.layout != "contiguous"
    ]
    used = set(recipes)
    found += [trait for trait, special in _SPECIAL_VALUES.items() if used.intersection(special)]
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
