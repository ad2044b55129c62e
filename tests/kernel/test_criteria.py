import pytest

from buildbeat.kernel.criteria import Claim, Reference, describe_empty_sections, evaluate_criterion, extract_criteria

PLAN = """# Plan
- [ ] not a criterion

{heading}

- [ ] exports a header
  on the first line
- [x] quotes commas
  - a note

```
- [ ] only an example
```

## Notes
- [ ] nor this
"""


@pytest.mark.parametrize(
    "heading", ["## Acceptance Criteria", "### AC", "## 3. 验收标准", "**AC:**", "Acceptance criteria:"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_checklist_items_under_the_heading_get_ids(heading, newline):
    criteria = extract_criteria([PLAN.format(heading=heading).replace("\n", newline)])
    assert [(criterion.id, criterion.text) for criterion in criteria] == [
        ("AC-1", "exports a header on the first line"),
        ("AC-2", "quotes commas"),
    ]


def test_plain_list_items_under_a_subheading_are_criteria():
    criteria = extract_criteria(["## Acceptance criteria\n### Export\n1. one\n2. two\n   - detail\n"])
    assert [criterion.text for criterion in criteria] == ["one", "two"]


@pytest.mark.parametrize(
    ("claims", "expected_status"),
    [
        ([Claim("AC-1", "met", (Reference(test="real"),))], "met"),
        ([Claim("ac1", "met", (Reference(test="real"), Reference(test="invented")))], "claimed"),
        ([Claim("AC-1", "met")], "claimed"),
        ([Claim("AC-1", "met", (Reference(test="real"),)), Claim("AC-1", "failed")], "failed"),
        ([Claim("AC-11", "met", (Reference(test="real"),))], "missing"),
    ],
)
def test_criterion_is_met_only_if_every_reference_exists(claims, expected_status):
    (criterion,) = extract_criteria(["# AC\n- [ ] works"])
    assert evaluate_criterion(criterion, claims, lambda reference: reference.test == "real").status == expected_status


def test_reference_is_formatted_as_its_validated_part():
    assert str(Reference(test="test_invented", file="app.py", line=3)) == "app.py:3"


HEADING = "## Acceptance Criteria\n\n"
SCENARIOS = ["Scenario: a Given b When c Then d", "Scenario Outline: e Given f Then <g> Examples: | g | | 1 |"]
GHERKIN = """```gherkin
Feature: export
  Background:
    Given a user
  @smoke
  Scenario: a
    Given b
    When c
    Then d

  Scenario Outline: e
    Given f
    Then <g>
    Examples:
      | g |
      | 1 |
```
"""
SPEC_KIT = """### User Story 1 - Export (Priority: P1)

**Independent Test**: Run it.

**Acceptance Scenarios**:

1. **Given** a, **When** b, **Then** c
2. **Given** d, **When** e, **Then** f

---

### Edge Cases

- What happens when it is empty?
"""
KIRO = """### Requirement 1

**User Story:** As a user, I want an export

#### Acceptance Criteria

1. WHEN a THEN the system SHALL b
2. WHEN c, THE system SHALL d

### Requirement 2

- not a criterion
"""


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (HEADING + "| ID | Criterion |\n|--|--|\n| AC-1 | a |\n| AC-2 | b |", ["AC-1 | a", "AC-2 | b"]),
        (HEADING + "All of these hold:\n• a\n  wrapped\n• b\n\n• c\n\nA note.", ["a wrapped", "b", "c"]),
        (HEADING + "**AC1: a**\n\n**AC2: b**\n- Given c\n- Then d", ["**AC1: a**", "**AC2: b** Given c Then d"]),
        ("**Acceptance Criteria:**\n\n**AC1:** a\n**AC2:** b\n\n**Notes:**\n- c", ["**AC1:** a", "**AC2:** b"]),
        (HEADING + "### AC-1: a\nb\n\n### AC-2: c\n- [ ] d\n- [ ] e", ["AC-1: a b", "d", "e"]),
        ("# Plan\n**AC1: a**\n\nAC1 needs a test.", ["**AC1: a**"]),
        (HEADING + GHERKIN, SCENARIOS),
        ("# Plan\n" + GHERKIN, SCENARIOS),
        (HEADING + "Given a\nThen b\nGiven c\nThen d\nAnd e", ["Given a Then b", "Given c Then d And e"]),
        (HEADING + "- Given a\n- When b\n- Then c\n- Given d\n- Then e", ["Given a When b Then c", "Given d Then e"]),
        (HEADING + "- When a, b\n- When c, d", ["When a, b", "When c, d"]),
        (HEADING + "1. a\n   - Given b\n   - Then c", ["a Given b Then c"]),
        (HEADING + "- [ ] a\n- b", ["a", "b"]),
        ("#### Scenario: a\n- **WHEN** b\n- **THEN** c", ["Scenario: a **WHEN** b **THEN** c"]),
        ("- Export\n  - **Acceptance criteria:**\n    - a\n  - Owner: b\n- Import", ["a"]),
        ("Story: export\n**Acceptance Criteria:**\n- a", ["a"]),
        ("**Acceptance criteria:** it exports a header.", ["it exports a header."]),
        (SPEC_KIT, ["**Given** a, **When** b, **Then** c", "**Given** d, **When** e, **Then** f"]),
        (KIRO, ["WHEN a THEN the system SHALL b", "WHEN c, THE system SHALL d"]),
        ("# Plan\nScenario: the disk is full.\n\n- Meet the acceptance criteria", []),
    ],
)
def test_criteria_are_read_in_every_format(document, expected):
    assert [criterion.text for criterion in extract_criteria([document])] == expected
    assert describe_empty_sections({"plan.md": document}) == []


def test_criteria_heading_without_criteria_is_reported_with_its_line():
    document = "# Plan\n" + HEADING + "It works well.\n\n## Acceptance Scenarios\n- a"
    (message,) = describe_empty_sections({"spec.md": document})
    assert message.startswith("spec.md:2:")
