"""Writes a backlog and runs the loop over it."""

import shlex

from bench.loop import BACKLOG, format_backlog

#: A shell prefix that sets `$card` to the id of the worker's card.
CARD = 'card=$(basename "$PWD" | sed "s/^RUN-//; s/-[0-9]*$//"); '
BUILD = CARD + "echo built > src/$card"


def write_backlog(project, *rows, builder=BUILD, path=BACKLOG, workers=None, **settings):
    """Write the backlog and the config. A row is `ID | text [| status]`. The profile is `quick` without a reviewer."""
    settings.setdefault("workflow", "verified" if "reviewer" in (workers or {}) else "quick")
    project.write_config({"builder": builder, "verifier": "true", **(workers or {})}, **settings)
    lines = "".join(f"| {row} | 📋 Todo |\n" if row.count("|") < 2 else f"| {row} |\n" for row in rows)
    return project.write_file(path, format_backlog([]) + lines)


def run_loop(project, *args, expected_status=0):
    """Run `loop go` and return the ids of the Runs that it executed."""
    return [run["run"] for run in project.run_json("loop", "go", *args, expected_status=expected_status)["runs"]]


def read_status_cells(path):
    return [line.split("|")[-2].strip() for line in path.read_text().splitlines()[2:]]


def get_skip_reasons(project, *args):
    return {card["id"]: card["reason"] for card in project.run_json("next", *args)["others"]}


def get_skip_kinds(project, *args):
    return {card["id"]: card["kind"] for card in project.run_json("next", *args)["others"]}


def merge_run(project, run):
    project.run_cli("approve", "--run", run)
    project.run_git("merge", "-q", "--no-edit", f"run/{run}")


def create_blocking_builder(tmp_path):
    """Return a builder that writes its process id to `tmp_path/CARD`, then waits for `tmp_path/open`.

    It requires `sandbox="off"`, because `tmp_path` is outside the worktree.
    """
    directory = shlex.quote(str(tmp_path))
    write_pid = f"echo $$ > {directory}/pid$$; mv {directory}/pid$$ {directory}/$card"
    return f"{CARD}{write_pid}; until test -e {directory}/open; do sleep 0.05; done; {BUILD}"
