"""Running a command as another user."""

from tests.support import program

DAEMON, GROUP, ALICE, BOB = 65534, 65534, 61001, 61002


def as_user(uid, reads_anything=True):
    """A member of the socket's group. Python may lie where only root can read it."""
    ids = [program("setpriv"), f"--reuid={uid}", f"--regid={GROUP}", "--clear-groups"]
    capabilities = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return ids + capabilities * reads_anything
