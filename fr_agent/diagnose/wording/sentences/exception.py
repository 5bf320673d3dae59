"""The sentences of `exception`."""

from fr_agent.diagnose.analysis.origins import alike
from fr_agent.diagnose.cause import Cause
from fr_agent.diagnose.state import errors
from fr_agent.diagnose.state.failure import Failure
from fr_agent.diagnose.view import View
from fr_agent.diagnose.wording import phrases
from fr_agent.diagnose.wording.phrases import SHOWN, headline, name, place, verb, within
from fr_agent.diagnose.wording.words import Sentences, Words
from fr_agent.model import WORKER_EXIT, Error, Side


def _of_worker(view: View, failures: list[Failure]) -> str:
    error = failures[0].error
    how = "ended unexpectedly" if error.type == WORKER_EXIT else f"was killed by {error.type}"
    memory = f" ({error.message})" if error.message else ""
    whose = name(view, {failure.rank for failure in failures})
    return f"{whose} lost {error.where}, which {how}{memory}{within(error.frames)}"


def _one_error(view: View, failures: list[Failure]) -> str:
    error, rank = failures[0].error, view.ranks[failures[0].rank]
    if errors.worker_death(error) and error.source != "child":
        return _of_worker(view, failures)
    did = "failed with" if error.source in ("operation", "device") else "raised"
    ranks = {failure.rank for failure in failures}
    text = f"{name(view, ranks)} {did} {headline(error)}"
    text += within(error.frames) + (f", on {error.where}" if error.where else "")
    if (outside := errors.outside_cause(error)) and outside[1] is not error:
        text += f", after {headline(outside[1])}"
    if error.source != "trapped":
        return text
    if rank.facts.exit:
        return f"{text}, and {phrases.how_it_ended(rank.facts.exit)} before that reached any hook"
    how = "still" if rank.working else "stuck"
    return f"{text}, and {verb(ranks, 'is', 'are')} {how} in cleanup at {place(rank.stack)}"


def _after_a_workers_death(error: Error, hosts: str) -> str:
    if error.type == "SIGBUS":
        return f"check for a full /dev/shm on {hosts}, or a truncated mapped file"
    if error.type == "SIGKILL" and error.message:
        return "use fewer or smaller workers, or raise the job's memory limit"
    if error.type == "SIGKILL":
        return f"look for an out-of-memory kill in the kernel log of {hosts}"
    line = place(error.frames)
    return f"fix the native code that {line} calls" if line else "see that rank's log for why"


def _outside_step(part: str, error: Error, hosts: str) -> str:
    if part == "storage" and error.file:
        mount = f" and its mount {phrases.mount(error.file)}" if error.file.mount else ""
        return f"check {error.file.path}{mount} on {hosts}"
    line = place(error.frames) or "it"
    return {
        "storage": f"check the storage that {line} uses on {hosts}",
        "memory": f"check the free memory of {hosts}, and how much {line} asks for",
        "network": f"check the service that {line} calls, and whether {hosts} can reach it",
    }[part]


def _step(view: View, cause: Cause[None]) -> str:
    error = cause.origins[0].error
    hosts, line = phrases.hosts(view, cause.culprits or cause.suspects), place(error.frames)
    if cause.blame == "machine":
        return f"drain {hosts}"
    if errors.worker_death(error):
        return _after_a_workers_death(error, hosts)
    if outside := errors.outside_cause(error):
        return _outside_step(outside[0], error, hosts)
    return f"{'fix' if cause.blame == 'code' else 'start from'} {line or 'this error'}"


def _raised(view: View, cause: Cause[None]) -> Words:
    groups = alike(cause.origins)
    summary = f"{'; '.join(_one_error(view, group) for group in groups[:SHOWN])}."
    summary += " It is a tie: the evidence does not show which came first." * cause.tie
    summary += {
        "all_raised_alike": " Every rank seen here failed alike, so it may have begun elsewhere.",
        "side_error": " The job goes on.",
    }.get(cause.reason, "")
    sides = [Side(sorted({f.rank for f in g}), headline(g[0].error)) for g in groups if cause.tie]
    return Words(summary, sides, step=_step(view, cause))


SENTENCES: Sentences = {
    "raised": (_raised, "{step}."),
    "worker_died": (_raised, "{step}."),
    "storage_error": (_raised, "{step}."),
    "memory_error": (_raised, "{step}."),
    "network_error": (_raised, "{step}."),
    "all_raised_alike": (_raised, "{step}."),
    "store_timeout": (_raised, "{step}."),
    "side_error": (_raised, "{step}."),
}
