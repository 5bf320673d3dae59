"""Archives of dumps."""

import io
import pickle
import tarfile
import zipfile

from tests.builders import dump
from tests.dump_folders import hang

DUMPS = [pickle.dumps(dump(hang(rank), world=4)) for rank in range(4)]


def tar(files):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for name, data in files:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def zipped(files, method=zipfile.ZIP_DEFLATED, stream=io.BytesIO, zip64=False):
    with zipfile.ZipFile(out := stream(), "w", method) as archive:
        for name, data in files:
            with archive.open(name, "w", force_zip64=zip64) as member:
                member.write(data)
    return out.getvalue()


def named(pattern="trace_{}"):
    return [(pattern.format(rank), data) for rank, data in enumerate(DUMPS)]
