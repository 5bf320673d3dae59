"""Why `fr-agent inspect` may not read a process."""

import pytest

from fr_agent.sources.inspection import permission


@pytest.mark.parametrize(
    ("scope", "capable", "named"),
    [
        (1, False, "ptrace_scope is 1"),
        (2, False, "CAP_SYS_PTRACE"),
        (3, True, "ptrace_scope is 3"),
        (0, True, "security module"),
    ],
)
def test_yamas_settings_are_told_apart(scope, capable, named):
    assert named in permission.why_not(1000, 1000, scope, capable)[0]
