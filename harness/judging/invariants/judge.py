"""The verdict on a case that tests an invariant."""

from collections.abc import Iterator

from ...devices.triton_internals.autotuning import watching_configs
from ...model.case import (
    BATCH_INVARIANT,
    CUDA_GRAPH,
    DETERMINISTIC,
    ISOLATION,
    NEW_PROCESS,
    TRAINING,
    Case,
)
from ...model.errors import BrokenReferenceError
from ...model.faults import CaseEndedError, Obstacle, Outcome, Status, skipped
from ..checks.calls import FunctionUnderTest, ImplementationError, LaunchRefusedError
from ..checks.judge import judge, with_configs
from ..gradient_case import PreparedGradientCase
from ..prepared_case import PreparedCase, prepare_case
from . import batches, determinism, graphs, isolation, large_sizes, training


def judge_invariant(under_test: FunctionUnderTest, case: Case) -> Outcome:
    """Return the verdict on the case's invariant.

    An invariant that does not hold is a fault here, whether or not the user has promised it.
    """
    try:
        return _judge(under_test, case)
    except (ImplementationError, LaunchRefusedError) as refused:  # ordinary cases judge that
        return skipped(Obstacle.HARNESS, f"it refuses the call: {refused.outcome.faults[0].actual}")
    except CaseEndedError as ended:
        return ended.outcome
    except BrokenReferenceError as error:
        return Outcome(Status.ERROR, reason=str(error))


def _judge(under_test: FunctionUnderTest, case: Case) -> Outcome:
    """Run the check for the case's invariant, with the autotune configs that it needs.

    `case.config` is the number, from 1, of a config to compare with the first, or else 0.
    """
    if case.tests_overflow:  # the invariant of large sizes
        # This forces each autotuner to use its config number 1. The number 0 would force none.
        with watching_configs(1):
            return large_sizes.judge_large_sizes(under_test, case)
    ordinary_case = case.replace(invariant="", config=0)
    prepared = prepare_case(under_test.spec, ordinary_case, under_test.adapter)
    if case.invariant == BATCH_INVARIANT:
        # The interpreter's own choice of a config says nothing about a GPU's.
        first_config = under_test.default_config or int(not under_test.adapter.on_gpu)
        # An autotuner uses `first_config` for its first tuning key, and `case.config`, if that is
        # not 0, for the others, as if another batch size had another winner.
        with watching_configs(first_config, for_later_keys=case.config):
            return batches.judge_batches(under_test, prepared)
    if prepared.contract.raises:
        return skipped(
            Obstacle.REFERENCE_REFUSES, f"the reference raises {prepared.contract.message}"
        )
    if case.invariant == DETERMINISTIC and case.config:
        return determinism.judge_config(under_test, prepared, case.config)
    with watching_configs(under_test.default_config) as configs:
        if case.invariant == TRAINING:
            assert isinstance(prepared, PreparedGradientCase)
            outcome = training.judge_training(under_test, prepared)
        else:
            outcome = _JUDGES[case.invariant](under_test, prepared)
    if (
        outcome.has_failed
        and case.invariant == TRAINING
        and judge(under_test, ordinary_case).has_failed
    ):
        return skipped(Obstacle.HARNESS, "its plain backward pass is wrong too")
    return with_configs(outcome, configs) if outcome.has_failed else outcome


_JUDGES = {
    DETERMINISTIC: determinism.judge_repeated,
    NEW_PROCESS: determinism.digest_in_this_process,
    ISOLATION: isolation.judge_isolation,
    CUDA_GRAPH: graphs.judge_graph,
}


def calls_to_rerun(under_test: FunctionUnderTest, case: Case) -> Iterator[PreparedCase]:
    """Yield the calls to rerun when a failed invariant is traced to a source line.

    They are calls in which the fault shows as a result that differs from the reference's.
    """
    prepared = prepare_case(
        under_test.spec, case.replace(invariant=""), under_test.adapter, keep=True
    )
    if case.invariant == ISOLATION:
        yield from (with_nan for with_nan, _, _ in isolation.cases_with_nan_rows(prepared))
    elif case.invariant == TRAINING and isinstance(prepared, PreparedGradientCase):
        yield from training.training_cases(under_test, prepared)
    else:
        yield prepared
