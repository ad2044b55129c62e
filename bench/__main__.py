"""`python -m bench [names]`: the figures as Markdown. Each benchmark also runs alone, as `python -m bench.NAME`."""

import subprocess
import sys
import time

from bench.measure import ROOT, describe_machine, prepare_environment, select_names

TABLES = ("peer", "scale", "supervisor", "observe")
#: These print plain lines. The full fault soak, `python -m bench.faults`, takes too long to be included.
LISTINGS = {"loop": (), "reconcile": (), "faults": ("--kills", "40", "--rounds", "1")}


def run_benchmark(name: str) -> bool:
    needs_fence, start_time = name in LISTINGS, time.monotonic()
    print(f"\n### {name.capitalize()}\n\n```\n" * needs_fence, end="", flush=True)
    process = subprocess.run([sys.executable, "-m", f"bench.{name}", *LISTINGS.get(name, ())], cwd=ROOT, check=False)
    print("```\n" * needs_fence, end="", flush=True)
    print(f"{name} took {time.monotonic() - start_time:.0f} s", file=sys.stderr)
    return process.returncode == 0


def main() -> None:
    names = select_names([*TABLES, *LISTINGS])
    prepare_environment()
    print(f"Measured on {describe_machine()}")
    if failed := [name for name in names if not run_benchmark(name)]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
