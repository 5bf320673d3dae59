"""Finding each rank's dump in the folders that people really have."""

import gzip
import json
import os
import pickle
from pathlib import Path

import pytest

from fr_agent.dumps import files
from fr_agent.dumps.files import find_dumps, read_dump, version_note
from fr_agent.errors import DumpError

DUMP = {"version": "2.10", "pg_config": {}, "pg_status": {}, "entries": []}
PICKLE = pickle.dumps(DUMP, 2)
JSON = json.dumps(DUMP).encode()


def put(folder, name, data=PICKLE):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return path


@pytest.mark.parametrize(
    "pattern",
    [
        "trace_{}",
        "_dump_{}",
        "{}",
        "node3_rank{}.json",
        "rank{}/trace",
        "rank_{}/fr/trace.pkl",
        "rank{}/trace_0",
        "comm_lib_trace_rank_{}",
        "trace_{}.json.gz",
        "rank_0{}.pkl",
        "RANK-{}.PKL",
        "trace.rank{}.step100",
        "local_rank1_global_rank{}",
        "node_rank2/trace_{}",
        "hang_on_rank3/trace_{}",
        "job42_trace_{}_of_16",
        "trace_{}_node3.pkl",
        "{}_trace.pkl",
        "trace_{} (1).json",
        "job 2026-12-25/größe/trace_{}",
    ],
)
def test_the_rank_is_found_in_the_name(tmp_path, pattern):
    data = JSON if "json" in pattern else PICKLE
    expected = {rank: put(tmp_path, pattern.format(rank), data) for rank in (7, 12)}
    for given in [tmp_path], list(expected.values()):
        found = find_dumps(given)
        assert (found.files, found.notes) == (expected, [])
    assert read_dump(expected[7]) == DUMP


def test_the_current_folder_can_hold_the_rank(tmp_path, monkeypatch):
    monkeypatch.chdir(put(tmp_path, "rank7/trace").parent)
    assert find_dumps([Path("trace")]).files == {7: Path("trace")}


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("fault.log", b"rank 0 hung"),
        ("rank0.log", b"step 1"),
        ("rank7.log", b""),
        ("rank7.jsonl", b'{"step": 1}\n{"step": 2}\n'),
        ("train_2.txt", b"loss 0.1"),
        ("metrics_0.json", b'{"version": "2.10", "loss": 0.1}'),
        ("optimizer_5.pkl", pickle.dumps({"state": {}})),
        ("logs_3.tar.gz", b"ustar"),
        (".DS_Store", b"\0\0\0\1Bud1"),
        ("._trace_5", b"\0\5\x16\7"),
        (".ipynb_checkpoints/trace_0", PICKLE),
        ("trace_20261225120000", PICKLE),
        ("other/trace_0", b""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stray_file_is_skipped_with_a_note(tmp_path, name, data):
    expected = {rank: put(tmp_path, f"trace_{rank}") for rank in range(2)}
    put(tmp_path, name, data)
    found = find_dumps([tmp_path])
    assert found.files == expected
    [note] = found.notes
    assert str(tmp_path / name.split("/")[0]) in note


@pytest.mark.parametrize("pattern", ["trace_{}", "rank{}/trace", "trace_{}.gz"])
@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "empty"), (PICKLE[:9], "truncated"), (PICKLE[:-3], "truncated"), (bytes(99), "neither")],
    ids=["empty", "cut early", "cut late", "zeroed"],
)
def test_a_damaged_sibling_is_kept_and_reading_it_says_why(tmp_path, pattern, data, cause):
    put(tmp_path, pattern.format(0))
    path = put(tmp_path, pattern.format(1), data)
    assert find_dumps([tmp_path]).files[1] == path
    with pytest.raises(DumpError, match=f"{path}: .*{cause}"):
        read_dump(path)


def test_without_any_good_dump_the_damaged_ones_are_kept_but_logs_are_not(tmp_path):
    expected = {0: put(tmp_path, "trace_0", b""), 1: put(tmp_path, "trace_1", pickle.dumps(len))}
    put(tmp_path, "rank2.log", b"step 1")
    assert find_dumps([tmp_path]).files == expected


def test_two_dumps_for_one_rank_are_both_named(tmp_path):
    first, second = put(tmp_path, "a/trace_3"), put(tmp_path, "b/rank3.json", JSON)
    with pytest.raises(DumpError, match=f"rank 3 has two dumps: {first} and {second}"):
        find_dumps([tmp_path])


def test_one_file_reached_in_several_ways_counts_once(tmp_path):
    path = put(tmp_path, "run/trace_3")
    (tmp_path / "run/loop").symlink_to(tmp_path)
    (tmp_path / "trace_3").symlink_to(path)
    found = find_dumps([path, path, tmp_path, tmp_path / "run"])
    assert (found.files, found.notes) == ({3: path}, [])


def test_fifos_and_broken_links_do_not_block(tmp_path):
    path = put(tmp_path, "trace_0")
    os.mkfifo(tmp_path / "trace_1")
    (tmp_path / "trace_2").symlink_to("trace_2")
    found = find_dumps([tmp_path])
    assert (found.files, len(found.notes)) == ({0: path}, 2)
    with pytest.raises(DumpError, match="not a regular file"):
        read_dump(tmp_path / "trace_1")


def test_a_path_that_does_not_exist_is_an_error(tmp_path):
    for action in lambda path: find_dumps([path]), read_dump:
        with pytest.raises(DumpError, match="nowhere: No such file"):
            action(tmp_path / "nowhere")


def test_the_search_and_its_notes_are_bounded(tmp_path, monkeypatch):
    put(tmp_path, "a/" * 20 + "trace_0")
    for number in range(30):
        put(tmp_path, f"log\x1b[2J\n{number}.txt", b"text")
    found = find_dumps([tmp_path])
    assert found.files == {}
    assert "folders deep" in found.notes[0]
    assert found.notes[files.MAX_NOTES :] == ["Skipped 21 more paths."]
    assert all(note.isprintable() for note in found.notes)
    monkeypatch.setattr(files, "MAX_PATHS", 20)
    with pytest.raises(DumpError, match="after 20 files"):
        find_dumps([tmp_path])


def test_an_oversized_file_is_refused(tmp_path):
    path = put(tmp_path, "trace_0")
    os.truncate(path, 1 << 36)
    with pytest.raises(DumpError, match="larger than the limit"):
        read_dump(path)


def test_known_formats_are_silent_and_other_minors_warn():
    assert {version_note({"version": f"2.{minor}"}) for minor in range(4, 11)} == {None}
    assert "2.11 is newer" in version_note({"version": "2.11"})
    assert "2.3 is older" in version_note({"version": "2.3"})


@pytest.mark.parametrize("version", [None, "3.0", "1.5", "two", 2.1])
def test_an_unknown_major_or_a_missing_version_is_an_error(version):
    with pytest.raises(DumpError, match="format"):
        version_note({} if version is None else {"version": version})
