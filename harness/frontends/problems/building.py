"""Running a problem's generator for one case, and giving its tensors the case's values.

The generator is a benchmark problem's own code for making inputs, and a workload is one call that
the problem lists. A tensor is "free" if it holds random numbers that no other input was computed
from, so that it can safely be rescaled.
"""

import contextlib
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

from ...devices.emulation.host import OnTheHost
from ...inputs.call import Call, TensorArg
from ...inputs.domains import PLAIN
from ...judging.prepared_case import CPU, META
from ...model.case import ORDER, Case
from .draws import DrawTracker
from .objects import opened
from .problem import Problem, Workload

SIGNED = "both_signs"  # free tensors that have no negative value are moved to be centred on 0
# What `case.values` may be besides `PLAIN`, which keeps the generator's values, and how a report
# describes each. {} is the first free tensor.
OTHER_VALUES = {
    "times_32": "with {} multiplied by 32",
    "over_256": "with {} divided by 256",
    "others_times_4": "with the other random inputs rescaled",
    SIGNED: "with values of both signs",
}
# Which of the free tensors are rescaled, and by what.
_SCALES = {
    "times_32": (slice(1), 32.0),
    "over_256": (slice(1), 2.0**-8),
    "others_times_4": (slice(1, None), 4.0),
}


@dataclass(frozen=True)
class GeneratedInputs:
    """The arguments that a generator has made.

    Attributes:
        free: The indices of the tensors that may be rescaled. See `DrawTracker`.
        buffers: The indices of the tensors that are only there to be written.
    """

    call: Call
    tensors: list[torch.Tensor]
    free: list[int]
    buffers: list[int]


def build(
    problem: Problem,
    workload: Workload,
    case: Case,
    device: torch.device,
    most_elements: float,
    tracks_draws: bool = True,
) -> GeneratedInputs:
    """Return a case's arguments. Raises TooLargeError for a tensor of over `most_elements`.

    Without `tracks_draws`, a generator of many small ops runs several times faster, but no size is
    limited and no tensor is recognised as free or as a buffer.
    """
    # `OnTheHost` redirects the generator's `device="cuda"` to the CPU or to the meta device.
    on_the_host = OnTheHost(device.type) if device in (CPU, META) else contextlib.nullcontext()
    draws = DrawTracker(device == META, most_elements)
    tracking = draws if tracks_draws else contextlib.nullcontext()
    with torch.random.fork_rng(devices=[]), torch.no_grad(), on_the_host, tracking:
        torch.manual_seed(case.seed)
        random.seed(case.seed)
        np.random.seed(case.seed % 2**32)
        with META if device == META else contextlib.nullcontext():
            # The last argument asks for random weights and biases in norms, not ones and zeros.
            args = problem.make(workload, device, case.values != PLAIN)
    # `opened` makes a pytree node of each object that holds tensors, so that they are found.
    paths, structure = tree_flatten_with_path(opened((args, {})))
    made = {path: leaf for path, leaf in paths if isinstance(leaf, torch.Tensor)}
    free, buffers = draws.free_among([*made.values()]), draws.unwritten_among([*made.values()])
    tensors = [tensor.detach().to(device) for tensor in made.values()]
    for index in buffers:
        tensors[index].zero_()
    if device != META:
        _change_values([tensors[index] for index in free], case.values)
    leaves = [_described(problem, p, leaf, case.values) if p in made else leaf for p, leaf in paths]
    return GeneratedInputs(Call(leaves, structure), tensors, free, buffers)


def _change_values(free: list[torch.Tensor], values: str) -> None:
    """Rescale or recentre the free tensors in place, if `values` is one of `OTHER_VALUES`."""
    if values in _SCALES:
        chosen, factor = _SCALES[values]
        for tensor in free[chosen]:
            tensor.mul_(factor)
    elif values == SIGNED:
        for tensor in free:
            if tensor.numel() and tensor.min() >= 0:
                tensor.sub_(tensor.max() / 2).mul_(2)


def _described(problem: Problem, path: Any, tensor: torch.Tensor, values: str) -> TensorArg:
    """Return the name, shape, dtype and layout of the tensor at this pytree path of a call."""
    position, names = path[1].idx, problem.parameter_names
    name = (names[position] if position < len(names) else f"input{position}") + keystr(path[2:])
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))
    layout = "contiguous" if tensor.is_contiguous() else ORDER + ":".join(map(str, order))
    dtype = str(tensor.dtype).removeprefix("torch.")
    return TensorArg(name, tuple(tensor.shape), dtype, layout, values, False)
