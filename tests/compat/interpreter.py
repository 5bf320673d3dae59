"""The Python under test."""

import json
import subprocess

from tests.support import ROOT

_DESCRIBE = """
import importlib.metadata, json, platform, sys
folders = [folder for folder in sys.path if folder.endswith(("site-packages", "dist-packages"))]
print(json.dumps([platform.python_version(), importlib.metadata.version("torch"), folders]))
"""


class Interpreter:
    """A new environment with another Python's packages, and this checkout's hook installed.

    PYTHONPATH would not do: CPython's tests start most of their children with -I or -E.
    """

    def __init__(self, python, folder):
        described = subprocess.check_output([python, "-I", "-c", _DESCRIBE])
        version, torch, packages = json.loads(described)
        self.name = f"python-{version}-torch-{torch}"
        subprocess.run([python, "-I", "-m", "venv", "--without-pip", folder], check=True)
        self.path = str(folder / "bin" / "python")
        (site,) = folder.glob("lib/*/site-packages")
        self.start_file = site / "hook.pth"
        (site / "folders.pth").write_text("\n".join([str(ROOT), *packages]))
        self.start_file.write_text((ROOT / "packaging" / "fr_agent_hook.pth").read_text())
