"""Records in a clone whose checkout has other line endings than the one that wrote them."""

import pytest

from buildbeat.common.newlines import compute_text_digest, matches_text_digest
from buildbeat.common.record import compute_digest
from tests.support.backlog import merge_run, run_loop, write_backlog
from tests.support.project import RUN, WORK

PLAN = f"delivery/work/{WORK}/plan.md"


def test_autocrlf_clone_has_no_drift_and_preserves_acceptances(project, tmp_path):
    write_backlog(project, "US-1 | a")
    merge_run(project, *run_loop(project))
    run_loop(project)
    project.commit_paths()
    project.run_git("clone", "-q", "-c", "core.autocrlf=true", ".", str(tmp_path / "clone"))
    project.root = tmp_path / "clone"
    assert b"\r\n" in (project.root / "delivery/work/US-1/decisions.jsonl").read_bytes()
    assert project.run_json("audit")["drift"] == []
    assert {row["work"]: row["stage"] for row in project.run_json("overview")} == {
        "US-1": "MERGED",
        WORK: "READY_TO_RUN",
    }

    project.write_config()
    project.start_run()
    project.write_file(PLAN, "# Build the app\n")
    project.run_cli("approve", "--run", RUN)
    project.write_file("delivery/work/US-1/plan.md", "# Another plan\r\n")
    assert [drift["work"] for drift in project.run_json("audit", expected_status=1)["drift"]] == ["US-1"]


@pytest.mark.parametrize("original", [b"a\nb\n", b"a\r\nb\r\n", b"a\r\nb\n"])
def test_digest_matches_after_newline_conversion_but_not_after_an_edit(original):
    recorded_digest = compute_text_digest(original)
    assert all(matches_text_digest(data, recorded_digest) for data in (original, b"a\nb\n", b"a\r\nb\r\n"))
    assert not any(matches_text_digest(data, recorded_digest) for data in (b"a\rb\n", b"a\nb", b"a\nc\n"))
    assert matches_text_digest(original, compute_digest(original))
