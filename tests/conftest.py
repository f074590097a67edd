"""Where the outside data is present, a comparison with scanpy that does not run is a failure."""

import re
from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
passed, missed = set(), []


def pytest_addoption(parser):
    parser.addoption("--whole-suite", action="store_true", help="fail unless every comparison with scanpy has run")


def comparisons():
    files = Path(__file__).parent.rglob("test_*.py")
    return {file.name for file in files if re.search(r"^\s*import scanpy|skip\(.scanpy", file.read_text(), re.M)}


def file_of(test):
    return Path(test.nodeid.partition("::")[0]).name


def pytest_runtest_logreport(report):
    if report.skipped:
        missed.append(report)
    elif report.passed and report.when == "call":
        passed.add(file_of(report))


def pytest_deselected(items):
    missed.extend(items)


def pytest_sessionfinish(session):
    if session.config.getoption("--whole-suite") and SHARED_DATA.exists():
        files = comparisons()
        if not_run := [*sorted(files - passed), *(test.nodeid for test in missed if file_of(test) in files)]:
            print(
                f"\nFAILED: {SHARED_DATA} is present, but these comparisons with scanpy did not run:",
                *not_run,
                sep="\n",
            )
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
