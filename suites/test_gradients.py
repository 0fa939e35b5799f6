"""Gradients against the reference's. An implementation that autograd cannot see is skipped."""

from .engine import Engine, SuiteCase


def test_gradient(engine: Engine, gradient_case: SuiteCase) -> None:
    engine.require_pass(gradient_case, engine.judge(gradient_case))
