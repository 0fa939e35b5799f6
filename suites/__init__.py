"""The pytest face of the harness: `pytest suites`."""
