"""Config files that use every released key are accepted. An unknown key would exit with status 2."""

from tests.golden.scenarios import PROJECT_FILE, create_repository

PROJECT_CONFIG = """
repo: ..
work: WORK-1
run: RUN-1
base: main
workflow: software-delivery
tcr: off
entry: build
riskPreset: controlled
stopAt: [review]
policies: [policy.yaml]
conditions: [ui-delivery]
allowedPaths: [src]
protectedPaths: [src/secret]
reviewTriage: required
supersede: off
parallel: true
setup: ["true"]
sandbox: auto
stallAfterMs: 60000
stepTimeoutMs: 60000
maxAttemptsPerStep: 3
budgets:
  maxAttempts: {fix: 2}
  reviewRoundsPerWork: 3
  timeMs: 60000
  tokens: 1000
  dollars: 5
  tokensPerWork: 2000
  dollarsPerWork: 10
cache: {verify: tree}
redact: [secret]
envelope: {prompts: prompts, pin: COMMIT, vars: {component: app}}
delivery: {mode: pr, autoMerge: true, manualPaths: [src/sql], fixForward: 2, remote: origin, repository: acme/app}
requires:
  - {command: git, min: "2.0", versionFlag: --version}
  - {probe: echo ready, expect: ready, name: database, timeoutMs: 5000, recover: "true"}
backlog: delivery/cards.md
loop: {jobs: 2, maxWaiting: 3, maxWorktrees: 4, stepTimeoutMs: 60000}
workers:
  builder: {command: echo, args: [built], env: {CI: 1}, inheritEnv: true, timeoutMs: 60000}
  verifier: {run: "true", report: junit.xml}
  reviewer: {agent: claude, model: sonnet}
  fixer: "true"
  planner: null
"""
POLICY_CONFIG = """
kind: policy
version: 1
name: every-operator
type: transition
appliesTo: enter-wait-merge
enforcement: LOCAL_ENFORCED
onFail: BLOCK
rule:
  all:
    - any: [{candidate.clean: true}, {not: {attempts.lt: {step: fix, max: 3}}}]
    - evidence.exists: {kind: command, minGrade: L2}
    - artifact.accepted: {artifact: plan}
    - budget.remaining: {kind: attempts}
    - human.approved: {transition: enter-review}
    - finding.maxSeverity: {atMost: P2}
"""
POOL_CONFIG = """
inherits: machine
agents:
  first: {run: "true", env: {CI: 1}, inheritEnv: true, timeoutMs: 60000, capabilities: [ui], capacity: 2, probe: "true"}
  second: {command: echo, args: [reviewed]}
  third: {agent: claude, model: sonnet}
roles:
  builder: {select: least-recent, from: [first], needs: [ui]}
  reviewer: {select: seeded-random, from: [second]}
  fixer: {select: health-aware, from: [first]}
profiles: [{work: "FIX-*", tag: small, profile: quick}]
suspendMs: 1000
seed: example
rotateBuilder: true
resumeConversation: true
"""
NOTIFY_CONFIG = """
kind: notify
version: 1
channels:
  - {id: team, type: webhook, urlEnv: UNSET_URL, events: [HUMAN_REQUESTED, RUN_TERMINAL, STALLED]}
  - {id: robot, type: dingtalk, urlEnv: UNSET_URL, keyword: Build}
  - {id: phone, type: apprise, urlEnv: UNSET_URL}
"""
OBSERVE_CONFIG = """
kind: workflow
version: 1
name: observe
repo: ..
concurrency: 2
keepLogs: 5
redact: [secret]
bands:
  - {level: log, when: "severity >= info"}
  - {level: diagnose, when: "severity >= error"}
  - {level: intent, when: "severity >= critical"}
triage: {actions: [fix_now, schedule, dismiss], dismissFeedback: bands}
providers:
  - id: site
    command: echo
    args: [healthy]
    env: {CI: 1}
    inheritEnv: true
    timeoutMs: 60000
    schedule: 5m
    consecutiveFailures: 2
    severity: {failed: critical, unverified: warn}
    evidence: {kind: health, subject: site}
    diagnose: {run: "true", env: {CI: 1}, inheritEnv: true, timeoutMs: 60000}
"""


def test_project_policy_and_pool_keys_are_accepted(workspace):
    workspace.write_file(".buildbeat/prompts/builder.md", "Build {vars.component}.\n")
    create_repository(workspace)
    workspace.write_file(PROJECT_FILE, PROJECT_CONFIG.replace("COMMIT", f'"{workspace.run_git("rev-parse", "HEAD")}"'))
    workspace.write_file(".buildbeat/policy.yaml", POLICY_CONFIG)
    workspace.write_file(".buildbeat/agents.yaml", POOL_CONFIG)
    assignments = workspace.read_json("agents", "route")["cast"]
    assert {role: assignment["agent"] for role, assignment in assignments.items()} == {
        "builder": "first",
        "reviewer": "second",
        "fixer": "first",
    }


def test_notify_keys_are_accepted(workspace):
    workspace.write_file(".buildbeat/notify.yaml", NOTIFY_CONFIG)
    create_repository(workspace, sandbox="off")
    assert workspace.read_json("doctor")["ok"]


def test_observe_keys_are_accepted(workspace):
    workspace.write_file(".buildbeat/observe.yaml", OBSERVE_CONFIG)
    create_repository(workspace)
    assert [result["evidence"]["status"] for result in workspace.read_json("observe", "run")["results"]] == ["passed"]
