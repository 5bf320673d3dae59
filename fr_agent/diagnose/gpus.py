"""Joins NVML to the records: what a rank's stream is doing, and faults of its GPU."""

from fr_agent.diagnose.standing import Job
from fr_agent.model import Finding, GpuEvent, Rank, StreamState
from fr_agent.text import sentence

# None of these has been calibrated on hardware.
TRANSFER_BYTES_PER_SECOND = 250e6
BUSY_SHARE = 0.1
SPIN_BUSY_SHARE = 0.8
SPIN_MEMORY_SHARE = 0.03
SPIN_POWER_SHARE = 0.5

_CLEANUP_XID = 45  # follows any kill or other fault
_RELEVANT_SECONDS = 60.0  # before the rank's last progress


def stream_state(rank: Rank) -> StreamState:
    gpu = rank.gpu
    if gpu is not None and gpu.status == "lost":
        return "lost"
    if gpu is None or gpu.status != "ok" or gpu.busy is None:
        return "unknown"
    traffic = (gpu.nvlink_bytes_per_second or 0) + (gpu.pcie_bytes_per_second or 0)
    if rank.pending and traffic >= TRANSFER_BYTES_PER_SECOND:
        return "transferring"
    if gpu.busy < BUSY_SHARE:
        return "idle"
    # A hung kernel is 100% busy too, but touches little memory and draws little power.
    power = (
        gpu.power_watts / gpu.power_limit_watts
        if gpu.power_watts and gpu.power_limit_watts
        else None
    )
    if (gpu.memory_busy or 0) > SPIN_MEMORY_SHARE or (power or 0) > SPIN_POWER_SHARE:
        return "computing"
    known = gpu.memory_busy is not None or power is not None
    return "spinning" if known and gpu.busy >= SPIN_BUSY_SHARE else "unknown"


def _event(job: Job, rank: Rank, category: str) -> GpuEvent | None:
    until = rank.exit.at if rank.exit else job.snapshot.taken_at
    since = max(job.snapshot.started_at, until - rank.still_seconds - _RELEVANT_SECONDS)
    for event in rank.gpu.events if rank.gpu else ():
        if (
            event.category == category
            and event.xid != _CLEANUP_XID
            and since <= event.at <= until + 2
        ):
            return event
    lost = category == "hardware" and rank.gpu is not None and rank.gpu.status == "lost"
    return GpuEvent("hardware", "the GPU is lost", until) if lost else None


def _fault(job: Job, events: dict[int, GpuEvent], hardware: bool) -> Finding:
    culprits = sorted(events)
    first = job.ranks[culprits[0]]
    gpu = first.gpu.uuid if first.gpu else "its GPU"
    return Finding(
        kind="gpu_fault",
        severity="critical" if hardware else "warning",
        culprit_ranks=culprits,
        waiting_ranks=[],
        summary=f"{sentence(job.name(culprits))} has a fault on {gpu}: {events[first.rank].text}.",
        advice=f"drain {first.host or 'this node'}, and restart the job without it."
        if hardware
        else "a kernel misbehaved. Run with CUDA_LAUNCH_BLOCKING=1 to find its line.",
        blame="machine" if hardware else "code",
    )


def apply(job: Job, findings: list[Finding]) -> list[Finding]:
    """The findings, with a GPU's fault in place of whatever it caused."""
    ranks = [rank for rank in job.ranks.values() if rank.gpu]
    broken = {rank.rank: event for rank in ranks if (event := _event(job, rank, "hardware"))}
    misused = {rank.rank: event for rank in ranks if (event := _event(job, rank, "application"))}
    misused = {number: event for number, event in misused.items() if number not in broken}
    kept = findings
    if broken:
        fault, kept = _fault(job, broken, hardware=True), []
        for finding in findings:
            # Peers of a broken GPU get CUDA and NCCL errors of their own.
            unclear = finding.blame != "code" and finding.kind in ("exception", "rank_died")
            if set(finding.culprit_ranks) <= broken.keys() or unclear:
                waiting = {*fault.waiting_ranks, *finding.waiting_ranks}
                fault.waiting_ranks = sorted(waiting - broken.keys())
                fault.evidence.waits += finding.evidence.waits
                fault.evidence.position = fault.evidence.position or finding.evidence.position
                blocked = (fault.evidence.blocked_seconds, finding.evidence.blocked_seconds)
                fault.evidence.blocked_seconds = max(blocked)
            else:
                kept.append(finding)
        kept.insert(0, fault)
    for finding in kept:
        for number in [n for n in finding.culprit_ranks if n in misused][:1]:
            finding.summary += f" Its GPU reported {misused[number].text}."
            finding.blame, finding.advice = "code", _fault(job, misused, hardware=False).advice
            misused = {n: event for n, event in misused.items() if n not in finding.culprit_ranks}
    return kept + ([_fault(job, misused, hardware=False)] if misused else [])
