#!/usr/bin/python3
"""Runs rdma-core's pyverbs tests as Debian ships them, each in a process of its own.

usage: pyverbs-suite.py [--match REGEX] [options of run_tests.py, such as --dev cordage0]

Prints a line for each test: its name, pass, fail or skip, and the reason, separated by tabs.
The tests of particular vendors' cards are left out.
"""

import argparse
import gzip
import importlib
import os
import random
import re
import select
import signal
import sys
import tempfile
import unittest
from collections.abc import Iterator
from pathlib import Path

SOURCES = Path("/usr/share/doc/rdma-core/tests")
TIMEOUT_SECONDS = 60


def unpack(package: Path) -> None:
    package.mkdir()
    for file in SOURCES.glob("*.py*"):
        if not re.match("test_(mlx5|efa|cuda)", file.name):
            data = file.read_bytes()
            data = gzip.decompress(data) if file.suffix == ".gz" else data
            (package / file.name.removesuffix(".gz")).write_bytes(data)
    sys.path[:0] = [str(package.parent), str(package)]


def flatten(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for test in suite:
        yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]


def run(test: unittest.TestCase) -> tuple[str, str]:
    # Some tests draw sizes, and a few draws make a test fail on any device.
    random.seed(test.id())
    result = unittest.TestResult()
    test.run(result)
    if failures := result.errors + result.failures:
        print(test.id(), failures[0][1], file=sys.stderr, flush=True)
        return "fail", failures[0][1].strip().splitlines()[-1]
    return ("skip", result.skipped[0][1]) if result.skipped else ("pass", "")


def run_isolated(test: unittest.TestCase) -> str:
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.setpgid(0, 0)
            os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
            verdict, reason = run(test)
            os.write(writer, f"{verdict}\t{' '.join(reason.split())[:200]}".encode())
        finally:
            os._exit(0)
    os.close(writer)
    ready = select.select([reader], [], [], TIMEOUT_SECONDS)[0]
    line = (os.read(reader, 4096).decode() or "fail\tcrashed") if ready else "fail\ttimed out"
    os.killpg(child, signal.SIGKILL)
    os.waitpid(child, 0)
    os.close(reader)
    return line


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--match", default="")
    options, sys.argv[1:] = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as directory:
        unpack(Path(directory, "tests"))
        importlib.import_module("args_parser").parser.parse_args()
        modules = importlib.import_module("tests").__test_modules__
        suite = unittest.TestSuite(map(unittest.defaultTestLoader.loadTestsFromModule, modules))
        for name, test in {test.id(): test for test in flatten(suite)}.items():
            if re.search(options.match, name):
                print(name.removeprefix("tests."), run_isolated(test), sep="\t", flush=True)


if __name__ == "__main__":
    main()
