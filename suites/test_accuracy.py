"""Each op against its reference: fixed edge cases, and cases that hypothesis draws."""

from .engine import Engine, SuiteCase


def test_fixed(engine: Engine, fixed_case: SuiteCase) -> None:
    engine.require_pass(fixed_case, engine.judge(fixed_case))


def test_generated(engine: Engine, generated_case: SuiteCase) -> None:
    engine.require_pass(generated_case, engine.judge(generated_case))
