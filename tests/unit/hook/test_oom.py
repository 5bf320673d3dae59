import pytest

from fr_agent.hook.adapters.children.oom import OomKills

V1 = "4:cpu:/other\n3:memory:/job\n0::/\n", "/sys/fs/cgroup/memory/job/memory.oom_control"
V2 = "0::/job\n", "/sys/fs/cgroup/job/memory.events"
MOUNTED_AT_ITS_OWN = "0::/job\n", "/sys/fs/cgroup/memory.events"


def before_and_after_a_kill(cgroup, counter, readers_cgroup):
    files = {"/proc/7/cgroup": cgroup, "/proc/self/cgroup": readers_cgroup}
    files[counter] = "oom_kill_disable 0\noom_kill 2\n"
    kills = OomKills(lambda path: files.get(path, "").encode(), 7)
    kills.sample()
    before = kills.rose()
    files[counter] = "oom_kill_disable 0\noom_kill 3\n"
    return before, kills.rose()


@pytest.mark.parametrize(("cgroup", "counter"), [V1, V2, MOUNTED_AT_ITS_OWN])
def test_only_a_new_kill_counts(cgroup, counter):
    assert before_and_after_a_kill(cgroup, counter, cgroup) == (False, True)


def test_a_kill_in_the_readers_own_container_is_not_another_cgroups():
    assert before_and_after_a_kill(*MOUNTED_AT_ITS_OWN, "0::/\n") == (False, False)
    assert before_and_after_a_kill(*V2, "0::/\n") == (False, True)
