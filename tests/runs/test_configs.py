"""Which cases are run with which autotune configs."""

from harness.model.case import Case
from harness.model.faults import ConfigUse, Status
from harness.model.record import Evidence, Measure, Record
from harness.runs.planning.configs import config_cases, config_notes


def passed(shape, pruned, config=0):
    case = Case("mm", shape, "float16", config=config)
    return Record(
        measure=Measure.ACCURACY,
        evidence=Evidence.EMULATED,
        impl="mine",
        op="mm",
        case_id=case.id,
        case=case.to_json(),
        status=Status.PASS,
        configs=(ConfigUse("kernel", config or 1, 3, pruned),),
    )


def test_a_config_that_is_pruned_for_the_usual_case_is_run_on_another():
    records = [passed((70, 70), pruned=(2, 3)), passed((8, 256), pruned=(3,))]
    cases = list(config_cases(records, lambda case: case.numel, is_quick=True))
    assert [case.config for case in cases if case.shape == (8, 256)] == [2]

    (note,) = config_notes([*records, passed((8, 256), pruned=(3,), config=2)])
    assert "2 of 3 autotune configs. Its kernels prune 1 at every size" in note


def test_the_summary_says_why_a_forced_config_did_not_run():
    gave_way = passed((70, 70), pruned=(), config=2).replace(configs=(ConfigUse("kernel", 3, 3),))
    (note,) = config_notes([passed((70, 70), pruned=(), config=1), gave_way])
    assert "2 of 3 autotune configs. Its autotuners passed over 1," in note


def test_every_config_is_run_although_all_the_listed_sizes_are_large():
    records = [passed((rows, 8192, 8192), pruned=()) for rows in (1, 64)]
    cases = config_cases(records, lambda case: case.numel, is_quick=True)
    assert [(case.shape[0], case.config) for case in cases] == [(1, 1), (1, 2), (1, 3)]
