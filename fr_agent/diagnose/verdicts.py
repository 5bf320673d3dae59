"""Turns failures into findings, and weighs them against mismatches and stalls."""

from collections.abc import Sequence
from signal import SIGBUS, SIGKILL

from fr_agent.diagnose import frames, symptoms
from fr_agent.diagnose.error_groups import DEATH, death, group_key
from fr_agent.diagnose.failures import Failure, Failures, headline, is_trapped, recovered
from fr_agent.diagnose.hangs import Stalls
from fr_agent.diagnose.mismatches import Disagreement
from fr_agent.diagnose.standing import Job
from fr_agent.model import Evidence, Finding, Rank
from fr_agent.text import name_ranks, sentence

_SIDE_ERROR_SECONDS = 60.0  # a dead prefetch thread stalls its rank only once the queue runs dry
_MACHINE = ("uncorrectable ECC", "fallen off the bus", "NVLink error")


def _raised(job: Job, failures: list[Failure]) -> Finding:
    by_key: dict[object, list[Failure]] = {}
    for failure in failures:
        by_key.setdefault(group_key(failure.error), []).append(failure)
    told = []
    for group in list(by_key.values())[:3]:
        error, place = group[0].error, frames.place(group[0].error.frames)
        where = f" in {place}" * bool(place) + f", on {error.where}" * bool(error.where)
        verb = "failed with" if error.source in ("operation", "device") else "raised"
        text = f"{job.name({f.rank for f in group})} {verb} {headline(error)}{where}"
        rank = job.ranks[group[0].rank]
        if error.source == "trapped" and rank.exit:
            text += f", and {symptoms.how_it_ended(rank)} before that reached any hook"
        elif error.source == "trapped":
            stuck = frames.place(frames.main_frames(rank))
            text += f", and is {'still' if rank.working else 'stuck'} in its cleanup at {stuck}"
        told.append(text)
    first = failures[0].error
    hardware = any(sign in first.message for sign in _MACHINE)
    unclear = (
        first.source == "operation"
        or symptoms.from_communication(first)
        or "CUDA error" in first.message
    )
    place = frames.place(first.frames)
    return Finding(
        kind="exception",
        severity="critical",
        culprit_ranks=sorted({failure.rank for failure in failures}),
        waiting_ranks=[],
        summary=f"{sentence('; '.join(told))}.",
        advice="drain this node."
        if hardware
        else f"{'start from' if unclear else 'fix'} {place or 'this error'}.",
        blame="machine" if hardware else "unknown" if unclear else "code",
    )


def _died(job: Job, failures: list[Failure]) -> Finding:
    culprits = sorted({failure.rank for failure in failures})
    error, rank = failures[0].error, job.ranks[failures[0].rank]
    place, end = frames.place(error.frames), rank.exit
    finding = Finding("rank_died", "critical", culprits, [], "", "")
    if error.source == "native":
        how = f"was aborted by an uncaught {headline(error)}, on {error.where}"
        finding.advice = "start from the native backtrace of the throw."
    else:
        how = symptoms.how_it_ended(rank) + f" in {place}" * bool(place)
        finding.advice = "look in that node's kernel and scheduler logs for who ended it."
        if end and end.out_of_memory:
            finding.blame, finding.advice = "code", "use less memory, or raise the job's limit."
        elif end and end.signal == SIGBUS:
            finding.advice = (
                "check for a full /dev/shm or a truncated mapped file, then the memory."
            )
        elif end and end.code is not None:
            finding.advice = "see the end of that rank's log for why it exited."
        elif end and end.signal not in (None, SIGKILL, *symptoms.STOP_SIGNALS):
            finding.blame = "code" if place else "unknown"
            finding.advice = f"fix the native code that {place or 'it'} calls."
    finding.summary = f"{sentence(job.name(culprits))} {how}."
    return finding


def _hidden_error(job: Job, rank: Rank, harmless: set[object]) -> Failure | None:
    """An error that did not end the rank, but explains why it has stopped."""
    for index, error in reversed(list(enumerate(rank.errors))):
        stopped_at = (rank.exit.at if rank.exit else job.snapshot.taken_at) - rank.still_seconds
        recent = error.source in ("thread", "child") and error.at > stopped_at - _SIDE_ERROR_SECONDS
        telling = is_trapped(job, rank, error) or (recent and group_key(error) not in harmless)
        if telling and symptoms.nature(error) == "own":
            return Failure(rank.rank, index, error)
    return None


def _explain(job: Job, finding: Finding, origins: list[Failure]) -> Finding:
    """A hang or mismatch whose culprit has such an error is that error's doing."""
    named = finding.culprit_ranks or (finding.suspect_ranks if finding.kind == "mismatch" else [])
    # What the waiting ranks had too did not stop them.
    harmless: set[object] = {
        group_key(error) for n in finding.waiting_ranks[:64] for error in job.ranks[n].errors
    }
    hidden = [failure for n in named if (failure := _hidden_error(job, job.ranks[n], harmless))]
    if finding.kind != "missing_rank" or finding.severity != "critical":
        hidden = [failure for failure in hidden if failure.error.source == "trapped"]
    whole = len(hidden) == len(finding.culprit_ranks) or finding.evidence.tie
    origins += hidden
    if not hidden or not whole:
        return finding
    explained = _raised(job, hidden)
    explained.severity = finding.severity
    explained.waiting_ranks = sorted(
        {*finding.waiting_ranks, *named} - set(explained.culprit_ranks)
    )
    explained.evidence = finding.evidence
    explained.evidence.tie, explained.evidence.sides = False, []
    return explained


def _unexplained(job: Job) -> tuple[list[Finding], list[Failure]]:
    """For a job that is failing when no rank has failed by itself and nobody is missing."""
    stops = [rank.stopping_at for rank in job.ranks.values() if rank.stopping_at]
    exits = [(rank, rank.exit) for rank in job.ranks.values() if rank.exit]
    stops += [end.at for _, end in exits if end.signal in (*symptoms.STOP_SIGNALS, SIGKILL)]
    stops += [e.at for r in job.ranks.values() for e in r.errors if symptoms.nature(e) == "stop"]
    stopped_at = min(stops, default=float("inf"))
    quit_first = [
        Failure(rank.rank, DEATH, error)
        for rank, end in exits
        if end.code
        and rank.rank not in job.victims
        and not symptoms.was_stopped(rank)
        and (error := death(rank))
    ]
    if quit_first and len(quit_first) < len(job.ranks) and stops and not job.victims:
        return [_died(job, quit_first)], quit_first
    # A timeout in the store is a rank's own when every other rank has gone on, and waits for it.
    alone = [
        Failure(number, index, error)
        for number in job.victims
        for index, error in enumerate(job.ranks[number].errors)
        if error.source == "main" and symptoms.is_store_timeout(error)
    ]
    timed_out = {failure.rank for failure in alone}
    others = [rank for number, rank in job.ranks.items() if number not in timed_out]
    everyone = len(job.ranks) == job.snapshot.world_size
    if alone and others and everyone and all(job.waits_of(rank) for rank in others):
        return [_raised(job, alone)], alone
    # Its records may have gone with it, but it left without a word and its peers lost contact.
    vanished = [
        Failure(rank.rank, DEATH, error)
        for rank, end in exits
        if not (end.orderly or end.signal or end.code is not None or end.by_launcher)
        and rank.rank not in job.victims
        and (error := death(rank))
    ]
    if len(vanished) == 1 and everyone and "closed" in job.victims.values():
        return [_died(job, vanished)], vanished
    # A launcher that ends a job tells every rank. Here it left the rest to fail.
    stopped = [
        Failure(rank.rank, DEATH, error)
        for rank, end in exits
        if end.by_launcher and rank.rank not in job.victims and (error := death(rank))
    ]
    untold = all(job.ranks[number].stopping_at is None for number in job.victims)
    if stopped and untold and len(job.victims) > len(stopped):
        finding = _died(job, stopped)
        finding.advice = "its launcher sent that signal: see the launcher's log for why."
        return [finding], stopped
    fatal = {
        n: e
        for n in job.victims
        for e in job.ranks[n].errors
        if e.source in symptoms.FATAL_SOURCES
        and e.at < stopped_at
        and not recovered(job, job.ranks[n], e)
    }
    if not fatal:
        return [], []
    sizes = sorted(number for number in fatal if job.victims[number] == "sizes")
    if sizes:
        told = f"{job.name(sizes)} and a peer disagreed on a size; either may be wrong"
        advice = "make the sender and the receiver use the same size and type."
    else:
        told = f"{name_ranks(fatal)} lost contact with a peer, and no rank seen here failed first"
        advice = (
            "check the network." if everyone else "ask every node with `fr-agent status --agents`."
        )
        for node in job.snapshot.unreachable[:4]:
            its = f", with {name_ranks(node.ranks)}," if node.ranks else ""
            told += f". Node {node.host or node.address}{its} does not answer"
            advice = "check whether that node is up."
    finding = Finding(
        "mismatch" if sizes else "rank_died",
        "critical" if everyone or sizes or job.snapshot.unreachable else "warning",
        [],
        sorted(fatal),
        f"{sentence(told)}.",
        advice,
        suspect_ranks=sizes,
        blame="code" if sizes else "unknown",
    )
    return [finding], []


def _side_errors(job: Job, known: list[Failure]) -> list[Failure]:
    seen = {(failure.rank, failure.number) for failure in known}
    return [
        Failure(number, index, error)
        for number, rank in job.ranks.items()
        for index, error in enumerate(rank.errors)
        if error.source in ("thread", "child")
        or (error.source == "operation" and recovered(job, rank, error))
        if (number, index) not in seen and symptoms.nature(error) == "own"
        if rank.stopping_at is None or error.at < rank.stopping_at
    ]


def combine(
    job: Job, failed: Failures, disagreements: Sequence[Disagreement], stalls: Stalls
) -> tuple[list[Finding], set[tuple[int, int]]]:
    """Every finding but the GPUs' and the stragglers', and the errors that are origins."""
    origins, findings = list(failed.origins), []
    dead = [f for f in origins if f.number == DEATH or f.error.source == "native"]
    for failures, describe in (([f for f in origins if f not in dead], _raised), (dead, _died)):
        if failures:
            findings.append(finding := describe(job, failures))
            waiting = stalls.graph.upstream(finding.culprit_ranks)[0] if stalls.graph else []
            finding.waiting_ranks = sorted(waiting)
            blocked = job.blocked_seconds(n for n in waiting if n not in job.victims)
            finding.evidence = Evidence(blocked_seconds=blocked)
    if findings and findings[0].kind == "exception":
        _qualify(job, findings[0], failed)
    for disagreement in disagreements:
        named = disagreement.finding.culprit_ranks or disagreement.finding.suspect_ranks
        # Cleanup code that calls a collective makes a mismatch out of an exception.
        if failed.roots.isdisjoint(named) or not disagreement.at_front:
            findings.append(_explain(job, disagreement.finding, origins))
    findings += [
        _explain(job, finding, origins)
        for finding in stalls.findings
        if finding.culprit_ranks or not failed.origins
    ]
    if not findings:
        findings, found = _unexplained(job)
        origins += found
    if not any(finding.severity == "critical" for finding in findings):
        side = _side_errors(job, origins)
        origins += side
        if recent := [f for f in side if job.snapshot.taken_at - f.error.at < _SIDE_ERROR_SECONDS]:
            findings.append(warning := _raised(job, recent))
            warning.severity, warning.cause = "warning", "side error"
            warning.summary += " The job goes on."
    return findings, {(failure.rank, failure.number) for failure in origins}


def _qualify(job: Job, finding: Finding, failed: Failures) -> None:
    """Say where an exception's place as the origin is in doubt."""
    if failed.sides:
        finding.evidence.tie, finding.evidence.sides = True, failed.sides[:32]
        finding.summary += " It is a tie: the evidence does not show which came first."
    everyone_here = len(finding.culprit_ranks) == len(job.ranks) > 1 and not failed.sides
    if everyone_here and len(job.ranks) < job.snapshot.world_size:
        finding.culprit_ranks, finding.suspect_ranks = [], finding.culprit_ranks
        finding.summary += (
            " Every rank seen here failed alike, so it may have begun on another node."
        )
