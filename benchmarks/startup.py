"""Start-up of a Python process that is not a rank.

Times `python -c pass` in empty virtual environments, where no other package has already imported
what the hook needs. One has no hook, one has the wheel's .pth file, and one gets the hook as
`fr-agent run` gives it, through sitecustomize. The three alternate, with bytecode already cached.
"""

import shutil
import subprocess
import time
import venv
from statistics import median

from benchmarks.rig import ROOT, BenchmarkError, environment, scratch
from benchmarks.table import Row, alternate, excess, spread
from fr_agent.launch import HOOK_PATH

_IS_HOOKED = "import sys; print('fr_agent.hook.core.startup' in sys.modules)"


def run(quick: bool) -> list[Row]:
    with scratch() as folder:
        for name in ("bare", "installed"):
            venv.create(folder / name, symlinks=True)
        (packages,) = (folder / "installed").glob("lib/*/site-packages")
        (packages / "fr_agent").symlink_to(ROOT / "fr_agent")
        shutil.copy(ROOT / "packaging" / "fr_agent_hook.pth", packages)
        on = environment(FR_AGENT_SOCKET=str(folder / "agent.sock"))
        variants = {
            "none": ("bare", environment()),
            "the .pth file": ("installed", on),
            "`run`'s sitecustomize": ("bare", on | {"PYTHONPATH": str(HOOK_PATH)}),
        }

        def python(variant: str, code: str) -> str:
            name, env = variants[variant]
            command = [str(folder / name / "bin" / "python"), "-c", code]
            return subprocess.check_output(command, env=env, cwd=folder, text=True).strip()

        def start_ms(variant: str) -> float:
            began = time.perf_counter()
            python(variant, "pass")
            return (time.perf_counter() - began) * 1e3

        for variant in variants:
            if python(variant, _IS_HOOKED) != str(variant != "none"):
                raise BenchmarkError(f"the hook is not as it should be with {variant}")
        runs = alternate(list(variants), 15 if quick else 80, start_ms)
    baselines = runs.pop("none")
    return [
        Row(
            f"Start-up of a Python that is no rank, through {variant}",
            spread(excess(times, baselines), " ms", "+.1f"),
            f"no hook: {spread(baselines, ' ms')}",
            "at most +5 ms",
            median(excess(times, baselines)) <= 5,
        )
        for variant, times in runs.items()
    ]
