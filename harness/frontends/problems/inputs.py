"""The cases of a problem: its own workloads, and further ones inside and outside its domain.

A case names the workload that gives its scalars, and may have other sizes than that workload. The
problem's own generator always makes its tensors.

The generator is a benchmark problem's own code for making inputs. A workload is one call that the
problem lists, an "axis" is one of its named sizes, and its domain is the inputs that a solution
must handle. A "free" tensor is a random input that may be rescaled. `case.values` says how those
are changed, and with `PLAIN` they are not.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ...inputs.call import Call
from ...inputs.domains import PLAIN
from ...inputs.op_inputs import OpInputs
from ...inputs.parameters import Domain, TensorParameter
from ...inputs.signature import Signature
from ...inputs.sizes import Dim, Sizes
from ...judging.prepared_case import CPU, META
from ...model.case import FLOATS, Case
from ...model.errors import HarnessError
from ...model.faults import NO_ROOM, Obstacle, not_checked
from ...model.foreign_messages import is_out_of_memory
from .building import OTHER_VALUES, SIGNED, GeneratedInputs, build
from .draws import TooLargeError
from .problem import Problem, Workload
from .smaller_sizes import fitted

REDUCED = "with no GPU, it was judged at smaller sizes than the workloads'"
_MOST_WITHOUT_A_GPU = 2**24  # elements in one tensor
_MOST_VARIED_AXES = 4
_MOST_TIMED = 3


class ProblemInputs(OpInputs):
    """The inputs of a problem.

    Parameters:
        device: Where its generator runs. On the CPU, large workloads are made smaller.
    """

    # `listed_cases` has all of a problem's cases, so the harness adds no generated or random ones.
    is_generated_in_advance = True
    lists_every_dtype = True
    can_be_huge = False
    random_share = 0.0

    def __init__(self, name: str, problem: Problem, device: torch.device) -> None:
        super().__init__(name, ())
        self.problem, self.device = problem, device
        self.declared = problem.declared_tensors()  # empty if the problem states no shapes
        self._described: dict[Case, GeneratedInputs] = {}
        self.largest_or_zero = functools.cache(self._largest_tensor)
        self.dtypes = self.signatures[0].dtypes

    # From a case to its tensors.

    def workload(self, case: Case) -> Workload:
        """Return the workload that the case names, with the case's sizes."""
        return dataclasses.replace(
            self.problem.workloads[case.arg("workload", 1) - 1], sizes=case.sizes
        )

    def build(self, case: Case, device: torch.device) -> GeneratedInputs:
        """Run the generator, and return the case's arguments. Raises what the generator raises."""
        most_elements = _MOST_WITHOUT_A_GPU if self.device == CPU else math.inf
        return build(self.problem, self.workload(case), case, device, most_elements)

    def described(self, case: Case) -> GeneratedInputs:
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

    def build_or_skip(self, case: Case, device: torch.device) -> GeneratedInputs:
        """Do as `build`, but end the case as not checked if the generator fails.

        The generator's ops are tracked only if that is needed: to limit its sizes with no GPU, to
        rescale its tensors, or to find its output buffers.
        """
        try:
            is_plain_on_a_gpu = self.device != CPU and device != META and case.values == PLAIN
            if is_plain_on_a_gpu and not self.described(self.workload_cases[0]).buffers:
                workload = self.workload(case)
                return build(self.problem, workload, case, device, math.inf, tracks_draws=False)
            return self.build(case, device)
        except Exception as error:
            if is_out_of_memory(error):
                raise not_checked(f"{NO_ROOM}: the generator runs out", Obstacle.MEMORY) from None
            reason = f"the problem's generator raises {type(error).__name__}: {error}"[:300]
            raise not_checked(reason, Obstacle.REFERENCE_REFUSES) from None

    def call(self, case: Case) -> Call:
        return self.described(case).call

    def make_tensors(self, case: Case, device: torch.device) -> list[torch.Tensor]:
        return self.build_or_skip(case, device).tensors

    # The signature.

    def _case(self, number: int, sizes: Sizes, dtype: str = "") -> Case:
        """Return the case for the workload at the index `number`, with these sizes."""
        case = Case(self.name, tuple(sizes.values()), dtype or self.dtypes[0], names=tuple(sizes))
        return case.with_args(workload=number + 1 if number else None)

    @functools.cached_property
    def signatures(self) -> Sequence[Signature]:
        """Return the problem's one signature: its tensors, with shapes in terms of its axes.

        The named dims show where a large call may be cut into parts.
        """
        problem, tensors = self.problem, tuple(self.declared or self._probed_tensors())
        dtype = next((tensor.dtype for tensor in tensors if tensor.dtype in FLOATS), FLOATS[0])
        return [Signature(self.name, tensors, tuple(problem.axes), (dtype,))]

    def _probed_tensors(self) -> list[TensorParameter]:
        """Return the generator's tensors, for a problem that does not declare their shapes.

        Each axis is doubled in turn, and a dim that doubles with it is taken to depend on it.
        """
        workloads = self.problem.workloads
        first = min(range(len(workloads)), key=lambda number: _product(workloads[number].sizes))
        case = self._case(first, workloads[first].sizes, FLOATS[0])
        try:
            args = self.call(case).tensors
        except TooLargeError:
            args = self.call(case := fitted(self, case)).tensors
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
        """Return the case with small sizes, each of which stays at least 2 if it was."""
        small = fitted(self, case)
        return self.with_sizes(
            small, {n: 2 for n, s in small.sizes.items() if s < 2 <= case.sizes[n]}
        )

    def work(self, case: Case) -> int:
        """Guess the number of terms that the reference computes, from the largest tensor."""
        return 64 * self.largest(case)

    def largest(self, case: Case) -> int:
        """Return the element count of the case's largest tensor, or 1 if its sizes are refused."""
        return max(self.largest_or_zero(case.replace(seed=0, values=PLAIN)), 1)

    def _largest_tensor(self, case: Case) -> int:
        """Return the element count of the largest tensor, or 0 if the sizes are refused."""
        try:
            known = self.problem.largest_tensor(self.workload(case))
        except Exception:
            # A workload's own sizes are valid, so there the model merely needs real values.
            known = None
            if case.sizes not in (each.sizes for each in self.problem.workloads):
                return 0
        try:
            return known or max(self.elements(case), 1)
        except Exception as error:
            return error.elements if isinstance(error, TooLargeError) else 0

    def call_text(self, case: Case) -> str:
        """Return the case as text: its sizes, first four tensors and any change of values."""
        tensors = self.call(case).tensors
        shown = [f"{arg.name}: {arg.dtype}{list(arg.shape)}" for arg in tensors[:4]]
        if len(tensors) > 4:
            shown.append("...")
        sizes = ", ".join(f"{name}={size}" for name, size in case.sizes.items())
        free = [tensors[index].name for index in self.described(case).free]
        values = (
            OTHER_VALUES[case.values].format(*free) if case.values in OTHER_VALUES and free else ""
        )
        return f"{sizes} ({', '.join(shown)}) {values}".strip()

    # The domain.

    def is_valid(self, case: Case) -> bool:
        """Return whether the problem's generator can make the case."""
        is_plain = not (case.layouts or case.scenario) and case.dtype in self.dtypes
        if not is_plain or case.names != tuple(axis.name for axis in self.problem.axes):
            return False
        try:
            return self.problem.allows(case.sizes) and bool(self.call(case))
        except Exception:
            return False

    def has_stated_sizes(self, case: Case) -> bool:
        """Return whether the sizes are a workload's, or else are inside the problem's domain.

        If one axis is at most another in every workload, it must be so here too, since problems
        leave such rules unwritten. Without `axes_are_stated`, the domain has no sizes but the
        workloads'.
        """
        sizes, listed = case.sizes, [workload.sizes for workload in self.problem.workloads]
        if sizes in listed:
            return True
        if not (
            self.problem.axes_are_stated and all(a.takes(sizes[a.name]) for a in self.problem.axes)
        ):
            return False
        return all(
            sizes[one] <= sizes[other]
            for one, other in itertools.permutations(sizes, 2)
            if all(its[one] <= its[other] for its in listed)
        )

    def is_in_domain(self, case: Case) -> bool:
        """Return whether a solution must handle the case's sizes and the signs of its values.

        The distribution `SIGNED` gives negative values to tensors in which the generator puts none.
        """
        return self.has_stated_sizes(case) and (
            case.values != SIGNED or self.problem.takes_any_sign
        )

    # The cases.

    @functools.cached_property
    def _listed(self) -> list[Case]:
        return [self._case(n, workload.sizes) for n, workload in enumerate(self.problem.workloads)]

    @functools.cached_property
    def workload_cases(self) -> list[Case]:
        """Return the problem's workloads, in the order of how much the reference computes.

        With no GPU, their sizes are halved until the interpreter can run them.
        """
        cases = (
            self._listed if self.device != CPU else [fitted(self, case) for case in self._listed]
        )
        distinct = {repr((case.shape, self._scalars(case))): case for case in reversed(cases)}
        return sorted(distinct.values(), key=lambda case: (self.work(case), _product(case.sizes)))

    def _scalars(self, case: Case) -> Any:
        """Return what the case's workload gives besides its sizes, to tell duplicates apart."""
        given = self.workload(case).given
        others = {n: v for n, v in given.get("axes", given).items() if n not in case.names}
        return given.get("inputs"), others

    @property
    def is_reduced(self) -> bool:
        """Return whether a workload was made smaller, for lack of a GPU."""
        return not all(map(self.is_listed, self.workload_cases))

    def is_listed(self, case: Case) -> bool:
        """Return whether a case is one of the problem's workloads, at its own sizes."""
        return case.replace(seed=0) in self._listed

    def needs_a_gpu(self, case: Case) -> bool:
        return self.device == CPU and self.largest(case) > _MOST_WITHOUT_A_GPU

    def further_cases(self) -> Iterator[Case]:
        """Yield variants of a small workload: with other values, and with one axis changed.

        The first choice for an axis is a slightly larger, odd size, which leaves a partial tile. If
        an axis cannot change alone, all the axes of equal size change with it. Sizes inside the
        domain are preferred.
        """
        smallest = self.workload_cases[0]
        # A size of 1 hides bugs, so the smallest workload without one is used, unless it is large.
        base = next(
            (case for case in self.workload_cases if min(case.shape, default=2) > 1), smallest
        )
        base = base if self.work(base) <= 64 * self.work(smallest) else smallest
        if self.is_valid(base) and not self.needs_a_gpu(base):
            values = OTHER_VALUES if self.described(base).free else ()
            yield from (base.replace(values=name) for name in values)
        for axis in self.problem.axes[: _MOST_VARIED_AXES if self.problem.axes_are_stated else 1]:
            size = base.sizes[axis.name]
            # `allowed`, if it is not empty, lists the only values that the axis may have.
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
        """Return the cases to check, each with whether `--profile quick` runs it."""
        further = filter(self.is_in_domain, self.further_cases())
        cases = dict.fromkeys(further, True) | {
            c: c in self.workload_cases[:2] for c in self.workload_cases
        }
        return {case: is_quick for case, is_quick in cases.items() if not self.needs_a_gpu(case)}

    def listed_timed_cases(self, seed: int, small: bool) -> Sequence[Case]:
        timed = [case for case in self.workload_cases if self.workload(case).is_timed]
        return (timed or self.workload_cases)[: 1 if small else None]

    def first_middle_last(self, cases: Sequence[Case]) -> list[Case]:
        """Return the first, the middle and the last of these cases, which are sorted by size."""
        return list(
            cases if len(cases) <= _MOST_TIMED else (cases[0], cases[len(cases) // 2], cases[-1])
        )


def _product(sizes: Sizes) -> int:
    return math.prod(sizes.values())
