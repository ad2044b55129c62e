"""Fault injection: `python -m bench.faults [NAME ...] [--kills 1000] [--seed 1]`. Exits with 1 if anything fails."""

import argparse
import gc
import json
import os
import pkgutil
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from importlib import import_module
from pathlib import Path

import buildbeat
from bench.faults import injection, kills

#: A mount namespace for the small disk and the read-only directory.
_UNSHARE = ("unshare", "--map-root-user", "--mount")


def main(argv: list[str] | None = None) -> int:
    names = [*kills.SCENARIOS, *injection.FAULTS]
    parser = argparse.ArgumentParser(
        prog="python -m bench.faults", epilog=f"names: kills environment {' '.join(names)}"
    )
    parser.add_argument("names", nargs="*")
    parser.add_argument("--kills", type=int, default=1000, help="in all, shared among the commands")
    parser.add_argument("--rounds", type=int, default=12, help="for each environment fault")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args(argv)
    groups = {"kills": list(kills.SCENARIOS), "environment": list(injection.FAULTS)}
    selected = [name for argument in options.names or groups for name in groups.get(argument, [argument])]
    if unknown := set(selected) - set(names):
        parser.error(f"unknown: {', '.join(unknown)}")
    if "FAULTS_MAY_MOUNT" not in os.environ and _can_unshare():
        command = [*_UNSHARE, sys.executable, "-m", __name__, *(sys.argv[1:] if argv is None else argv)]
        return subprocess.call(command, env=os.environ | {"FAULTS_MAY_MOUNT": "1"}, cwd=Path(__file__).parents[2])
    _prepare_environment()
    failed = 0
    for name in selected:
        summary = (
            _run_kills(name, options.kills, options.seed) if name in kills.SCENARIOS else _run_fault(name, options)
        )
        print(name, json.dumps({"failed": 0, **summary}), flush=True)
        failed += summary["failed"]
    return int(failed > 0)


def _run_kills(name: str, total: int, seed: int) -> Counter[str]:
    """Run a third of the kills under the default sandbox."""
    count, summary = max(1, total * kills.SCENARIOS[name].share // 20), Counter[str]()
    for sandbox, kill_count in (("auto", count // 3), ("off", count - count // 3)):
        if kill_count:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
                summary += kills.run_soak(Path(directory).resolve(), name, kill_count, seed, sandbox)
    return summary + Counter({"sandbox auto": count // 3})


def _run_fault(name: str, options: argparse.Namespace) -> Counter[str]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        return injection.run_fault(Path(directory).resolve(), name, options.rounds, options.seed)


def _can_unshare() -> bool:
    probe = [*_UNSHARE, "mount", "-t", "tmpfs", "tmpfs", tempfile.gettempdir()]
    return bool(shutil.which("unshare")) and subprocess.run(probe, capture_output=True, check=False).returncode == 0


def _prepare_environment() -> None:
    """Ignore the machine's Git settings and agents, and import once what every forked command needs."""
    os.environ |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "XDG_CONFIG_HOME": os.devnull}
    for role in ("AUTHOR", "COMMITTER"):
        os.environ |= {f"GIT_{role}_NAME": "bench", f"GIT_{role}_EMAIL": "bench@example.invalid"}
    module_names = (module.name for module in pkgutil.walk_packages(buildbeat.__path__, "buildbeat."))
    for name in ("anyio._backends._asyncio", *(name for name in module_names if "__main__" not in name)):
        import_module(name)
    gc.freeze()  # or each fork would copy the pages that the collector walks
