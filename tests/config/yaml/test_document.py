import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import field

from buildbeat.common.errors import BadInput
from buildbeat.common.record import Positive, Record
from buildbeat.common.resources import get_resource_path
from buildbeat.config.settings import Settings
from buildbeat.config.yaml.document import load_document
from buildbeat.kernel.policy import Policy
from buildbeat.kernel.workflow import Workflow


class Sample(Record, frozen=True):
    name: str
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    other_env: dict[str, str] = field(default_factory=dict)
    count: Positive = 1
    on: bool = False


@pytest.fixture
def load_yaml(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load_yaml(text, struct_type=Sample, check=None):
        (tmp_path / "a.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_document(tmp_path / "a.yaml", struct_type, check)

    return load_yaml


def list_error_lines(load_yaml, *args):
    with pytest.raises(BadInput) as exception_info:
        load_yaml(*args)
    return str(exception_info.value).splitlines()


@pytest.mark.parametrize(
    "text",
    [
        "name: é\nargs:\n  - a\n  - b\non: true\n",
        "\ufeff---\r\nname: é # why\r\nargs: [a, b]\r\non: True\r\n...\r\n",
        "%YAML 1.2\n---\nname:\té\nargs:\n- 'a'\n- \"b\"\non: true\nenv:\ncount: null\n---\n",
        '{"name": "\\u00e9", "args": ["a", "b"], "on": true, "count": "1"}',
        "name: é\nargs: [a, b]\non: true".encode("utf-16"),
    ],
)
def test_equivalent_yaml_syntax_loads_the_same_struct(load_yaml, text):
    assert load_yaml(text) == Sample("é", ("a", "b"), on=True)


def test_scalars_are_not_converted_where_text_is_expected(load_yaml):
    sample = load_yaml("name: 3.10\nargs: [007, 1e3, yes, off, null, ~, 0x1F, 2026-01-02, 1:30]\nenv: {CI: 1}")
    assert sample.name == "3.10"
    assert " ".join(sample.args) == "007 1e3 yes off null ~ 0x1F 2026-01-02 1:30"
    assert sample.env == {"CI": "1"}


def test_lone_dash_is_an_argument_and_full_width_spaces_are_stripped(load_yaml):
    assert load_yaml("name: x\u3000\nargs:\n  - exec\n  - -\n  - ' '") == Sample("x", ("exec", "-", " "))


def test_explicit_keys_override_merged_keys_and_earlier_merges_override_later(load_yaml):
    sample = load_yaml("name: x\nenv: &e {A: 1, B: 1}\notherEnv: {B: 3, <<: [*e, {A: 2, C: 2}]}")
    assert sample.other_env == {"A": "1", "B": "3", "C": "2"}


def test_every_error_is_listed_with_its_line_and_key(load_yaml):
    assert list_error_lines(load_yaml, "nmae: x\ncount: 0\nargs:\n  - ok\n  - echo a: b\ncount: 2\nother_env: {}") == [
        "a.yaml:1: nmae: unknown key; did you mean name?",
        "a.yaml:2: count: must be at least 1, not 0",
        "a.yaml:5: args[1]: expected one value, found a map; text that contains ': ' or starts with { needs quotes",
        "a.yaml:6: count: repeats the key on line 2",
        "a.yaml:7: other_env: unknown key; did you mean otherEnv?",
    ]


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("count: 15m", "no unit"),
        ("count: 1.5", "an integer"),
        ("count: .inf", "an integer"),
        ("on: yes", "true or false"),
        ("args: a, b", "expected a list"),
        ("args: [*.py]", "in quotes"),
        ("args: [{prompt}]", "needs quotes"),
        ('args: ["\\0"]', "NUL"),
        ('args: ["\\S+"]', "single quotes"),
        ("env: {A: ! grep x}", "as a tag"),
        ("env: {A: }", "has no value"),
        ("env: echo a: b", "contains ': '"),
        ("env:\xa0{}\non: true", "no-break space"),
        ("args: [pytest\xa0-q]", "no-break space"),
        ("\targs: []", "tabs"),
        ("```", "code fence"),
        ("---\nname: y", "second YAML document"),
        ("args: &a [*a]", "no anchor"),
        ('"\\e[2J": 1', "\\x1b[2J: unknown key"),
    ],
)
def test_error_reports_the_line_and_the_cause(load_yaml, line, expected_text):
    (message,) = list_error_lines(load_yaml, f"name: 'x'\n{line}\n")
    assert message.startswith("a.yaml:2: ") and expected_text in message


def build_alias_chain(first_item, item_template):
    return f"a0: &a0 {first_item}\n" + "".join(
        f"a{index + 1}: &a{index + 1} {item_template.format(index)}\n" for index in range(90)
    )


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("#" * 2**21, "larger than"),
        ("[" * 5000, "nested"),
        (build_alias_chain("x", "[*a{0}]"), "nested"),
        (build_alias_chain("x", "[*a{0}, *a{0}]"), "aliases expanded"),
        (build_alias_chain("x" * 500_000, "[*a{0}, *a{0}]"), "aliases expanded"),
        ("".join(f"k{index}: 1\n" for index in range(9000)), "and more"),
        (b"name: caf\xe9\n", "UTF-8"),
        ("# nothing\n", "empty"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_files_beyond_the_limits_are_rejected(load_yaml, text, expected_text):
    assert expected_text in list_error_lines(load_yaml, text)[-1]


def test_missing_file_appears_in_the_error(tmp_path):
    with pytest.raises(BadInput, match=r"missing\.yaml: cannot be read"):
        load_document(tmp_path / "missing.yaml", Sample)


def test_error_from_the_check_function_has_a_line_number(load_yaml):
    text = "kind: workflow\nversion: 1\nname: w\nentry: a\nsteps: [{id: a}]\nterminal:\n  - a\n  - b\n"
    (message,) = list_error_lines(load_yaml, text, Workflow, Workflow.iter_errors)
    assert message.startswith("a.yaml:8: terminal[1]: there is no step b")


POLICY = "kind: policy\nversion: 1\nname: p\ntype: pre\nappliesTo: build\nenforcement: ADVISORY\nrule:\n"


@pytest.mark.parametrize("argument", ["", "true", "{}", "null"])
def test_candidate_clean_needs_no_argument(load_yaml, argument):
    assert load_yaml(f"{POLICY}  candidate.clean: {argument}", Policy).rule.candidate_clean is not False


def test_rule_requires_exactly_one_valid_operator(load_yaml):
    (message,) = list_error_lines(load_yaml, f"{POLICY}  not:\n    evidence.exist: {{kind: x}}", Policy)
    assert message == "a.yaml:9: rule.not.evidence.exist: unknown key; did you mean evidence.exists?"
    (message,) = list_error_lines(load_yaml, f"{POLICY}  candidate.clean: true\n  evidence.exists: {{kind: x}}", Policy)
    assert message.startswith("a.yaml:7: rule: a rule must have exactly one operator")


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data())
def test_corrupted_file_either_loads_or_raises_bad_input(tmp_path_factory, data):
    text = get_resource_path("presets", "workflows", "software-delivery.yaml").read_text()
    offset = data.draw(st.integers(0, len(text)))
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_text(text[:offset] + data.draw(st.text("[]{}:,-&*!|>'\"#\n \t<?~a1", max_size=6)) + text[offset + 3 :])
    with contextlib.suppress(BadInput):
        assert not list(load_document(path, Workflow, Workflow.iter_errors).iter_errors())
    with pytest.raises(BadInput):
        load_document(path, Settings)
