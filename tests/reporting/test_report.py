"""The decision page, the archive, and acceptance criteria in `status`."""

import html
import re
import shutil

import pytest

from tests.support.project import RUN, WORK, make_reviewer, wait_until
from tests.support.report import PIXEL, PLAN, configure_report_workers, make_python_worker, write_report

pytestmark = pytest.mark.slow


def read_page_text(project, run=RUN):
    """Write the page of `run` and return its text without tags."""
    page = write_report(project, run).read_text().partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page)).split())


def list_unverified_claims(page):
    section = re.search(r'<section id="unverified">.*?</section>', page, re.DOTALL)[0]
    return re.findall(r"<li>(.*?)</li>", section)


def delete_runtime_directory(project):
    shutil.rmtree(project.root / ".buildbeat/runtime")


def test_page_shows_decision_with_working_approve_command(project):
    configure_report_workers(project)
    project.start_run()
    page = write_report(project).read_text()
    text = read_page_text(project)
    for expected_text in ("Ready for your decision", "3 of 3 met", "1 passing test", "merges cleanly"):
        assert expected_text in text
    assert list_unverified_claims(page) == ["The cost is unknown: no worker reported one."]
    assert "data:image/png" in page
    assert (
        {"f0-1", "tests", "shot0"} <= set(re.findall(r'href="#([\w-]+)"', page)) <= set(re.findall(r'id="(.*?)"', page))
    )
    project.run_hint(re.search(r"buildbeat approve .*? --candidate \w+", text)[0], "approve")
    assert "has ended: SUCCEEDED" in read_page_text(project)


def test_criteria_and_tests_survive_ledger_deletion_and_missing_evidence_is_listed(project):
    configure_report_workers(project)
    assert "AC-1 met: it is built (src/app.txt:1)" in project.start_run()
    project.run_cli("approve")
    delete_runtime_directory(project)
    assert "AC-2 met: it is tested (test_built)" in project.run_cli("status")
    assert [item["status"] for item in project.run_json("status")["candidate"]["criteria"]] == ["met"] * 3
    text = read_page_text(project)
    for expected_text in (
        "3 of 3 met",
        "1 of 1 passed",
        "1 test",
        "The ledger does not exist",
        "Evidence that does not exist",
        "built",
    ):
        assert expected_text in text
    project.write_file(f"delivery/work/{WORK}/plan.md", "# Something else\n")
    text = read_page_text(project)
    assert "plan.md has changed" in text and "Something else" not in text


def test_unreviewed_criteria_are_unverified_and_redacted(project):
    configure_report_workers(
        project, plan=f"{PLAN}- [ ] key-123 works\n", workers={"verifier": "false", "fixer": None}, redact=[r"key-\d+"]
    )
    project.start_run(expected_status=3)
    assert "AC-4 unverified: <REDACTED> works" in project.run_cli("status")
    for expected_text in ("Waiting for you", "0 of 1 passed", "no test report", "No review", "by evidence: AC-1, AC-2"):
        assert expected_text in read_page_text(project)
    project.run_cli("reject")
    delete_runtime_directory(project)
    assert "AC-4 unverified: <REDACTED> works" in project.run_cli("status")


def test_blocked_review_is_not_reported_as_clean(project):
    project.write_config({"reviewer": make_reviewer(status="blocked")})
    project.start_run(expected_status=3)
    project.run_cli("reject")
    delete_runtime_directory(project)
    assert re.search("did not complete its review|No review of this candidate", read_page_text(project))


def test_modified_screenshot_is_hidden_and_run_is_not_ready(project):
    configure_report_workers(project)
    project.start_run()
    (project.get_run_directory() / "screenshots/verify-1/page.png").write_bytes(PIXEL + b"more")
    assert "data:image/png" not in write_report(project).read_text()
    text = read_page_text(project)
    assert "Not ready" in text and "no longer matches its digest: page.png" in text


def test_findings_appear_at_their_lines_and_outside_the_diff(project):
    for name in ("long", "other"):
        project.write_file(f"src/{name}.txt", "".join(f"{name}-{index}.\n" for index in range(1, 60)))
    project.commit_paths("src")
    locations = [
        ("./src/long.txt", 5),
        ("src/long.txt", 40),
        ("src/other.txt", 9),
        ("../nowhere", 1),
        ("src/long.txt", 99),
    ]
    findings = [
        {"severity": "P3", "summary": f"note{index}", "file": file, "line": line}
        for index, (file, line) in enumerate(locations)
    ]
    edit = (
        "p = Path('src/long.txt'); p.write_text(p.read_text().replace('long-5.', 'five.').replace('long-20.\\n', ''))"
    )
    project.write_config(
        {"builder": make_python_worker(project, "b", edit), "verifier": "true", "reviewer": make_reviewer(*findings)}
    )
    project.start_run()
    text = read_page_text(project)
    assert "long-4. long-5. five. P3note0 long-6." in text and "long-41. P3note1" in text
    assert "other-9. P3note2" in text and "note3 ../nowhere:1" in text and "+1 −2 P3note4" in text
    assert "long-30." not in text and 'class="notice"' not in write_report(project).read_text()


def test_redaction_covers_diff_plan_paths_and_commits_with_and_without_ledger(project):
    project.write_file("src/key.pem", "BEGIN\n" + "hush\n" * 20 + "END\nafter\n")
    project.commit_paths("src")
    edit = "Path('src/hush1.py').write_text('TOKEN=hush\\n'); p = Path('src/key.pem')\n"
    edit += (
        "p.write_text(p.read_text().replace('hush\\n' * 10, 'hush\\n' * 9 + 'hush!\\n', 1).replace('after', 'later'))"
    )
    builder = f"{make_python_worker(project, 'b', edit)}; git add -A src; git commit -qm 'add hush2'"
    project.write_plan("# Use hush3\n")
    patterns = ["BEGIN(.|\\n)*END", "^TOKEN=.*$", r"hush\d"]
    project.write_config({"builder": builder, "verifier": "true"}, redact=patterns)
    project.start_run()
    project.run_cli("approve")
    project.write_config()
    page = write_report(project).read_text()
    assert "hush" not in page and re.search('data-n="23">.*later', page)
    project.run_cli("report", "--output", "../site")
    assert "hush" not in (project.root.parent / "site/index.html").read_text()
    project.write_config(redact=patterns)
    delete_runtime_directory(project)
    assert "hush" not in write_report(project).read_text()
    project.write_config(redact=["("])
    assert "redact" in project.run_cli("report", "--run", RUN, "--output", "../other.html", expected_status=2)


def test_large_binary_renamed_and_hidden_changes_are_described(project):
    project.write_file("src/old.txt", "stays the same\n" * 20)
    project.commit_paths("src")
    edit = r"""
os.chdir('src')
os.rename('old.txt', 'new name.txt')
Path('a.bin').write_bytes(b'\0\1')
Path('big.txt').write_text('x\n' * 2_000_000)
Path('long.txt').write_text('line\n' * 5000)
Path('min.js').write_text('y' * 100_000)
Path('.gitattributes').write_text('app.txt -diff\n')
Path('app.txt').write_text('evil()\rharmless \u202e\n')
Path('b"\n.txt').write_text('odd\n')
os.symlink('app.txt', 'link')
for n in range(300):
    Path(f'z{n}').write_text(f'{n}\n')
"""
    project.write_config({"builder": make_python_worker(project, "b", edit)})
    project.start_run()
    text = read_page_text(project)
    for expected_text in (
        *("This diff is shortened. Not shown: 9 files.", "renamed from src/old.txt", "a.bin new, binary"),
        *("too large to show", "Not shown: 4,000 changed lines", "Truncated at 1,000 characters: 1 line"),
        *("evil()‹U+000D›harmless ‹U+202E›", 'b"\\n.txt', "a symbolic link"),
    ):
        assert expected_text in text
    assert len(text) < 50_000


def test_running_and_damaged_runs_have_pages_without_approval(project):
    project.write_config({"verifier": "echo checking; sleep 60"})
    with project.spawn_cli("start", "--work", WORK) as runner:
        try:
            wait_until(
                lambda: any(path.read_text() for path in project.get_run_directory().glob("verify-1.stdout.live"))
            )
            text = read_page_text(project)
        finally:
            runner.terminate()
    assert "is running at verify" in text and "verify has no result" in text and "buildbeat approve" not in text
    ledger = project.get_run_directory() / "events.jsonl"
    for content in (ledger.read_bytes() + b"junk\n", b"junk\n"):
        ledger.write_bytes(content)
        text = read_page_text(project)
        assert "is DAMAGED" in text and "buildbeat repair" in text
        assert project.run_json("report", "--output", "../site")["written"] == 1


def test_archive_rewrites_only_stale_pages_and_keeps_unmanaged_files(project):
    def write_archive(expected_status=0):
        result = project.run_json("report", "--output", "../site", expected_status=expected_status)
        return result["written"], result["kept"], list(result["problems"])

    site = project.root.parent / "site"
    project.start_run()
    project.start_run()
    assert write_archive() == (2, 0, [])
    index = (site / "index.html").stat().st_ino
    assert write_archive() == (1, 1, []) and (site / "index.html").stat().st_ino == index
    assert re.findall(r'href="(.*?)"', (site / "index.html").read_text()) == ["runs/RUN-1-02.html", f"runs/{RUN}.html"]
    (project.get_run_directory() / "logs/verify-1.log").unlink()
    assert write_archive() == (2, 0, []) and "Evidence that does not exist" in (site / f"runs/{RUN}.html").read_text()
    edited_path = site / "runs/RUN-1-02.html"
    edited_content = edited_path.read_text() + "my note"
    edited_path.write_text(edited_content)
    assert write_archive(expected_status=1) == (0, 1, ["RUN-1-02"]) and edited_path.read_text() == edited_content
    assert "no page could be written" in (site / "index.html").read_text()
    (site / "index.html").write_text("mine")
    assert "not written by" in project.run_cli("report", "--output", "../site", expected_status=1)
    assert "not written by" in project.run_cli(
        "report", "--run", RUN, "--output", "../site/index.html", expected_status=1
    )
    assert (site / "index.html").read_text() == "mine"


def test_archive_batches_git_queries_and_matches_single_pages(project):
    def read_body(path):
        return re.sub(r'<a href="../index.html">.*?/ |<footer>.*', "", path.read_text().partition("<body>")[2])

    project.write_file("src/old.txt", "stays the same\n" * 20)
    project.commit_paths("src")
    for builder in (
        "git mv src/old.txt 'src/new\tname.txt'; echo more >> src/new*; printf '\\0' > src/a.bin; echo a > src/app.txt",
        "echo 1 > src/one.txt; git add src; git commit -qm One; rm src/old.txt; ln -sf one.txt src/app.txt",
        "yes line | head -c 1500000 > src/big.txt",
        "git commit -qm Side --allow-empty; git reset -q HEAD~; git merge -q --no-ff ORIG_HEAD; echo m > src/m.txt",
        "echo merged > src/app.txt",
    ):
        project.write_config({"builder": builder, "verifier": "true"})
        project.start_run()
        project.run_cli("reject")
    project.run_git("merge", "-q", "run/RUN-1-05")
    site = project.root.parent / "site"
    trace = project.root.parent / "trace"
    objects = project.run_git("count-objects")
    project.run_cli("report", "--output", str(site), env={"GIT_TRACE": str(trace)})
    assert project.run_git("count-objects") == objects
    pages = [read_body(site / f"runs/RUN-1-0{index}.html") for index in range(1, 6)]
    assert pages == [read_body(write_report(project, f"RUN-1-0{index}")) for index in range(1, 6)]
    assert "conflicts with main in src/app.txt" in pages[0] and "main has these changes" in pages[4]
    assert trace.read_text().count("git merge-tree") == 1


def test_archive_is_refreshed_after_redact_or_plan_change(project):
    project.start_run()
    project.run_cli("reject")
    site = project.root.parent / "site"
    project.run_cli("report", "--output", str(site))
    project.write_config(redact=["Build"])
    project.run_cli("report", "--output", str(site))
    assert all("&lt;REDACTED&gt; the app" in (site / name).read_text() for name in ("index.html", f"runs/{RUN}.html"))
    project.write_file(f"delivery/work/{WORK}/plan.md", "# Another title\n")
    project.run_cli("report", "--output", str(site))
    assert "Another title" in (site / "index.html").read_text()


def test_invalid_output_type_is_refused_with_working_hint(project):
    project.start_run()
    project.run_hint(project.run_cli("report", "--output", "one.html", expected_status=2), "--run")
    project.run_hint(project.run_cli("report", "--run", RUN, "--output", "src", expected_status=2), "--run")
    assert (project.root / "one.html").is_file() and (project.root / f"src/{RUN}.html").is_file()
    assert "no Run" in project.run_cli("report", "--run", "RUN-9", "--output", "x.html", expected_status=1)


def test_page_hides_local_paths_and_changed_plan_is_not_ready(project):
    summary = f"P3 see {project.get_worktree()}/src/app.txt, {project.root}/b and a{project.root}"
    project.write_config({"reviewer": make_reviewer(summary)})
    project.start_run()
    project.write_file(f"delivery/work/{WORK}/plan.md", "# Something else\n")
    page = write_report(project).read_text()
    assert f"see ./src/app.txt, ./b and a{project.root}" in page
    assert "Not ready: a prerequisite is not met" in page


def test_archived_page_detects_change_to_reused_log(project):
    project.write_config({"verifier": "echo checked"}, cache={"verify": "tree"})
    project.start_run()
    project.start_run()
    project.run_cli("reject")
    page = project.root.parent / "site/runs/RUN-1-02.html"
    project.run_cli("report", "--output", "../site")
    assert "reused from" in page.read_text()
    claims_before = list_unverified_claims(page.read_text())
    (project.get_run_directory() / "logs/verify-1.log").write_text("forged")
    project.run_cli("report", "--output", "../site")
    (new_claim,) = set(list_unverified_claims(page.read_text())) - set(claims_before)
    assert "verify-1.log" in new_claim


def test_archived_page_of_approved_run_tracks_its_target(project):
    project.start_run()
    project.run_cli("approve")
    page = project.root.parent / f"site/runs/{RUN}.html"
    project.run_cli("report", "--output", "../site")
    assert "merges cleanly" in page.read_text()
    project.write_file("src/app.txt", "theirs\n")
    project.commit_paths("src")
    project.run_cli("report", "--output", "../site")
    assert "conflicts with main" in page.read_text()


def test_archived_page_tracks_run_record_after_ledger_deletion(project):
    project.write_config({"reviewer": make_reviewer("P2 a remark")})
    project.start_run()
    project.run_cli("reject")
    delete_runtime_directory(project)
    project.run_cli("report", "--output", "../site")
    assert project.run_json("report", "--output", "../site")["kept"] == 1
    record = project.root / f"delivery/work/{WORK}/runs/{RUN}/run-record.json"
    record.write_text(record.read_text().replace("a remark", "Reworded"))
    project.run_cli("report", "--output", "../site")
    assert "Reworded" in (project.root.parent / f"site/runs/{RUN}.html").read_text()


def test_unsandboxed_workers_are_listed_as_unverified(project):
    project.write_config(sandbox="off")
    project.start_run()
    assert any("without a sandbox" in claim for claim in list_unverified_claims(write_report(project).read_text()))
