import re

import pytest

from buildbeat.common.errors import BadInput
from buildbeat.common.record import compute_digest
from buildbeat.config.presets import list_preset_names
from buildbeat.config.run import list_work_configs, load_config

WORKERS = "workers: {builder: make, verifier: pytest -q}\n"
CUSTOM_WORKFLOW = """\
kind: workflow
version: 1
name: custom
entry: draft
steps: [{id: draft, worker: planner}, {id: code, worker: builder}, {id: test, worker: verifier}, {id: done}]
terminal: [done]
"""
POLICY = "{kind: policy, version: 1, name: own, type: %s, appliesTo: %s, enforcement: ADVISORY, rule: %s}"


@pytest.fixture
def configure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".buildbeat").mkdir()
    (tmp_path / "w").mkdir()
    (tmp_path / "w/custom.yaml").write_text(CUSTOM_WORKFLOW)

    def configure(run=None, project=WORKERS, **overrides):
        if project is not None:
            (tmp_path / ".buildbeat/project.yaml").write_text(project)
        if run is not None:
            (tmp_path / "w/run.yaml").write_text(run)
        return load_config(tmp_path, None if run is None else tmp_path / "w/run.yaml", overrides)

    return configure


def list_policy_bindings(config):
    return [(policy.name, policy.applies_to) for policy in config.rules.policies]


def test_every_key_except_workers_has_a_default(configure):
    config = configure()
    rules = config.rules
    verifier = config.workers["verifier"]
    assert [step.id for step in rules.list_steps_from(rules.entry)] == ["build", "verify", "review"]
    assert rules.max_attempts == {step.id: 4 for step in rules.workflow.steps} | {"review": 6}
    assert list_policy_bindings(config) == [("plan-accepted", "build"), ("merge-evidence-floor", "enter-wait-merge")]
    assert (verifier.argv, verifier.line, verifier.timeout_ms) == (("sh", "-c", "pytest -q"), "pytest -q", None)
    assert rules.checks == {"verify": verifier.digest}
    assert (config.base, config.sandbox, config.stall_after_ms) == ("HEAD", "auto", 900_000)
    assert config.supersede and not config.parallel and not rules.review_triage


def test_missing_config_suggests_init(configure):
    with pytest.raises(BadInput) as exception_info:
        configure(project=None)
    assert exception_info.value.hints[0].argv == ("buildbeat", "init")


def test_run_config_overrides_defaults_and_flags_override_both(configure):
    config = configure(
        "entry: plan\nparallel: false\nbudgets: {maxAttempts: {fix: 2}, dollars: 0.07}\n"
        "workers: {verifier: {command: my tests, args: [007], timeoutMs: 5}, builder: null, fixer: repair}",
        WORKERS + "parallel: true\nstepTimeoutMs: 9\nsetup: npm ci\nsupersede: off\n"
        "budgets: {maxAttempts: {fix: 9, build: 3}, timeMs: 1000, tokensPerWork: 50}",
        entry="verify",
        stopAt=["review"],
    )
    rules = config.rules
    assert (rules.entry, rules.stop_at, config.parallel, config.supersede) == ("verify", ("review",), False, False)
    assert (rules.max_attempts["fix"], rules.max_attempts["build"]) == (2, 3)
    assert config.budget_sources["fix"].endswith("run.yaml")
    assert config.budget_sources["build"].endswith("project.yaml")
    assert (rules.run_caps, rules.work_caps) == ({"time": 1000, "cost": 70_000}, {"tokens": 50})
    assert set(config.workers) == {"verifier", "fixer"}
    assert (config.workers["verifier"].argv, config.workers["verifier"].timeout_ms) == (("my tests", "007"), 9)
    assert config.setup == ("npm ci",)


def test_paths_are_relative_to_the_file_that_sets_them(configure, tmp_path):
    (tmp_path / ".buildbeat/prompts").mkdir()
    configure("repo: ..\nworkflow: custom.yaml", WORKERS + "envelope: {prompts: prompts, pin: 1234567}")
    config = load_config(None, tmp_path / "w/run.yaml")
    assert config.repo == tmp_path
    assert (config.envelope.prompts, config.envelope.pin) == (tmp_path / ".buildbeat/prompts", "1234567")
    assert config.workflow_digest == compute_digest(CUSTOM_WORKFLOW.encode())


def test_risk_preset_binds_to_a_workflow_with_other_step_names(configure):
    evidence_policy = ("merge-evidence-floor", "enter-done")
    assert list_policy_bindings(configure("workflow: custom.yaml")) == [("plan-accepted", "code"), evidence_policy]
    assert list_policy_bindings(configure("workflow: custom.yaml", entry="test")) == [evidence_policy]


def test_defaults_for_the_steps_of_another_workflow_are_ignored(configure):
    project = WORKERS + "entry: plan\ncache: {verify: tree}\nbudgets: {maxAttempts: {fix: 2}}"
    assert configure(project=project).cached_steps == {"verify"}
    config = configure("workflow: release-readback\nriskPreset: release\nstopAt: [observe]", project)
    assert (config.rules.entry, config.cached_steps) == ("preflight", frozenset())
    assert config.rules.stop_at == ("apply-readback", "observe")
    assert config.rules.max_attempts["observe"] == 1
    assert list_policy_bindings(config) == [("close-evidence-floor", "enter-wait-close")]


@pytest.mark.parametrize("name", list_preset_names("risk"))
def test_every_risk_preset_has_a_policy_for_the_final_decision(configure, name):
    assert list_policy_bindings(configure(f"riskPreset: {name}\nstopAt: []"))[-1][1] == "enter-wait-merge"


@pytest.mark.parametrize("line", ["conditions: [ui-delivery]", "policies: [ui-render-gate]"])
def test_ui_gate_and_its_condition_imply_each_other(configure, line):
    config = configure(f"{line}\nentry: intent")
    assert list_policy_bindings(config).count(("ui-render-gate", "enter-wait-merge")) == 1
    assert "spec" in [step.id for step in config.rules.list_steps_from("intent")]


def test_agent_accepts_a_model_and_extra_arguments(configure):
    worker = configure("workers: {builder: {agent: codex, model: 5.10, args: [-v]}}").workers["builder"]
    assert (worker.agent, worker.model, worker.argv) == ("codex", "5.10", ("-v",))


@pytest.mark.parametrize(
    ("reference", "path"), [("{ref: own.yaml}", "w/own.yaml"), ("own", ".buildbeat/policies/own.yaml")]
)
def test_workflow_policy_is_loaded_once(configure, tmp_path, reference, path):
    (tmp_path / ".git").mkdir()
    (tmp_path / ".buildbeat/policies").mkdir()
    (tmp_path / path).write_text(POLICY % ("pre", "code", "{candidate.clean: true}"))
    (tmp_path / "w/custom.yaml").write_text(f"{CUSTOM_WORKFLOW}policies: [{reference}]")
    for config_policies in ("[]", f"[../{path}]"):
        assert (
            list_policy_bindings(configure(f"workflow: custom.yaml\npolicies: {config_policies}")).count(
                ("own", "code")
            )
            == 1
        )


@pytest.mark.parametrize(
    ("workflow", "key"),
    [
        (CUSTOM_WORKFLOW + "policies: [{ref: missing}]", "policies[0]"),
        (CUSTOM_WORKFLOW + "budgets: {maxSameFailure: 5}", "budgets.maxSameFailure"),
        (CUSTOM_WORKFLOW + "budgets: {stepTimeout: 30m}", "budgets.stepTimeout"),
        (CUSTOM_WORKFLOW + "budgets: {runBudget: 2h}", "budgets.runBudget"),
        (CUSTOM_WORKFLOW + "transitions: [{from: done, on: failed, to: code}]", "transitions[0]"),
        (CUSTOM_WORKFLOW.replace("id: code", "id: code, requiredWhen: ui"), "steps[1].requiredWhen"),
        (CUSTOM_WORKFLOW.replace("id: done", "id: done, standIn: builder"), "steps[3].standIn"),
        (CUSTOM_WORKFLOW.replace("id: done", "id: done, instructions: merge"), "steps[3].instructions"),
        (CUSTOM_WORKFLOW.replace("worker: builder", "worker: coder"), "tcr"),
    ],
)
def test_setting_without_effect_is_refused(configure, tmp_path, workflow, key):
    (tmp_path / "w/custom.yaml").write_text(workflow)
    with pytest.raises(BadInput, match=re.escape(f" {key}: ")):
        configure("workflow: custom.yaml\ntcr: required")


def test_config_written_for_the_npm_tool_loads(configure, tmp_path):
    budgets = "budgets: {maxSameFailure: 2, stepTimeout: project-config, runBudget: project-config}"
    (tmp_path / "w/custom.yaml").write_text(
        CUSTOM_WORKFLOW + "policies: [{ref: default}, {ref: protected-actions}]\n" + budgets
    )
    config = configure("workflow: custom.yaml\nredact: ['(?<q>#)\\w+\\k<q>', '(?<=key=)\\w+']")
    assert [re.search(pattern, "#a# key=b")[0] for pattern in config.redact] == ["#a#", "b"]


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("entry: biuld", "did you mean build?"),
        ("stopAt: [deploy]", "stopAt[0]: workflow software-delivery has no step deploy"),
        ("cache: {review: tree}", "only a check"),
        ("cache: {test: tree}", "no step test"),
        ("budgets: {maxAttempts: {reveiw: 1}}", "did you mean review?"),
        ("budgets: {dollars: 0}", "at least"),
        ("workers: {reviwer: x}", "did you mean reviewer?"),
        ("workers: {fix: x}", "did you mean fixer?"),
        ("workers: {fixer: {agent: cluade}}", "no agent cluade"),
        ("workers: {fixer: {run: x, command: y}}", "exactly one"),
        ("workers: {fixer: {run: x, args: [y]}}", "takes no args"),
        ("workers: {fixer: {run: x, model: y}}", "only an agent"),
        ("workers: {fixer: {run: x, env: {A-B: 1}}}", "env.A-B"),
        ("workers: {fixer: {run: x, report: ../r.xml}}", "stay inside"),
        ("workers: {fixer: [a, b]}", "found a list"),
        ("workers: {fixer: 'x {vars.app}'}", "not defined in envelope.vars"),
        ("redact: ['(']", "regular expression"),
        ("requires: [{probe: x, expect: '*'}]", "regular expression"),
        ("requires: [{probe: x, min: 3}]", "min requires command"),
        ("requires: [{command: x, min: v3}]", "a version"),
        ("allowedPaths:", "is empty"),
        ("allowedPaths: [/src]", "relative"),
        ("protectedPaths: [a/../../b]", "stay inside"),
        ("base: --all", "a branch"),
        ("conditions: [ui]", "ui-delivery"),
        ("riskPreset: standrad", "did you mean standard?"),
        ("riskPreset: release", "stops before apply-readback"),
        ("workflow: sofware-delivery", "did you mean software-delivery?"),
        ("policies: [missing.yaml]", "no file"),
        ("envelope: {prompts: missing}", "does not exist"),
    ],
)
def test_invalid_setting_is_reported_with_its_line(configure, line, expected_text):
    with pytest.raises(BadInput) as exception_info:
        configure(f"work: W\n{line}")
    (message,) = str(exception_info.value).splitlines()
    assert message.startswith("w/run.yaml:2: ") and expected_text in message


@pytest.mark.parametrize(
    ("phase", "subject", "rule", "expected_text"),
    [
        ("pre", "wait-merge", "{candidate.clean: true}", "appliesTo"),
        ("transition", "wait-merge", "{candidate.clean: true}", "did you mean enter-wait-merge?"),
        ("action", "curl", "{any: [{attempts.lt: {step: fx, max: 1}}]}", "rule.any[0].attempts.lt.step"),
        ("post", "build", "{not: {human.approved: {transition: go}}}", "no transition go"),
    ],
)
def test_policy_must_refer_to_existing_steps_and_transitions(configure, tmp_path, phase, subject, rule, expected_text):
    (tmp_path / "w/p.yaml").write_text(POLICY % ("post", "build", "{candidate.clean: true}"))
    assert list_policy_bindings(configure("policies: [p.yaml]"))[-1] == ("own", "build")
    (tmp_path / "w/p.yaml").write_text(POLICY % (phase, subject, rule))
    with pytest.raises(BadInput, match=rf"^w/p\.yaml:1: .*{re.escape(expected_text)}"):
        configure("policies: [p.yaml]")


def test_errors_in_all_files_are_reported_together(configure):
    with pytest.raises(BadInput) as exception_info:
        configure("sandbox: on\nentry: nope", WORKERS + "paralel: true", stopAt=["never"])
    locations = [line.split(": ")[0] for line in str(exception_info.value).splitlines()]
    assert locations == [".buildbeat/project.yaml:2", "the command line", "w/run.yaml:1", "w/run.yaml:2"]


def test_path_that_raises_os_error_is_bad_input(configure):
    with pytest.raises(BadInput):
        configure(f"workflow: {'x' * 300}")


def test_work_configs_are_listed_with_the_default_name_first(tmp_path):
    for name in ("run-config-b.yml", "run-config.yaml", "run-config.yaml.bak", "workflow.yaml"):
        (tmp_path / name).touch()
    assert [path.name for path in list_work_configs(tmp_path)] == ["run-config.yaml", "run-config-b.yml"]
    assert list_work_configs(tmp_path / "missing") == []


def test_writable_paths_expand_the_home_directory(configure, monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    config = configure(project=f"{WORKERS}writablePaths: [~/.tool, /srv/cache]")
    assert [str(path) for path in config.writable_paths] == ["/home/user/.tool", "/srv/cache"]


@pytest.mark.parametrize("path", ["cache", "$HOME/.tool", "~/.tool/*", "~no-such-user/x", "{repo}/.git/hooks"])
def test_unusable_writable_path_is_rejected(configure, tmp_path, path):
    with pytest.raises(BadInput, match="writablePaths"):
        configure(project=f"{WORKERS}writablePaths: ['{path.format(repo=tmp_path)}']")
