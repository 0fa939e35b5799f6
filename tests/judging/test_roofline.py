"""The share of the roofline, where the GPU's own rates could not be measured."""

from types import SimpleNamespace

from harness.judging.oracles.oracle import Tolerance
from harness.judging.timing import roofline
from harness.judging.timing.bandwidth import Bandwidth


def test_a_copy_that_was_always_throttled_leaves_the_share_out(monkeypatch):
    monkeypatch.setattr(roofline, "bandwidth_of", lambda gpu: Bandwidth(0.0, 0.0, 0.0))
    arithmetic = SimpleNamespace(flops=2 * 10**6, product_flops=0)
    figures = {"time_us": 1.0, "bytes_moved": 8}
    assert roofline.arithmetic_figures(None, arithmetic, Tolerance(), figures) == {"tflops": 2.0}
