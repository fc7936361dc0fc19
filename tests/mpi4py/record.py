"""One rank of mpi4py's own test suite, which logs how each test ends: record.py SUITE LOGS

It leaves out the tests that LOGS/done names or matches. A test that hangs ends the job.
"""

import faulthandler
import fnmatch
import importlib
import sys
import unittest
from pathlib import Path
from typing import Any

TEST_TIMEOUT = 60

suite, logs = sys.argv[1], Path(sys.argv[2])


def log(test: unittest.TestCase, outcome: str) -> None:
    rank = importlib.import_module("mpi4py.MPI").COMM_WORLD.Get_rank()
    # A subtest's id has its parameters after a space.
    with open(logs / f"rank-{rank}", "a") as file:
        print(test.id().split()[0], outcome, file=file)


class Result(unittest.TextTestResult):
    def startTest(self, test: unittest.TestCase) -> None:
        faulthandler.dump_traceback_later(TEST_TIMEOUT, exit=True)
        log(test, "started")
        self.before = self.counts()
        super().startTest(test)

    def stopTest(self, test: unittest.TestCase) -> None:
        super().stopTest(test)
        failures, skips = (now > then for now, then in zip(self.counts(), self.before))
        log(test, "failed" if failures else "skipped" if skips else "passed")

    def counts(self) -> tuple[int, int]:
        failed: list[Any] = [*self.failures, *self.errors, *self.unexpectedSuccesses]
        return len(failed), len(self.skipped)


def cases(test: Any) -> list[unittest.TestCase]:
    return (
        [case for part in test for case in cases(part)]
        if isinstance(test, unittest.TestSuite)
        else [test]
    )


class Runner(unittest.TextTestRunner):
    resultclass: Any = Result

    def run(self, test: Any) -> Any:
        done = set((logs / "done").read_text().split())
        names = [case.id() for case in cases(test)]
        for pattern in [name for name in done if "*" in name]:
            done.update(fnmatch.filter(names, pattern))
        return super().run(
            unittest.TestSuite(case for case in cases(test) if case.id() not in done)
        )


sys.path.insert(0, suite)
arguments = ["main.py", "discover", *sys.argv[3:]]
importlib.import_module("main").main(module=None, argv=arguments, testRunner=Runner)
