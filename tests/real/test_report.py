"""The report in Chromium."""

import os
import re
import shlex
import shutil

import pytest

from tests.real.test_npm import CONFIG, run_npm_tool, write_npm_config
from tests.support.project import RUN, Project
from tests.support.report import PLAN, configure_report_workers, make_python_worker, write_report

pytestmark = pytest.mark.real

MARKUP_PAYLOAD = (
    "\"'></code></pre></title><script>document.title='taken'</script><img src=x.png onerror=alert(1)>{{7*7}}"
)
FILE_NAME = 'src/"><img src=x.png onerror=alert(1)>' + "w" * 150 + ".py"
BROWSER_ARGUMENTS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
LIST_OVERFLOWING_ELEMENTS = """() => [...document.querySelectorAll('body *')].filter(
    e => e.getBoundingClientRect().right > innerWidth + 0.5 || e.scrollWidth > innerWidth
).map(e => e.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium")
    assert program, "these tests need chromium on PATH"
    with sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=program, args=BROWSER_ARGUMENTS, chromium_sandbox=os.geteuid() != 0
        )


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """An archive in which every text that a worker controls contains MARKUP_PAYLOAD."""
    project = Project(tmp_path_factory.mktemp("report") / "my project")
    edit = make_python_worker(
        project, "b", f"Path({FILE_NAME!r}).write_text({f'# line {MARKUP_PAYLOAD}' + 'w' * 900!r})"
    )
    log, message = (shlex.quote(f"{kind} {MARKUP_PAYLOAD}") for kind in ("log", "commit"))
    builder = f"{edit}; echo built > src/app.txt; echo {log}; git add -A src; git commit -qm {message}"
    plan = f"# title {MARKUP_PAYLOAD}\n\nplan {MARKUP_PAYLOAD}\n\n![a](x.png) [b](javascript:alert(1)) {'w' * 300}\n\n"
    plan += f"<style>body{{display:none}}</style>\n\n```\n{'w' * 300}\n```\n\n"
    finding = {"severity": "P3", "summary": f"summary {MARKUP_PAYLOAD}{'w' * 300}", "file": FILE_NAME, "line": 1}
    configure_report_workers(
        project, findings=[finding], plan=plan + PLAN.replace("seen", MARKUP_PAYLOAD), workers={"builder": builder}
    )
    project.start_run()
    project.run_cli("report", "--output", "../site")
    return project.root.parent / "site"


@pytest.fixture
def open_page(browser):
    """Yield a function that opens a file. On teardown, assert no other request, console message or dialog."""
    violations = []
    pages = []

    def open_file(path, width=375, scheme="light"):
        page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme)
        pages.append(page)
        allowed_prefixes = (path.parent.as_uri(), "data:")

        def record_request(request):
            if not (request.url.startswith(allowed_prefixes) and request.is_navigation_request()):
                violations.append(request.url)

        page.on("request", record_request)
        page.on("console", lambda message: violations.append(message.text))
        page.on("dialog", lambda dialog: (violations.append(dialog.message), dialog.dismiss()))
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(e => e.open = true)")
        return page

    yield open_file
    for page in pages:
        page.close()
    assert [violation for violation in violations if not violation.startswith("data:")] == []


def test_worker_text_is_escaped(open_page, site):
    page = open_page(site / f"runs/{RUN}.html")
    text = page.inner_text("body")
    for source in ("title", "plan", "summary", "line", "log", "commit", "it is"):
        assert f"{source} {MARKUP_PAYLOAD}" in text
    assert FILE_NAME in text and "![a](x.png)" in text and page.title().startswith("title ")
    assert page.locator("script, body style, [onerror], a:not([href^='#'], [href='../index.html'])").count() == 0
    assert page.inner_text(".line .c").startswith("# line ")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [1]


def test_content_security_policy_blocks_injected_scripts_and_requests(browser, site, tmp_path):
    (tmp_path / "beside.css").write_text("h1 { display: none }")
    injected_markup = "<script>document.title='taken'</script><link rel=stylesheet href=beside.css></main>"
    path = tmp_path / "page.html"
    path.write_text((site / f"runs/{RUN}.html").read_text().replace("</main>", injected_markup))
    page = browser.new_page()
    page.goto(path.as_uri())
    assert page.title() != "taken" and page.is_visible("h1")


@pytest.mark.parametrize("name", ["index.html", f"runs/{RUN}.html"])
@pytest.mark.parametrize("width", [375, 1280])
def test_nothing_is_wider_than_the_screen(open_page, site, name, width):
    assert open_page(site / name, width).evaluate(LIST_OVERFLOWING_ELEMENTS) == []


def test_one_tap_selects_the_whole_approve_command(open_page, site):
    page = open_page(site / f"runs/{RUN}.html")
    page.click(".command")
    selected = page.evaluate("getSelection().toString()")
    assert re.fullmatch(rf"buildbeat approve --run {RUN} --transition \S+ --candidate \w+", selected.strip())


def test_the_page_follows_the_colour_scheme(open_page, site):
    for scheme in ("light", "dark"):
        page = open_page(site / "index.html", scheme=scheme)
        red = page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
        assert (red < 128) == (scheme == "dark")


def test_the_index_leads_to_a_run_and_a_criterion_to_its_line(open_page, site):
    page = open_page(site / "index.html")
    assert f"title {MARKUP_PAYLOAD}" in page.inner_text("h2")
    page.click(f"text={RUN}")
    page.click("#criteria >> text=src/app.txt:1")
    assert page.inner_text(":target") == "built"


def test_npm_run_has_a_page_with_and_without_its_ledger(open_page, project):
    write_npm_config(project, "redact:\n  - bu.lt\n")
    run_npm_tool(project, "start", "--config", CONFIG, "--attempt", "new")
    text = open_page(write_report(project, "RUN-N-01")).inner_text("body")
    assert "buildbeat approve" in text and "1 of 1 passed" in text and "Not ready" not in text
    assert "<REDACTED>" in text and "built" not in text
    run_npm_tool(project, "approve", "--repo", ".", "--run", "RUN-N-01", "--transition", "enter-wait-merge")
    shutil.rmtree(project.root / ".buildbeat/runtime")
    text = open_page(write_report(project, "RUN-N-01")).inner_text("body")
    assert "SUCCEEDED" in text and "1 of 1 passed" in text and "fixed" in text and "built" not in text
