"""Gradients against aten's. An implementation that autograd cannot see is skipped."""

from .engine import Engine, Trial


def test_gradient(engine: Engine, gradient_case: Trial) -> None:
    engine.require_pass(gradient_case, engine.judge(gradient_case))
