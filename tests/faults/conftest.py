"""Crash tests run on Linux, all of them: one that skips there would hide a lost guarantee."""

import sys

import pytest


def pytest_runtest_setup():
    if sys.platform != "linux":
        pytest.skip("memory outlives a shard only on Linux")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_if_skipped((yield))


def _failed_if_skipped(report):
    if report.skipped and sys.platform == "linux":
        if hasattr(report, "wasxfail"):
            reason = f"Expected to fail: {vars(report).pop('wasxfail')}"
        else:
            *_, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"A crash test must run and pass on Linux. {reason}"
    return report
