"""The bring-up command outlasts its steps, and its parts leave out no test."""

import re
import subprocess
import sys
from pathlib import Path

import bring_up

DRIVER = """
import ctypes, sys
from pathlib import Path
import bring_up

folder = Path(sys.argv[1])
ctypes.CDLL(None).prctl(bring_up._PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
run = bring_up.Run("Trial", folder / "report.md")
run.step("hangs", 1, "sh", "-c", f"setsid sleep 600 & echo $! > {folder}/orphan; sleep 600")
run.step("fails", 10, "sh", "-c", "echo '# the cause'; exit 3")
run.step("is missing", 10, folder / "no-such-program")
bring_up.TEST_SECONDS = 1
run.tests("tests", 60, "funcol", str(folder / "test_some.py"))
run.step("passes", 10, "echo", "the figures", is_shown=True)
run.allow(0)
run.step("is late", 600, "sleep", "600")
"""
TESTS = """
import ctypes, pytest

pytestmark = pytest.mark.gpu

def test_hangs_in_compiled_code():
    while True:
        ctypes.CDLL(None).sleep(600)

def test_comes_after():
    pass
"""


def test_it_goes_on_after_failures_and_hangs_and_leaves_no_process(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    subprocess.run([sys.executable, "-c", DRIVER, tmp_path], cwd=Path(__file__).parent, check=True)
    report = (tmp_path / "report.md").read_text()
    assert re.findall(r"^\| (.*) \| (.*) \| \d+ \|$", report, re.MULTILINE) == [
        ("hangs", "STOPPED at its time limit"),
        ("fails", "FAILED"),
        ("is missing", "FAILED"),
        ("tests", "FAILED (1 failed, 1 passed)"),
        ("passes", "passed"),
        ("is late", "STOPPED at its time limit"),
    ]
    assert "\n    # the cause\n" in report
    assert "\n    the figures\n" in report
    assert re.search(r"\n    FAILED \S*test_hangs_in_compiled_code", report)
    assert not Path("/proc", (tmp_path / "orphan").read_text().strip()).exists()


def test_each_test_file_is_in_one_part():
    def files(path):
        return set((bring_up.ROOT / path).rglob("test_*.py"))

    found = []
    for number in range(1, len(bring_up.PARTS) + 1):
        own = set()
        for argument in bring_up.part_arguments(number):
            path = argument.removeprefix("--ignore=")
            own = own | files(path) if path == argument else own - files(path)
        assert own
        found += own
    assert sorted(found) == sorted(bring_up.ROOT.glob("packages/*/tests/**/test_*.py"))


def test_the_smoke_set_names_tests_that_exist():
    for _, _, package, *names in bring_up.SMOKE:
        for name in bring_up.in_tests(package, names):
            path, _, test = name.partition("::")
            assert f"def {test.partition('[')[0]}" in (bring_up.ROOT / path).read_text()
