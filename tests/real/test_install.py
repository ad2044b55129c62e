"""Each distribution format includes the presets and templates, and works without the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.real

ROOT = Path(__file__).parents[2]


def run_program(*argv, cwd, **env):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(argv, cwd=cwd, env=inherited | env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("distribution_format", ["wheel", "sdist", "git"])
def test_the_demo_runs_when_installed_outside_the_checkout(distribution_format, tmp_path):
    if distribution_format == "git":
        source = f"git+{ROOT.as_uri()}"
    else:
        run_program(
            sys.executable,
            "-m",
            "build",
            "--no-isolation",
            f"--{distribution_format}",
            "-o",
            tmp_path / "dist",
            cwd=ROOT,
        )
        (source,) = (tmp_path / "dist").iterdir()
    bin_directory = tmp_path / "venv/bin"
    run_program(sys.executable, "-m", "venv", bin_directory.parent, cwd=tmp_path)
    run_program(bin_directory / "pip", "install", "--constraint", ROOT / "requirements.lock", source, cwd=tmp_path)

    assert "enter-wait-merge" in run_program(bin_directory / "buildbeat", "demo", cwd=tmp_path, TMPDIR=str(tmp_path))
