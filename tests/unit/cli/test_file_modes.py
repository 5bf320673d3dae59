"""Files that may hold backtraces are not for every user of the machine."""

import os
import stat
from argparse import Namespace

import pytest

from fr_agent.cli import verdict
from fr_agent.cli.options import write_file
from fr_agent.dumps.write import write_dump
from fr_agent.sources.inspection import saved
from fr_agent.store.incidents import load
from tests.support import ROOT

STORED = ROOT / "tests" / "data" / "format-1.incident"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(("umask", "expected"), [(0o022, 0o640), (0o000, 0o640), (0o077, 0o600)])
def test_pages_reports_dumps_and_inspections_are_as_private_as_incidents(tmp_path, umask, expected):
    before = os.umask(umask)
    try:
        verdict.show(load(STORED), Namespace(json=True, html=tmp_path / "page.html"))
        write_file(tmp_path / "report.json", b"{}")
        write_dump(tmp_path / "trace_0", [], {})
        saved.save(tmp_path, load(STORED))
    finally:
        os.umask(before)
    assert list(map(mode, tmp_path.iterdir())) == [expected] * 4


def test_a_file_that_the_user_has_made_keeps_its_mode(tmp_path):
    report = tmp_path / "report.json"
    report.write_text("an earlier, longer report")
    report.chmod(0o664)
    write_file(report, b"{}")
    assert (mode(report), report.read_text()) == (0o664, "{}")
