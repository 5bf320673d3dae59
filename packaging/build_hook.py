"""Compiles the hook's native library and adds the start-up file, for both distributions."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGING = Path(__file__).resolve().parent
NATIVE = PACKAGING.parent / "fr_agent" / "hook" / "native"
LIBRARY = NATIVE / "libfr_agent.so"


class NativeLibrary(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data["force_include"][str(PACKAGING / "fr_agent_hook.pth")] = "fr_agent_hook.pth"
        LIBRARY.unlink(missing_ok=True)
        flags = ["-O2", "-shared", "-fPIC", "-fexceptions", "-fvisibility=hidden", "-pthread"]
        sources = sorted(map(str, NATIVE.glob("*.c")))
        compiler = shlex.split(os.environ.get("CC", "cc"))
        try:
            subprocess.run([*compiler, *flags, *sources, "-ldl", "-o", str(LIBRARY)], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"fr-agent is built without its native library: {error}")
            return
        if version != "editable":
            build_data["force_include"][str(LIBRARY)] = f"fr_agent/hook/native/{LIBRARY.name}"
            # The library does not link to Python, so one wheel serves every interpreter.
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-{platform}"
