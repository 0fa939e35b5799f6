"""Determinism: the same input gives the same bits, in every call, config and process.

A config is one of a Triton autotuner's, and configs are numbered from 1.
"""

from msgspec import UNSET

from ...devices.triton_internals.autotuning import watching_configs
from ...inputs.bits import digest_of
from ...model.faults import Fault, Kind, Outcome, Status, outcome_of
from ..checks.calls import FunctionUnderTest
from ..checks.places import place_of
from ..prepared_case import PreparedCase
from .plain_calls import PlainCall, difference, plain_call

_CALLS_ON_A_GPU = 20
_MAX_PLACES = 3  # the source lines that a fault lists
_EXPECTED = "the same bits"


def _call(
    under_test: FunctionUnderTest, prepared: PreparedCase, is_reversed: bool = False
) -> PlainCall:
    """Call the function on new copies of the inputs, with seeded random numbers.

    `is_reversed` makes the interpreter run each launch's programs from last to first.
    """
    tensors = prepared.tensors(under_test.adapter.device)
    generator = under_test.adapter.new_generator()
    generator.manual_seed(0)
    call = prepared.bind(under_test.function, tensors, generator)
    names = list(prepared.result_types)
    return plain_call(under_test, lambda: prepared.results(call(), tensors), names, is_reversed)


def judge_repeated(under_test: FunctionUnderTest, prepared: PreparedCase) -> Outcome:
    """Repeat the call, and return a fault if any bit of its results changes.

    In the interpreter, a call that uses atomics is repeated with its programs in reverse order.
    """
    first, on_gpu = _call(under_test, prepared), under_test.adapter.on_gpu
    calls = _CALLS_ON_A_GPU if on_gpu else 2
    for number in range(2, calls + 1):
        later = _call(under_test, prepared, is_reversed=bool(first.atomics))
        if changed := difference(first.results, later.results):
            when = "with the programs in another order" if first.atomics else f"in call {number}"
            # The atomics that add floats come first.
            lines = sorted(first.atomics, key=lambda line: not first.atomics[line])[:_MAX_PLACES]
            why = "programs reach this atomic in any order"
            where = tuple(place_of(line, why) for line in lines) or UNSET
            fault = Fault(Kind.NONDETERMINISTIC, f"{when}, {changed}", _EXPECTED, where=where)
            return outcome_of([fault])
    return Outcome(Status.PASS, reason=f"the same bits in {calls} calls")


def judge_config(under_test: FunctionUnderTest, prepared: PreparedCase, config: int) -> Outcome:
    """Compare a call under each autotuner's first config with one under its config `config`."""
    with watching_configs(1) as first_configs:
        first = _call(under_test, prepared)
    with watching_configs(config) as other_configs:
        other = _call(under_test, prepared)
    if not (changed := difference(first.results, other.results)):
        return Outcome(Status.PASS, reason="the same bits with another autotune config")
    # Each dict maps a use of a config by a kernel to that config's settings, as text.
    texts = {use.kernel: text for use, text in first_configs.items()}
    tuned = {u.kernel: text for u, text in other_configs.items() if text != texts.get(u.kernel)}
    pairs = [f"{kernel}({texts.get(kernel)}) and ({text})" for kernel, text in tuned.items()]
    # A launch's `callers` are the lines of host code that led to it.
    launch = next((each for each in other.launches if each.kernel in tuned and each.callers), None)
    why = "the autotuner of this launch may choose another config in each process"
    where = (place_of(launch.callers[0], why, is_host_code=True),) if launch else UNSET
    actual = f"with another autotune config, {changed}"
    fault = Fault(Kind.NONDETERMINISTIC, actual, _EXPECTED, config="; ".join(pairs), where=where)
    return outcome_of([fault])


def digest_in_this_process(under_test: FunctionUnderTest, prepared: PreparedCase) -> Outcome:
    """Return a pass with a hash of one call's results, to be compared between processes."""
    return Outcome(Status.PASS, digest=digest_of(_call(under_test, prepared).results.values()))
