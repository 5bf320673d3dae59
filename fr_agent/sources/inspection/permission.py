"""Says what keeps this process from reading another's memory."""

import os
import re
from contextlib import suppress
from pathlib import Path

from fr_agent.errors import AgentError

_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
_CAP_SYS_PTRACE = 19
_ADD_IT = (
    "In a container, add it with `docker run --cap-add SYS_PTRACE`, or in Kubernetes with "
    "securityContext.capabilities.add."
)


def why_not(owner: int, user: int, scope: int, capable: bool) -> tuple[str, str]:
    """The cause and the advice. `scope` is Yama's setting, and 0 without Yama."""
    if scope == 3:
        return (
            "kernel.yama.ptrace_scope is 3, which forbids all tracing until the next boot",
            "Start the job under `fr-agent run`, which needs no tracing.",
        )
    if capable:
        return (
            "a security module forbids it, though this process has CAP_SYS_PTRACE",
            "Look for a denial by AppArmor or SELinux in the kernel's log.",
        )
    if owner != user:
        return (
            f"it belongs to user {owner}, and this process lacks CAP_SYS_PTRACE",
            f"Run this as that user, or with sudo. {_ADD_IT}",
        )
    if scope:
        return (
            f"kernel.yama.ptrace_scope is {scope}, and this process lacks CAP_SYS_PTRACE",
            f"Run this with sudo, or after `sudo sysctl kernel.yama.ptrace_scope=0`. {_ADD_IT}",
        )
    return "this process lacks CAP_SYS_PTRACE", f"Run this with sudo. {_ADD_IT}"


def _status(pid: int, name: str) -> str:
    found = re.search(rf"^{name}:\s+(\w+)".encode(), Path(f"/proc/{pid}/status").read_bytes(), re.M)
    return found[1].decode() if found else "0"


def check(pid: int) -> None:
    """Opening a process's memory takes the same rights as tracing it, and does nothing to it."""
    with suppress(FileNotFoundError, ProcessLookupError):
        try:
            os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
        except PermissionError:
            scope = int(_SCOPE.read_text()) if _SCOPE.exists() else 0
            capable = bool(int(_status(os.getpid(), "CapEff"), 16) >> _CAP_SYS_PTRACE & 1)
            cause, advice = why_not(int(_status(pid, "Uid")), os.geteuid(), scope, capable)
            raise AgentError(f"cannot read the stacks of process {pid}: {cause}", advice) from None
