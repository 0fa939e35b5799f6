"""The harness's checks and benchmarks as pytest tests: `pytest suites`."""
