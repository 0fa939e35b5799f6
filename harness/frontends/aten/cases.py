"""Running the case generator on an overload's examples, and keeping the cases that aten accepts.

Each example call becomes a signature: the calls that differ from it in their sizes, dtype and a few
arguments. A sampler is an op that draws random numbers.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import torch

from ...inputs.generator.bases import BaseCases
from ...inputs.generator.fixed import generate, without_duplicates
from ...inputs.parameters import Choice
from ...model.case import CASE_DTYPE, FLOATS, INTEGERS, Case
from . import families, schemas, timed, values
from .catalogue import Cases, Resizable
from .families import Family
from .inputs import AtenInputs
from .operands import BACKWARD_OF, DIFFERENTIATE, sizes_by_location
from .reference import Reference
from .sampling import has_known_distribution
from .signature import AtenSignature, SizeGroup
from .sizes import infer_sizes

_MAX_ELEMENTS = 2**18  # in an input tensor
_MAX_WORK = 2**24  # the product of a case's distinct sizes, a rough count of its terms
_MAX_EXPENSIVE_SIZE = 2**16  # of one dim, for an op whose reference is slow
_MAX_SWEPT_SIZES = 5  # a swept size is tried at a series of values around the usual tile sizes
_DRAWN_DTYPES = ("float32", "float16", "int64")  # for the cases whose sizes are drawn at random
# These give a sampler enough draws to show a small bias.
_SAMPLER_ELEMENTS = 2**22
_SAMPLER_ROWS = 4099


class _ConfirmedInputs(AtenInputs):
    """An overload's inputs, of which a case is valid only if aten accepts it.

    Attributes:
        has_distribution: Whether it is a sampler whose exact distribution the harness knows.
        aten_signatures: A signature for each example.
    """

    def __init__(self, name: str, examples: Sequence[Case], reference: Reference) -> None:
        super().__init__(name)
        self._reference, self._validity_by_id = reference, dict[str, bool]()
        self.is_sampler = self.family == Family.RANDOM
        self.has_distribution = self.is_sampler and has_known_distribution(schemas.base_name(name))
        # Each example is paired with its size groups: the dims and arguments that must change size
        # together.
        sized = [infer_sizes(self._with_plain_values(case), reference.works) for case in examples]
        # The first example whose sizes can change goes to the front, and gets most of the cases.
        main_index = next((i for i, (_, groups) in enumerate(sized) if groups), 0)
        sized.insert(0, sized.pop(main_index))
        self.aten_signatures = [self._signature_of(example, groups) for example, groups in sized]
        self.signatures = self.aten_signatures
        is_pointwise = self.family in (Family.POINTWISE, Family.OTHER)
        # A backward op's case names its forward op in the argument `BACKWARD_OF`.
        self.may_broadcast = is_pointwise and not sized[0][0].arg(BACKWARD_OF)

    def _with_plain_values(self, example: Case) -> Case:
        """Return the example with the first input distribution that seldom gives NaN."""
        # If all values differ, any of them is a right mode, and so nothing would be compared.
        names = ("ties",) if schemas.base_name(self.name) == "mode" else values.PLAIN_CANDIDATES
        candidates = (example.replace(values=name) for name in names)
        return next(filter(self._reference.gives_numbers, candidates), example)

    def _signature_of(self, example: Case, groups: list[SizeGroup]) -> AtenSignature:
        """Return the example's signature, with the dtypes, choices and sizes to sweep."""
        dtypes = [example.dtype]
        if CASE_DTYPE in str(example.args) or self.family == Family.CREATION:
            dtypes += FLOATS + INTEGERS if families.takes_integers(self.name) else FLOATS
        choices = list(self._choices(example))
        signature = AtenSignature.of(example, groups, list(dict.fromkeys(dtypes)), choices)
        if self._is_predicate(example):
            signature = dataclasses.replace(signature, is_predicate=True)
        swept = signature.sizes[:_MAX_SWEPT_SIZES]
        if self.family in (Family.POINTWISE, Family.CREATION, Family.RANDOM):
            swept = signature.sizes[-1:]  # such a kernel sees its tensors as flat
        for size in signature.sizes:
            signature = signature.replace_size(size.name, is_swept=size in swept)
        return signature

    def _is_predicate(self, example: Case) -> bool:
        """Return whether the op computes bools, as a comparison does."""
        if self.is_sampler or example.arg(BACKWARD_OF):
            return False
        results = self._reference.results(example) or ()
        returns_bool = any(str(result.type) == "bool" for result in self._op._schema.returns)
        return returns_bool or any(result.dtype == torch.bool for result in results)

    def _choices(self, example: Case) -> Iterator[Choice]:
        """Yield the arguments to vary.

        A backward op is tried with each input as the only one that requires grad. A pointwise op
        is tried with two more values of each scalar.
        """
        if differentiated := example.arg(DIFFERENTIATE):
            yield Choice(DIFFERENTIATE, (differentiated, *((name,) for name in differentiated)))
        elif self.family == Family.POINTWISE:
            for name, argument in schemas.parameters(self._op).items():
                if schemas.type_name(argument) == "number":
                    yield Choice(name, (example.arg(name), 3, -1.5))

    def is_valid(self, case: Case) -> bool:
        if case.id not in self._validity_by_id:
            self._validity_by_id[case.id] = self._is_small_enough(case) and self._is_accepted(case)
        return self._validity_by_id[case.id]

    def _is_small_enough(self, case: Case) -> bool:
        """Return whether the case is small enough to be judged quickly on the CPU."""
        # A pooling op has many dims. Without a known distribution, a sampler's reference is called
        # hundreds of times.
        is_expensive = self.family == Family.POOLING or (
            self.is_sampler and not self.has_distribution
        )
        if is_expensive and max(sizes_by_location(case).values(), default=0) > _MAX_EXPENSIVE_SIZE:
            return False
        return self.elements(case) <= _MAX_ELEMENTS and self.work(case) <= _MAX_WORK

    def _is_accepted(self, case: Case) -> bool:
        """Return whether aten accepts the case and gives a defined result of moderate size."""
        # `is_valid` runs aten to make a backward op's tensors, and that may crash. The reference
        # survives a crash, so it is asked first.
        results = None if families.is_undefined(case) else self._reference.results(case)
        if results is None or any(result.numel() > 4 * _MAX_ELEMENTS for result in results):
            return False
        return super().is_valid(case)


def cases_from(name: str, examples: Sequence[Case], reference: Reference) -> Cases:
    """Return the catalogue's entry for an overload with these examples."""
    inputs = _ConfirmedInputs(name, examples, reference)
    main = inputs.aten_signatures[0]
    # Of these starting cases, `multi_tile` spans several tiles and `odd_sized` fills none.
    bases = BaseCases(inputs, main)
    candidates = list(generate(inputs))  # each case, with whether `--profile quick` runs it
    generator = schemas.parameters(schemas.overload(name)).get("generator")
    if generator and generator.kwarg_only:
        candidates.append((bases.multi_tile.with_args(generator=True), True))
    if inputs.has_distribution and main.sizes:  # `multinomial` draws more only from more rows
        candidates.append((bases.with_one_size(main.sizes[0], _SAMPLER_ROWS), False))
    fixed = without_duplicates(
        (case, is_quick) for case, is_quick in candidates if inputs.is_valid(case)
    )
    dtypes = [
        dtype for dtype in main.dtypes if inputs.is_valid(inputs.with_dtype(bases.odd_sized, dtype))
    ]

    def timed_cases(elements: int) -> list[Case]:
        return timed.cases_near(elements, inputs, main, dtypes, reference)

    if inputs.has_distribution:
        fixed |= dict.fromkeys(timed_cases(_SAMPLER_ELEMENTS)[-1:], False)
    # The fields are the fixed cases, those to enlarge at random, those to time on a GPU, and those
    # to time in the interpreter.
    return Cases(
        fixed or {examples[0]: True},
        list(_resizable(inputs, [d for d in _DRAWN_DTYPES if d in dtypes] or [examples[0].dtype])),
        [case for elements in timed.targets(inputs.family) for case in timed_cases(elements)],
        timed_cases(timed.SMALL_ELEMENTS)[-1:],
    )


def _resizable(inputs: _ConfirmedInputs, dtypes: Sequence[str]) -> Iterator[Resizable]:
    """Yield each example at small distinct sizes that aten accepts. Random cases enlarge them.

    Only the groups whose sizes are all equal, and may take any value (`step == 1`), are enlarged.
    """
    for signature, dtype in itertools.product(inputs.aten_signatures, dtypes):
        free = [group for group in signature.groups if group.step == 1]
        largest = max((size for group in free for size in group.locations.values()), default=0)
        sizes = {name: min(largest, 9) + n for n, name in enumerate(signature.size_named, 1)}
        case = inputs.with_dtype(signature.with_sizes(signature.example, sizes), dtype)
        if inputs.is_valid(case):
            yield Resizable(case, [SizeGroup(group.at_size(sizes[group.name])) for group in free])
