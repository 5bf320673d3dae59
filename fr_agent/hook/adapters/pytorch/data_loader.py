"""PyTorch's DataLoader handles its workers' signals itself."""

from __future__ import annotations

from _signal import SIGBUS, SIGFPE, SIGSEGV  # type: ignore[import-not-found]

from fr_agent.hook.adapters.children import worker_crashes, worker_deaths
from fr_agent.hook.core.adapter import Adapter

_SIGNALS = "torch.utils.data._utils.signal_handling"

adapter = Adapter(
    __name__,
    "Keeps the evidence of a loader worker's death",
    ran_on="PyTorch 2.13.0",
    misses="where a loader's worker crashed",
    frames={"loader": ("/torch/utils/data/",), "idle_worker": ("_worker_loop",)},
)
adapter.observe(
    _SIGNALS,
    "_set_worker_signal_handlers",
    "Puts the worker's handlers back in front of PyTorch's, which pass nothing on",
    lambda *_: None,
    lambda *_: worker_crashes.catch(SIGSEGV, SIGBUS, SIGFPE),
)
adapter.observe(
    _SIGNALS,
    "_error_if_any_worker_fails",
    "Reports the death before the loader's error ends the rank",
    lambda *_: None,
    raised=lambda *_: worker_deaths.look(),
)
