"""`Child`, on real processes. The functions that it runs import nothing heavy."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from data_prep.errors import DataError
from pretrain.errors import RankError, StoppedError, UserError
from pretrain.processes import Child, wait_for_all


def ended(function, *arguments, **options):
    with Child(function, *arguments, **options) as child:
        child.wait()
        return child.error("it")


@pytest.mark.parametrize(
    ("code", "kind", "message"),
    [
        ("pass", type(None), "None"),
        ("raise UserError('mend https://me:secret@host/x')", UserError, "mend https://host/x"),
        ("raise DataError('bad line')", UserError, "bad line"),
        ("open('/no/such/file')", UserError, "/no/such/file: No such file or directory"),
        ("raise StoppedError", StoppedError, "a signal stopped it; run it again to go on"),
        ("1 / 0", RankError, "it died with status 1"),
        (
            "import os; os.kill(os.getpid(), 9)",
            RankError,
            "it died with status -9; was the machine out of memory?",
        ),
    ],
)
def test_each_ending_becomes_its_error(code, kind, message):
    names = {x.__name__: x for x in (UserError, DataError, StoppedError)}
    error = ended(exec, code, names)
    assert (type(error), str(error)) == (kind, message)


def test_output_is_relayed_whole_and_standard_input_is_empty():
    pieces, code = [], "import os, sys; print('é' * 99_999, os.environ['A'], len(sys.stdin.read()))"
    assert ended(exec, code, {}, env={"A": "b"}, output=pieces.append) is None
    assert "".join(pieces) == "é" * 99_999 + " b 0\n"


def test_the_first_failure_stops_the_other_parts():
    failing = Child(exec, "raise UserError('first')", {"UserError": UserError})
    with Child(time.sleep, 600) as sleeping, failing:
        with pytest.raises(UserError, match="first"):
            wait_for_all([sleeping, failing], "a part")
        assert sleeping.poll() == -signal.SIGTERM


@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT"])
def test_an_orphan_ends_and_may_first_print_and_save(tmp_path, name):
    work = (
        "import pathlib, time\n"
        "try: pathlib.Path('begun').touch(); time.sleep(600)\n"
        "finally: print('saving'); pathlib.Path('saved').touch()"
    )
    script = (
        "import signal; from pretrain.processes import Child\n"
        f"Child(exec, {work!r}, {{}}, output=print, when_orphaned=signal.{name}).wait()"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as parent:
        while not Path(tmp_path, "begun").exists():
            assert parent.poll() is None
            time.sleep(0.02)
        (child,) = psutil.Process(parent.pid).children()
        assert os.getsid(child.pid) == child.pid and "begun" not in " ".join(child.cmdline())
        parent.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 60
        while child.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    assert Path(tmp_path, "saved").exists() == (name == "SIGINT")
