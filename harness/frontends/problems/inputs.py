"""The cases of a problem: its own workloads, and further ones inside and outside its domain.

A case names the workload that gives its scalars, and may have other sizes than that workload. The
problem's own generator always makes its tensors.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import keystr

from ...devices.emulation.host import OnTheHost
from ...inputs.call import Call, TensorArg, named_leaves
from ...inputs.domains import PLAIN
from ...inputs.op_inputs import OpInputs
from ...inputs.parameters import Domain, TensorParameter
from ...inputs.signature import Signature
from ...inputs.sizes import Dim, Sizes
from ...judging.problem import CPU, META
from ...model.case import FLOATS, ORDER, Case
from ...model.errors import HarnessError
from ...model.faults import NO_ROOM, Obstacle, not_checked
from ...model.foreign_messages import is_out_of_memory
from .draws import Draws, TooLargeError
from .task import Task, Workload

# The other values of a case. The first three rescale the first free tensor, or all the others.
SCALES = {"times_32": 32.0, "over_256": 2.0**-8, "others_times_4": 4.0}
REDUCED = "with no GPU, it was judged at smaller sizes than the workloads'"
SIGNED = "both_signs"  # free tensors that have only one sign get both
_WITHOUT_A_GPU = 2**17  # sizes are halved until the largest tensor has about this many elements
_MOST_WITHOUT_A_GPU = 2**24
_FEWEST_ROWS = 8  # where fixed sizes make a call large, the others multiply to no less
_MOST_VARIED_AXES = 4
_MOST_TIMED = 3


@dataclass(frozen=True)
class Built:
    """The arguments that a generator has made.

    Attributes:
        free: The indices of the tensors that may be rescaled. See `Draws`.
        buffers: The indices of the tensors that are only there to be written.
    """

    call: Call
    tensors: list[torch.Tensor]
    free: list[int]
    buffers: list[int]


class TaskInputs(OpInputs):
    """The inputs of a problem.

    Parameters:
        device: Where its generator runs. On the CPU, large workloads are made smaller.
    """

    is_generated_in_advance = True
    lists_every_dtype = True
    can_be_huge = False
    share_drawn = 0.0

    def __init__(self, name: str, task: Task, device: torch.device) -> None:
        super().__init__(name, ())
        self.task, self.device = task, device
        self._declared = task.declared_tensors()
        self._described: dict[Case, Built] = {}
        self._largest = functools.cache(self._largest_tensor)
        self.dtypes = self.signatures[0].dtypes

    # From a case to its tensors.

    def workload(self, case: Case) -> Workload:
        return dataclasses.replace(
            self.task.workloads[case.arg("workload", 1) - 1], sizes=case.sizes
        )

    def build(self, case: Case, device: torch.device) -> Built:
        """Run the problem's generator, and give the tensors the case's values."""
        on_the_host = OnTheHost(device.type) if device in (CPU, META) else contextlib.nullcontext()
        draws = Draws(device == META, _MOST_WITHOUT_A_GPU if self.device == CPU else math.inf)
        with torch.random.fork_rng(devices=[]), torch.no_grad(), on_the_host, draws:
            torch.manual_seed(case.seed)
            random.seed(case.seed)
            np.random.seed(case.seed % 2**32)
            with META if device == META else contextlib.nullcontext():
                args = self.task.make(self.workload(case), device, case.values != PLAIN)
        paths, structure = named_leaves((args, {}))
        made = {path: leaf for path, leaf in paths if isinstance(leaf, torch.Tensor)}
        free, buffers = draws.free_among([*made.values()]), draws.unwritten_among([*made.values()])
        tensors = [tensor.detach().to(device) for tensor in made.values()]
        for index in buffers:
            tensors[index].zero_()
        for index in free[1:] if case.values == "others_times_4" else free[:1]:
            if case.values in SCALES:
                tensors[index].mul_(SCALES[case.values])
        for tensor in (tensors[index] for index in free if case.values == SIGNED):
            if device != META and tensor.numel() and tensor.min() >= 0:
                tensor.sub_(tensor.max() / 2).mul_(2)
        leaves = [self._described_leaf(p, leaf, case) if p in made else leaf for p, leaf in paths]
        return Built(Call(leaves, structure), tensors, free, buffers)

    def _described_leaf(self, path: Any, tensor: torch.Tensor, case: Case) -> TensorArg:
        position, names = path[1].idx, self.task.parameter_names
        name = (names[position] if position < len(names) else f"input{position}") + keystr(path[2:])
        order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))
        layout = "contiguous" if tensor.is_contiguous() else ORDER + ":".join(map(str, order))
        dtype = str(tensor.dtype).removeprefix("torch.")
        return TensorArg(name, tuple(tensor.shape), dtype, layout, case.values, False)

    def described(self, case: Case) -> Built:
        """Return the case's arguments without their values. Raises what the generator raises."""
        if (key := case.replace(seed=0)) not in self._described:
            try:
                built = self.build(key, META)
            except Exception as error:  # it may need real values
                if isinstance(error, TooLargeError):
                    raise
                built = self.build(key, self.device)
            self._described[key] = dataclasses.replace(built, tensors=[])
        return self._described[key]

    def built(self, case: Case, device: torch.device) -> Built:
        """Do as `build`, but end the case as not checked if the generator fails."""
        try:
            return self.build(case, device)
        except Exception as error:
            if is_out_of_memory(error):
                raise not_checked(f"{NO_ROOM}: the generator runs out", Obstacle.MEMORY) from None
            reason = f"the problem's generator raises {type(error).__name__}: {error}"[:300]
            raise not_checked(reason, Obstacle.REFERENCE_REFUSES) from None

    def call(self, case: Case) -> Call:
        return self.described(case).call

    def make_tensors(self, case: Case, device: torch.device) -> list[torch.Tensor]:
        return self.built(case, device).tensors

    # The signature.

    def _case(self, number: int, sizes: Sizes, dtype: str = "") -> Case:
        case = Case(self.name, tuple(sizes.values()), dtype or self.dtypes[0], names=tuple(sizes))
        return case.with_args(workload=number + 1 if number else None)

    @functools.cached_property
    def signatures(self) -> Sequence[Signature]:
        """Return the one signature. Its dims show where a large call may be cut into parts."""
        task, tensors = self.task, tuple(self._declared or self._probed_tensors())
        dtype = next((tensor.dtype for tensor in tensors if tensor.dtype in FLOATS), FLOATS[0])
        return [Signature(self.name, tensors, tuple(task.axes), (dtype,))]

    def _probed_tensors(self) -> list[TensorParameter]:
        """Return the generator's tensors. A dim that doubles with an axis has that axis."""
        workloads = self.task.workloads
        first = min(range(len(workloads)), key=lambda number: _product(workloads[number].sizes))
        case = self._case(first, workloads[first].sizes, FLOATS[0])
        try:
            args = self.call(case).tensors
        except TooLargeError:
            args = self.call(case := self._fitted(case)).tensors
        except Exception as error:
            raise HarnessError(f"its generator raises {type(error).__name__}: {error}") from error
        dims = [[Dim((), size) for size in arg.shape] for arg in args]
        for name, size in case.sizes.items():
            with contextlib.suppress(Exception):
                doubled = self.build(self.with_sizes(case, {name: 2 * size}), META).call.tensors
                for its_dims, arg, other in zip(dims, args, doubled, strict=True):
                    for index, dim in enumerate(its_dims):
                        if other.shape[index] == 2 * arg.shape[index] and dim.factor % size == 0:
                            its_dims[index] = Dim((*dim.names, name), dim.factor // size)
        pairs = zip(args, dims, strict=True)
        return [TensorParameter(arg.name, tuple(its), arg.dtype, Domain.MADE) for arg, its in pairs]

    def with_sizes(self, case: Case, sizes: Sizes) -> Case:
        return case.replace(shape=list({**case.sizes, **sizes}.values()))

    def miniature(self, case: Case) -> Case:
        small = self._fitted(case)
        return self.with_sizes(
            small, {n: 2 for n, s in small.sizes.items() if s < 2 <= case.sizes[n]}
        )

    def work(self, case: Case) -> int:
        """Return a guess, since a reference may make far larger tensors than its inputs."""
        return 64 * self.largest(case)

    def largest(self, case: Case) -> int:
        return max(self._largest(case.replace(seed=0, values=PLAIN)), 1)

    def _largest_tensor(self, case: Case) -> int:
        """Return the element count of the largest tensor, or 0 if the sizes are refused."""
        try:
            known = self.task.largest_tensor(self.workload(case))
        except Exception:  # with its own sizes, that only shows that the model needs real values
            known = None
            if case.sizes not in (each.sizes for each in self.task.workloads):
                return 0
        try:
            return known or max(self.elements(case), 1)
        except Exception as error:
            return error.elements if isinstance(error, TooLargeError) else 0

    def call_text(self, case: Case) -> str:
        """Return the case as text: its sizes, first four tensors and any change of values."""
        tensors = self.call(case).tensors
        shown = [f"{a.name}: {a.dtype}{list(a.shape)}" for a in tensors[:4]] + ["..."] * (
            len(tensors) > 4
        )
        sizes = ", ".join(f"{name}={size}" for name, size in case.sizes.items())
        changed = [tensors[index].name for index in self.described(case).free]
        values = {
            "times_32": f" with {changed[:1] and changed[0]} multiplied by 32",
            "over_256": f" with {changed[:1] and changed[0]} divided by 256",
            "others_times_4": " with the other random inputs rescaled",
            SIGNED: " with values of both signs",
        }
        return f"{sizes} ({', '.join(shown)}){values.get(case.values, '')}".strip()

    # The domain.

    def is_valid(self, case: Case) -> bool:
        """Return whether the problem's generator can make the case."""
        is_plain = not (case.layouts or case.scenario) and case.dtype in self.dtypes
        if not is_plain or case.names != tuple(axis.name for axis in self.task.axes):
            return False
        try:
            return self.task.allows(case.sizes) and bool(self.call(case))
        except Exception:
            return False

    def has_stated_sizes(self, case: Case) -> bool:
        """Return whether the sizes are a workload's, or else are inside the problem's domain.

        Axes that are equal in every workload, or of which one is never the larger, must stay so:
        problems leave such rules unwritten.
        """
        sizes, listed = case.sizes, [workload.sizes for workload in self.task.workloads]
        if sizes in listed:
            return True
        if not (self.task.axes_are_stated and all(a.takes(sizes[a.name]) for a in self.task.axes)):
            return False
        return all(
            sizes[one] <= sizes[other]
            for one, other in itertools.permutations(sizes, 2)
            if all(its[one] <= its[other] for its in listed)
        )

    def is_in_domain(self, case: Case) -> bool:
        return self.has_stated_sizes(case) and (case.values != SIGNED or self.task.takes_any_sign)

    # The cases.

    def _fitted(self, case: Case) -> Case:
        """Halve sizes until the interpreter can bear the call, inside the domain if possible."""
        whole = case.replace(seed=0, values=PLAIN)
        case = self._halved(whole, _WITHOUT_A_GPU)
        if self._declared and case != whole and self._is_refused(case):  # by an unwritten rule
            careful = self._halved(whole, _WITHOUT_A_GPU, asks_the_reference=True)
            return case if careful == whole else careful
        if not self._declared and self._largest(case) > 8 * _WITHOUT_A_GPU:
            case = self._halved(case, _WITHOUT_A_GPU, unstated_from=16)
            case = self._halved(case, 2 * _WITHOUT_A_GPU, unstated_from=4)
        return case

    def _is_refused(self, case: Case) -> bool:
        """Return whether the reference raises on meta tensors, as it does if it needs values."""
        try:
            with OnTheHost("meta"), Draws(True, math.inf):
                args = self.task.make(self.workload(case), META, False)
            with OnTheHost("meta"), Draws(True, math.inf):
                self.task.function(*args)
        except Exception:
            return True
        return False

    def _halved(
        self,
        case: Case,
        most_elements: int,
        unstated_from: int = 0,
        asks_the_reference: bool = False,
    ) -> Case:
        """Halve the largest sizes. With `unstated_from`, they may leave the domain down to that."""
        while (largest := self._largest(case)) > most_elements:
            halved = (
                self.with_sizes(
                    case, {n: -(-value // 2) for n in case.names if case.sizes[n] == value}
                )
                for value in sorted(set(case.shape), reverse=True)
                if value >= 2 * max(unstated_from, 1)
            )
            smaller = (
                each
                for each in halved
                if (unstated_from or self.has_stated_sizes(each)) and self.task.allows(each.sizes)
                if 0 < self._largest(each) < largest + (_product(case.sizes) > _FEWEST_ROWS)
                if not (asks_the_reference and self._is_refused(each))
            )
            if (found := next(smaller, None)) is None:
                break
            case = found
        return case

    @functools.cached_property
    def _listed(self) -> list[Case]:
        return [self._case(n, workload.sizes) for n, workload in enumerate(self.task.workloads)]

    @functools.cached_property
    def own_cases(self) -> list[Case]:
        """Return the problem's workloads, the smallest first. With no GPU they may be smaller."""
        cases = self._listed if self.device != CPU else map(self._fitted, self._listed)
        distinct = {repr((case.shape, self._scalars(case))): case for case in reversed(list(cases))}
        return sorted(distinct.values(), key=lambda case: (self.work(case), _product(case.sizes)))

    def _scalars(self, case: Case) -> Any:
        given = self.workload(case).given
        others = {n: v for n, v in given.get("axes", given).items() if n not in case.names}
        return given.get("inputs"), others

    @property
    def is_reduced(self) -> bool:
        return not all(map(self.is_listed, self.own_cases))

    def is_listed(self, case: Case) -> bool:
        """Return whether a case is one of the problem's workloads, at its own sizes."""
        return case.replace(seed=0) in self._listed

    def needs_a_gpu(self, case: Case) -> bool:
        return self.device == CPU and self.largest(case) > _MOST_WITHOUT_A_GPU

    def further_cases(self) -> Iterator[Case]:
        """Yield a small workload with other values, and then with each size off a tile's edge."""
        smallest = self.own_cases[0]
        base = next((case for case in self.own_cases if min(case.shape, default=2) > 1), smallest)
        base = base if self.work(base) <= 64 * self.work(smallest) else smallest
        if self.is_valid(base) and not self.needs_a_gpu(base):
            values = [*SCALES, SIGNED] if self.described(base).free else []
            yield from (base.replace(values=name) for name in values)
        for axis in self.task.axes[: _MOST_VARIED_AXES if self.task.axes_are_stated else 1]:
            size = base.sizes[axis.name]
            larger = axis.nearest(2 * size if axis.allowed else size + 1 + size % 2)
            alike = [name for name, its_size in base.sizes.items() if its_size == size]
            tried = [
                self.with_sizes(base, dict.fromkeys(names, value))
                for value in (larger, size - 1, size // 2, 2 * size)
                for names in ([axis.name], alike)
                if value not in (0, size)
            ]
            tried.sort(key=lambda case: not self.has_stated_sizes(case))
            yield from itertools.islice(filter(self.is_valid, tried), 1)

    def listed_cases(self) -> Mapping[Case, bool]:
        further = filter(self.is_in_domain, self.further_cases())
        cases = dict.fromkeys(further, True) | {c: c in self.own_cases[:2] for c in self.own_cases}
        return {case: is_quick for case, is_quick in cases.items() if not self.needs_a_gpu(case)}

    def listed_timed_cases(self, seed: int, small: bool) -> Sequence[Case]:
        timed = [case for case in self.own_cases if self.workload(case).is_timed]
        return (timed or self.own_cases)[: 1 if small else None]

    def spread_of(self, cases: Sequence[Case]) -> list[Case]:
        """Return the smallest, the middle and the largest of some of the own cases."""
        return list(
            cases if len(cases) <= _MOST_TIMED else (cases[0], cases[len(cases) // 2], cases[-1])
        )


def _product(sizes: Sizes) -> int:
    return math.prod(sizes.values())
