"""Loads the plug-in for `pytest --pyargs suites`, where no other conftest.py loads it."""

import pytest


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.import_plugin("suites.plugin")
