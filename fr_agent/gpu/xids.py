"""What the driver's Xid codes say about code or machine."""

from fr_agent.model import GpuEvent

HARDWARE = {
    48: "double-bit ECC error",
    64: "row remapping failed",
    74: "NVLink error",
    79: "fallen off the bus",
    94: "contained memory error",
    95: "uncontained memory error",
    119: "GSP timeout",
    120: "GSP error",
}
APPLICATION = {
    13: "engine exception",
    31: "memory page fault",
    43: "stopped processing",
    45: "cleanup after another error",
    68: "video decoder exception",
    109: "context-switch timeout",
}
WARNING = {
    63: "row remapping recorded",
    92: "many single-bit ECC errors",
}
_CONTAINED = 94


def xid_event(xid: int, at: float, *, mig: bool = False) -> GpuEvent:
    """A code that is not listed blames nothing, and so is a warning."""
    meaning = HARDWARE.get(xid) or APPLICATION.get(xid) or WARNING.get(xid)
    text = f"Xid {xid} ({meaning})" if meaning else f"Xid {xid}"
    if mig and (xid in APPLICATION or xid == _CONTAINED):  # it may be another tenant's
        return GpuEvent("warning", f"{text} in one of its MIG instances", at, xid)
    if xid in HARDWARE:
        return GpuEvent("hardware", text, at, xid)
    return GpuEvent("application" if xid in APPLICATION else "warning", text, at, xid)
