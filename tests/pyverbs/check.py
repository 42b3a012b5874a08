"""check.py EXPECTED [PATTERN...]: runs the pyverbs suite found on PYTHONPATH and judges it."""

import importlib
import random
import sys
import unittest
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

VENDOR_MODULES = ("test_mlx5", "test_efa", "test_cuda")
ALLOWED = {"pass": {"pass"}, "skip": {"skip"}, "either": {"pass", "skip"}}


def read_expected(path: Path) -> dict[str, str]:
    expected = {}
    for line in path.read_text().splitlines():
        if line and not line.startswith("#"):
            name, verdict, *reason = line.split()
            if verdict not in ALLOWED or (verdict != "pass" and not reason):
                sys.exit(f"{path}: {name} needs pass, or skip or either with a reason")
            expected[name] = verdict
    return expected


def cases(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for test in suite:
        if isinstance(test, unittest.TestSuite):
            yield from cases(test)
        else:
            yield test


def load_neutral_tests() -> dict[str, unittest.TestCase]:
    sys.argv[1:] = ["--dev", "anyv0"]
    importlib.import_module("args_parser").parser.parse_args()
    suite = unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module("tests"))
    named = {case.id().removeprefix("tests."): case for case in cases(suite)}
    return {name: case for name, case in named.items() if not name.startswith(VENDOR_MODULES)}


def run(name: str, case: unittest.TestCase) -> tuple[str, str]:
    """Gives the verdict, and what the suite said about it."""
    result = unittest.TestResult()
    random.seed(name)  # The suite draws its sizes at random.
    case.run(result)
    problems = result.errors + result.failures
    if problems:
        return "fail", "\n" + "".join(trace for _, trace in problems)
    if result.skipped:
        return "skip", result.skipped[0][1]
    return "pass", ""


def main() -> int:
    expected = read_expected(Path(sys.argv[1]))
    patterns = sys.argv[2:] or [""]
    tests = load_neutral_tests()
    wrong = [f"{name}: listed, but not in the suite" for name in expected.keys() - tests.keys()]
    totals: Counter[str] = Counter()

    for name in [name for name in tests if any(pattern in name for pattern in patterns)]:
        print(name, end=" ")
        # Popped, so that a test's verbs objects go with it.
        verdict, remark = run(name, tests.pop(name))
        print(verdict, remark)
        totals[verdict] += 1
        if verdict not in ALLOWED.get(expected.get(name, ""), set()):
            wrong.append(f"{name}: {verdict}, but listed as {expected.get(name, 'nothing')}")

    print(f"{totals['pass']} passed, {totals['skip']} skipped, {totals['fail']} failed")
    print(*wrong, sep="\n")
    return 1 if wrong or not totals else 0


if __name__ == "__main__":
    sys.exit(main())
