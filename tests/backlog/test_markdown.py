import pytest

from buildbeat.backlog import storage
from buildbeat.backlog.card_artifacts import build_card_artifacts
from buildbeat.backlog.markdown import parse_backlog
from buildbeat.backlog.model import parse_status_cell, replace_status_label
from buildbeat.common.errors import BadInput
from buildbeat.common.tags import get_tag_values
from buildbeat.store.layout import Repo

HEADER = "| ID | Description | Status |\n|---|---|---|\n"
MIXED_BACKLOG = (
    "\ufeff# Backlog\r\n\r\n## Epic: Search\r\n### Feature: filters\r\n"
    "| STATUS | story | Description | Owner |\r\n|:--|--|--:|--|\r\n"
    "|  ✅ done → US-2   | [US-1](specs/a.md#us-1) | a \\| b | web team |\r\n"
    "| todo | **US-10** | 修复 `depends-on:us-1` `profile:quick` | |\r\n"
    "\r\n## 🐛 Bugs\r\nID | Title | State\r\n--- | --- | ---\r\n"
    "FIX-2 | run `a | b` Depends-On: US-1, US-10 | ⏸ Deferred"
)


def parse_text(text):
    return parse_backlog(text.splitlines(keepends=True))


def list_problems(text):
    return [(problem.line, problem.message) for problem in parse_text(text).problems]


@pytest.fixture
def store_backlog(tmp_path):
    def write_file(text):
        path = tmp_path / "backlog.md"
        path.write_bytes(text.encode())
        return Repo(tmp_path), path

    return write_file


def test_columns_are_identified_by_header_in_any_case_and_order():
    cards = parse_text(MIXED_BACKLOG).cards
    assert [(card.id, card.title, card.epic, card.declared_status, card.depends_on, card.line) for card in cards] == [
        ("US-1", "a | b", "Search", "done", (), 7),
        ("US-10", "修复", "Search", "todo", ("US-1",), 8),
        ("FIX-2", "run `a|b`", "🐛 Bugs", "hold", ("US-1", "US-10"), 13),
    ]
    assert (cards[0].link, cards[0].notes, cards[1].tags) == (
        "specs/a.md#us-1",
        ("Owner: web team",),
        ("profile:quick",),
    )
    assert not list_problems(MIXED_BACKLOG)


def test_dependencies_tags_and_paths_are_read_from_columns():
    header = "| ID | Title | Depends on | Tags | Paths | Status |\n|-|-|-|-|-|-|\n| US-1 | a | - | | | |\n"
    card = parse_text(
        header + "| US-2 | b | [US-1](a-b.md) | manual-merge, needs:x,y | `src/a`, docs | Todo |\n"
    ).cards[1]
    assert (card.depends_on, get_tag_values(card.tags, "paths")) == (("US-1",), ["src/a", "docs"])
    assert card.tags[:2] == ("manual-merge", "needs:x,y")


@pytest.mark.parametrize("tag", ["manual-merge", "manual-only"])
@pytest.mark.parametrize(
    "text",
    [
        HEADER + "| US-1 | Bill them, TAG: it moves money | Todo |",
        HEADER + "| US-1 | Bill them TAG:true | Todo |",
        HEADER + "| US-1 | Bill them | Todo (TAG) |",
        "| ID | Tags | Status |\n|-|-|-|\n| US-1 | TAG | Todo |",
    ],
)
def test_manual_tag_is_parsed_in_any_cell(text, tag):
    (card,) = parse_text(text.replace("TAG", tag)).cards
    assert [card_tag.partition(":")[0] for card_tag in card.tags] == [tag]


def test_dependencies_are_parsed_without_a_title_column():
    cards = parse_text("| ID | Depends on | Status |\n|-|-|-|\n| US-1 | | Todo |\n| US-2 | US-1 | Todo |\n").cards
    assert cards[1].depends_on == ("US-1",)


def test_tag_names_in_code_spans_are_not_tags():
    (card,) = parse_text(HEADER + "| FIX-1 | honour `depends-on:` and `manual-only:` tags | Todo |\n").cards
    assert (card.depends_on, card.tags) == ((), ())


def test_code_blocks_comments_and_other_tables_contain_no_cards():
    row = "| US-1 | a | Todo |\n"
    text = f"```\n{HEADER}{row}```\n<!--\n{HEADER}{row}-->\n"
    text += f"| Word | Meaning |\n|--|--|\n| Todo | to do |\n\n{HEADER}{row}\n"
    assert [card.id for card in parse_text(text + "| US-2 | after a gap | Todo |\n").cards] == ["US-1", "US-2"]
    assert not list_problems(text)


@pytest.mark.parametrize(
    ("cell", "status"),
    [
        ("📋 Todo → US-9", "todo"),
        ("", "todo"),
        ("IN\u00a0PROGRESS", "in-progress"),
        ("🔨", "in-progress"),
        ("**Done**", "done"),
        ("🚫 Blocked (until done)", "hold"),
        ("🚫 Cut", "cut"),
        ("not done", "unknown"),
        ("cutover", "unknown"),
    ],
)
def test_status_is_parsed_from_keyword_or_emoji(cell, status):
    assert parse_status_cell(cell)[0] == status


def test_status_change_keeps_the_comment_and_drops_the_hold_reason():
    held = replace_status_label("todo → US-9", "hold", "wait (a day)")
    assert (held, replace_status_label(held, "todo")) == ("🚫 Hold (wait [a day]) → US-9", "📋 Todo → US-9")


def test_each_problem_has_its_line_number():
    rows = ["US-1 | depends-on:US-2 | Todo", "US-2 | depends-on:US-1 | Todo", "us-1 | again | Todo"]
    rows += ["US-3 | depends-on:US-9 | Maybe", "../x | b | Todo", "US-4 | short"]
    problems = list_problems(HEADER + "".join(f"| {row} |\n" for row in rows) + "## Loose\n| US-5 | a | Todo |\n")
    expected = ["US-1 -> US-2 -> US-1", "also on line 3", "'Maybe'", "US-9", "not an id", "2 of", "not in a table"]
    assert [line for line, _ in problems] == [3, 5, 6, 6, 7, 8, 10]
    assert all(fragment in message for fragment, (_, message) in zip(expected, problems, strict=True))


def test_long_dependency_cycle_is_detected():
    (problem,) = parse_text(
        HEADER + "".join(f"| US-{number} | depends-on:US-{(number + 1) % 3000} | |\n" for number in range(3000))
    ).problems
    assert len(problem.cards) == 3000


def test_writing_a_status_cell_preserves_all_other_bytes(store_backlog):
    repo, path = store_backlog(MIXED_BACKLOG)
    path.chmod(0o640)
    link = path.with_name("link.md")
    link.symlink_to(path)
    first, _, last = storage.read_backlog(repo, link).cards
    storage.write_cells(repo, link, {first: "📋 Todo", last: "Hold (a|b)"})
    assert (
        path.read_bytes()
        == MIXED_BACKLOG.replace("✅ done → US-2", "📋 Todo").replace("⏸ Deferred", "Hold (a\\|b)").encode()
    )
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640


def test_concurrent_edit_is_preserved(store_backlog):
    repo, path = store_backlog("one\n")
    concurrent_writes = ["one\ntwo\n"]

    def edit_lines(lines):
        lines[0] = "ONE\n"
        if concurrent_writes:
            path.write_text(concurrent_writes.pop())

    storage.update_backlog_file(repo, path, edit_lines)
    assert path.read_text() == "ONE\ntwo\n"


def test_concurrently_changed_cell_is_not_overwritten(store_backlog):
    repo, path = store_backlog(HEADER + "| US-1 | a | Todo |\n")
    (card,) = storage.read_backlog(repo, path).cards
    held_text = HEADER + "| US-1 | a | Hold |\n"
    path.write_text(held_text)
    assert storage.write_cells(repo, path, {card: "Done"}) == []
    assert path.read_text() == held_text


def test_invalid_utf8_is_reported_with_its_line_number(store_backlog):
    repo, path = store_backlog("")
    path.write_bytes((HEADER + "| US-1 | café | Todo |\n").encode("latin-1"))
    with pytest.raises(BadInput, match=r"backlog\.md:3: .*UTF-8"):
        storage.read_backlog(repo, path)


@pytest.mark.parametrize("heading", ['<a id="us-1"></a>\n## Dates', "## US-1: Dates"])
def test_plan_contains_only_the_linked_section(store_backlog, heading):
    repo, path = store_backlog(HEADER + "| [US-1](spec.md#us-1) | a | Todo |\n")
    spec = f"## US-10\nother-section\n\n{heading}\nlinked-text\n```\n## code\n```\n### Criteria\nalso\n"
    spec += "\n## US-2\nother-section\n"
    path.with_name("spec.md").write_text(spec.replace("</a>\n", "</a>\n\n"))
    (card,) = storage.read_backlog(repo, path).cards
    plan = build_card_artifacts(repo, path, card, with_intent=False)["plan"].decode()
    assert "linked-text" in plan
    assert "also" in plan
    assert "other-section" not in plan
    assert "Todo" not in plan


def test_link_outside_the_repository_is_not_read(tmp_path):
    (tmp_path / "private.md").write_text("private content")
    root = tmp_path / "repo"
    root.mkdir()
    (card,) = parse_text(HEADER + "| [US-1](../private.md) | a | Todo |\n").cards
    assert (
        b"private content" not in build_card_artifacts(Repo(root), root / "backlog.md", card, with_intent=False)["plan"]
    )


def test_surplus_trailing_pipe_does_not_change_the_status(store_backlog):
    repo, path = store_backlog(HEADER + "| US-1 | a | Done ||\n| US-2 | b | Hold | |\n")
    done, held = storage.read_backlog(repo, path).cards
    assert [(card.title, card.declared_status) for card in (done, held)] == [("a", "done"), ("b", "hold")]
    storage.write_cells(repo, path, {held: "Todo"})
    assert path.read_text() == HEADER + "| US-1 | a | Done ||\n| US-2 | b | Todo | |\n"


def test_tags_without_backticks_exclude_surrounding_punctuation():
    (card,) = parse_text(HEADER + "| US-1 | a needs:ui,c++ (profile:quick) | Todo |\n").cards
    assert (card.title, card.tags) == ("a", ("needs:ui,c++", "profile:quick"))


@pytest.mark.parametrize("reason", [None, "not yet"])
def test_parenthesized_comment_survives_a_hold(reason):
    assert (
        replace_status_label(replace_status_label("Todo (manual-merge)", "hold", reason), "todo")
        == "📋 Todo (manual-merge)"
    )


@pytest.mark.parametrize(
    "row",
    ["Drop it | Hold | ready after the audit", "a | Hold | | Todo", "`a | b` | Hold | ready", "a ` b | Hold | ready"],
)
def test_row_with_a_surplus_cell_is_invalid(row):
    backlog = parse_text(f"{HEADER}| US-1 | {row} |\n")
    assert backlog.cards == []
    assert [(problem.line, problem.cards) for problem in backlog.problems] == [(3, ("US-1",))]


def parse_dependent(title="d", cell=""):
    rows = "".join(f"| US-{number} | a | | Todo |\n" for number in (1, 2, 3))
    backlog = parse_text(f"| ID | Title | Blocked by | Status |\n|-|-|-|-|\n{rows}| US-4 | {title} | {cell} | Todo |\n")
    return backlog.cards[3].depends_on, {card for problem in backlog.problems for card in problem.cards}


@pytest.mark.parametrize(
    "text",
    [
        *("US-1 to US-3", "US-1..US-3", "US-1...3", "US-1 - US-3", "US-1–US-3", "US-1-3", "US-1~3", "US-1/2/3"),
        *("US-1, 2", "US-1 or US-3", "US-1 … US-3", "US-1至US-3", "#2", "US2", "the audit", "`US-1` to `US-3`"),
    ],
)
def test_unsupported_dependency_syntax_is_reported(text):
    assert parse_dependent(cell=text)[1] == {"US-4"}
    assert parse_dependent(title=f"d depends-on:{text}")[1] == {"US-4"}
    assert parse_dependent(title=f"d `depends-on:{text.replace('`', '')}` e")[1] == {"US-4"}


@pytest.mark.parametrize("tag", ["US-1 US-2", "US-1 and US-2", "US-1, and US-2", "US-1;US-2"])
def test_id_after_the_end_of_a_dependency_tag_is_reported(tag):
    assert parse_dependent(title=f"d depends-on:{tag}")[1] == {"US-4"}


@pytest.mark.parametrize("cell", ["US-1 and US-3", "**US-1**; _us-3_.", "US-1<br>[US-3](a-b.md)", "US-1/US-3"])
def test_dependency_cell_accepts_each_separator(cell):
    assert parse_dependent(cell=cell) == (("US-1", "US-3"), set())


@pytest.mark.parametrize(
    "fields",
    [
        *({"cell": cell} for cell in ("—", "N/A", "None", "(none)")),
        *({"title": f"d {tag}"} for tag in ("depends-on: none", "depends-on:US-1 UTF-8 export", "(depends-on:US-1)")),
        {"title": "`depends-on:US-1 profile:quick` d"},
    ],
)
def test_valid_dependency_text_is_not_reported(fields):
    assert parse_dependent(**fields)[1] == set()
