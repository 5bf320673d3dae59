"""From what a rank says about its environment to a GPU's UUID, or to None."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fr_agent.gpu.mapping import MAX_LIST_CHARACTERS, Inventory, resolve
from fr_agent.gpu.messages import Device
from fr_agent.model import GpuHint

A, B, C, D = UUIDS = ["GPU-aa11-0", "GPU-aa22-1", "GPU-cc33-2", "GPU-dd44-3"]
DEVICES = [Device(index, uuid, "H100", (0, 16 + index, 0)) for index, uuid in enumerate(UUIDS)]
HOST = Inventory(DEVICES)


def changed(index, **fields):
    return Inventory([replace(d, **fields) if d.index == index else d for d in DEVICES])


def gpu(visible, local_rank=-1, inventory=HOST, **hint):
    return resolve(GpuHint(visible_devices=visible, local_rank=local_rank, **hint), inventory)


@pytest.mark.parametrize("uuid", [C, "cc33-2", "CC33-2"])
def test_the_uuid_from_torch_outranks_the_environment(uuid):
    assert gpu("0", uuid=uuid) == C


@pytest.mark.parametrize("uuid", ["ee55-4", "cc33", "GPU-"])
def test_an_unknown_uuid_does_not_fall_back_on_the_environment(uuid):
    assert gpu("0", uuid=uuid) is None


@pytest.mark.parametrize("visible", [None, "", " ", "-1", "NoDevFiles", ",0"])
def test_a_job_without_visible_devices_has_no_gpu(visible):
    assert gpu(visible, 0) is None
    assert gpu(visible, 0, Inventory(DEVICES[:1]), container_devices=A) is None


@pytest.mark.parametrize(
    ("visible", "local_rank", "expected"),
    [
        ("2", -1, C),
        ("2", 3, C),
        ("3,1", 0, D),
        ("3, 1", 1, B),
        ("3,1", 2, None),
        ("3,1", -1, None),
        (f"{D},{A}", 1, A),
        ("GPU-cc", -1, C),
        ("GPU-aa2,GPU-DD", 1, D),
        ("GPU-aa", -1, None),
        ("GPU-", -1, None),
    ],
)
def test_the_only_entry_or_the_local_ranks_is_chosen(visible, local_rank, expected):
    assert gpu(visible, local_rank) == expected


@pytest.mark.parametrize(
    ("visible", "local_rank", "expected"),
    [
        ("0,2,-1,1", 1, C),
        ("0,2,-1,1", 3, None),
        ("0,2,9,1", 2, None),
        ("0,2,9,1", 3, None),
        ("1,", -1, B),
        ("1,none,2", -1, B),
        ("9,1", 1, None),
        (f"{A},GPU-ee,{C}", 0, A),
        (f"{A},GPU-ee,{C}", 2, None),
        (f"{A},GPU-ee", 1, None),
    ],
)
def test_entries_from_the_first_invalid_one_do_not_count(visible, local_rank, expected):
    assert gpu(visible, local_rank) == expected


@pytest.mark.parametrize("visible", ["0,0", f"{A},GPU-aa1", "0,1x", "0,+1", f"0,{B}", "\u0661"])
def test_repeats_and_odd_spellings_are_not_guessed_at(visible):
    assert [gpu(visible, local_rank) for local_rank in (0, 1)] == [None, None]


def test_a_list_beyond_the_limit_is_refused():
    assert gpu("0" + "," * MAX_LIST_CHARACTERS) is None


def test_indices_follow_the_bus():
    assert gpu("3", inventory=changed(0, pci_address=(1, 0, 0))) == A
    assert gpu("3", inventory=changed(0, pci_address=None)) is None


def test_indices_among_different_models_need_bus_order():
    mixed = changed(0, name="T400")
    assert gpu("1", inventory=mixed) is None
    assert gpu("1", inventory=mixed, device_order="FASTEST_FIRST") is None
    assert gpu("1", inventory=mixed, device_order="PCI_BUS_ID") == B
    assert gpu("1", inventory=mixed, container_devices="1,2") == C
    assert gpu("1", inventory=Inventory([replace(d, name="") for d in DEVICES])) is None


def test_indices_need_every_gpu_identified_and_uuids_do_not():
    partial = Inventory(DEVICES[1:], complete=False)
    assert gpu("0", inventory=partial) is None
    assert gpu(B, inventory=partial) == B
    assert gpu("0", inventory=partial, container_devices=C) == C


@pytest.mark.parametrize(
    ("container", "visible", "expected"),
    [
        ("all", "1", B),
        ("2,3", "0", C),
        ("3,2", "0", C),
        (f"{D},{B}", "1", D),
        ("2,3", "2", None),
        ("2,7", "0", None),
        (f"{D},GPU-ee55-4", "0", None),
        ("2,3", A, None),
        ("0:1", "0", None),
        ("void", "0", None),
        ("none", "0", None),
        ("", "0", None),
        ("/var/run/nvidia-container-devices", "0", None),
        ("void", B, B),
    ],
)
def test_a_host_daemon_counts_within_the_ranks_container(container, visible, expected):
    assert gpu(visible, container_devices=container) == expected


def test_a_daemon_in_a_container_does_not_take_its_indices_for_the_hosts():
    inside = Inventory([replace(d, index=d.index - 2) for d in DEVICES[2:]], True, "2,3")
    assert gpu("1", inventory=inside, container_devices="2,3") == D
    for elsewhere in ("0,1", "all", None):
        assert gpu("1", inventory=inside, container_devices=elsewhere) is None


@pytest.mark.parametrize("container", ["2,3", f"{C},{D}"])
def test_a_container_that_sees_more_than_it_was_given_is_not_counted_in(container):
    privileged = Inventory(DEVICES, True, container)
    assert gpu("0", inventory=privileged, container_devices=container) is None


def test_a_mig_instance_maps_to_its_whole_gpu():
    split = changed(1, mig=True, mig_uuids=("MIG-1111-a", "MIG-2222-b"))
    for visible in ("MIG-2222-b", "MIG-11", f"MIG-{B}/1/0", "MIG-1111-a,MIG-2222-b"):
        assert gpu(visible, inventory=split) == B
    assert gpu(None, inventory=split, uuid="2222-b") == B
    for visible in ("MIG-3333-c", f"{A},MIG-1111-a", "0", "1"):
        assert gpu(visible, 0, split) is None


LISTS = (
    st.none()
    | st.text(max_size=12)
    | st.lists(st.sampled_from([*UUIDS, *"01239", "-1", "", "GPU-", "MIG-", "all"])).map(",".join)
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(LISTS, LISTS, st.integers(-2, 5), st.permutations(DEVICES))
def test_any_hint_gives_a_known_gpu_or_none_whatever_the_order_of_discovery(
    visible, container, local_rank, shuffled
):
    answer = gpu(visible, local_rank, container_devices=container)
    assert answer in (None, *UUIDS)
    assert answer == gpu(visible, local_rank, Inventory(shuffled), container_devices=container)
