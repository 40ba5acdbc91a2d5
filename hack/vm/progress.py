"""A pytest plugin. An emulated run is long, so each failure is shown as soon as it happens."""

import sys

import pytest


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed:
        print(f"\n{report.longreprtext}\n{report.capstdout}", file=sys.__stdout__, flush=True)
