"""Archives of dumps, read by a pool of processes."""

import json

import pytest

from tests.archives import DUMPS, named, tar, zipped


@pytest.fixture
def saved(tmp_path):
    def save(data, name="dumps"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save


def test_one_archive_for_each_node_on_several_cores(saved, lab):
    paths = [saved(zipped(named("a\\trace_{}")[:2]), "job.zip"), saved(tar(named()[2:3]), "b")]
    large = saved(DUMPS[3] + bytes(8 << 20), "trace_3")
    report = json.loads(lab.cli("analyze", "--json", *paths, large).stdout)
    assert (report["job"], report["coverage"]["reporting"]) == ("job", 4)
    assert report["findings"][0]["culprit_ranks"] == [1]
