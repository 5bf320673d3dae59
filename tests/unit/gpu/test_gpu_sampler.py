"""Summaries of GPU samples, and the interval between them."""

import pytest

from fr_agent.gpu.device_state import DeviceState
from fr_agent.gpu.messages import Device, Sample
from fr_agent.gpu.monitor import GpuMonitor
from fr_agent.model import Gpu


def test_a_summary_covers_three_samples_and_never_a_stale_one():
    track = DeviceState(Device(0, "GPU-a"), stale_seconds=3, now=0)
    for second, busy in enumerate([0, 0, 0, 1, 1]):
        track.add_sample(Sample(0, second, busy=busy, throttled=("power cap",) * (second == 4)))
    assert track.summary(4).busy == pytest.approx(2 / 3)
    assert track.summary(4).throttled == ()
    assert track.summary(5.5).busy == 1
    assert track.summary(7.5) == Gpu("GPU-a", "unresponsive")
    track.add_sample(Sample(0, 5, busy=1))  # begun long ago, and held up by a call
    assert track.summary(50) == Gpu("GPU-a", "unresponsive")
    track.add_sample(Sample(0, 51, busy=0.25))
    assert track.summary(51).busy == 0.25


@pytest.mark.parametrize("interval", [0, -1, float("nan"), float("inf")])
def test_an_unusable_interval_is_refused(interval):
    with pytest.raises(ValueError, match="GPU interval"):
        GpuMonitor(interval)
