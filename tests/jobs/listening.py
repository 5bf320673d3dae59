"""Listens to a process group's calls, as an adapter does."""

from fr_agent.hook.adapters.pytorch import groups, interceptor
from fr_agent.hook.core.adapter import Adapter


def listen(group, subscriber):
    adapter = Adapter("listener", "Listens", ran_on="")
    adapter.runs = True
    made = groups.Group(None, group, group.group_name, 0, group.size(), [])
    interceptor.subscribe(made, adapter, subscriber)
    return adapter
