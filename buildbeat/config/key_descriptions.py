"""A one-line description of each key of the files that `config` reads, for the JSON Schema.

They are separate from the structs so that loading a config does not import them.
"""

from collections.abc import Mapping

from buildbeat.config.commit import CommitSettings
from buildbeat.config.model import Requirement
from buildbeat.config.pool import Agent, Binding, PoolFile
from buildbeat.config.presets import FileBudgets, PolicyReference, WorkflowFile
from buildbeat.config.profiles import ProfileRule
from buildbeat.config.settings import (
    Budgets,
    DeliverySettings,
    EnvelopeSettings,
    LoopSettings,
    Settings,
    WorkerSettings,
)
from buildbeat.kernel import policy, workflow

#: The description of each key, by the struct that defines it.
KeyDescriptions = Mapping[type, Mapping[str, str]]

KEY_DESCRIPTIONS: KeyDescriptions = {
    Settings: {
        "repo": "The repository, relative to this file. Default: the enclosing repository.",
        "work": "The id of the Work.",
        "run": "The id of the Run.",
        "base": "The branch, tag or commit where the Run's branch starts. Default: HEAD.",
        "workflow": "A workflow preset's name, or a file relative to this one. Default: software-delivery.",
        "entry": "The first step. Default: the workflow's entry.",
        "riskPreset": "The built-in policies to apply: fast, standard, controlled or release. Default: standard.",
        "stopAt": "Steps before which the Run waits for a decision, in addition to the risk preset's.",
        "policies": "Policy files or preset names, in addition to the risk preset's.",
        "conditions": "Enables the optional steps whose requiredWhen is listed here.",
        "allowedPaths": "The paths that a candidate may change, relative to the repository root. Default: all.",
        "protectedPaths": "The paths that no worker may change, relative to the repository root.",
        "reviewTriage": "With required, the Run stops on blocking findings before the fixer starts. Default: off.",
        "supersede": "With waiting, a new Run ends the Work's waiting and interrupted Runs. Default: waiting.",
        "parallel": "Runs of different Works execute concurrently only if each sets this. Default: false.",
        "tcr": "With required, a build must commit through `buildbeat tcr`. Default: off.",
        "stallAfterMs": "Milliseconds without activity before a step is marked STALLED. Default: 900000.",
        "stepTimeoutMs": "The timeout of every worker, in milliseconds. Overrides their timeoutMs.",
        "maxAttemptsPerStep": "The attempt limit of each step that has no other, except reviews. Default: 4.",
        "budgets": "Limits on attempts, review rounds, time, tokens and cost. Reaching one stops the Run.",
        "cache": "By check step: tree reuses a passing result for the same tree, command and environment.",
        "redact": "Regular expressions whose matches are hidden in logs.",
        "envelope": "The project's own prompts and their variables.",
        "requires": "Programs and services that must be available before a Run starts.",
        "setup": "A shell line, or a list of them, that installs dependencies in a fresh checkout.",
        "sandbox": "auto uses the sandbox if available, required fails without it, off disables it. Default: auto.",
        "writablePaths": "Absolute or ~/ paths outside the repository that sandboxed commands may also write.",
        "commit": "The message and trailers of the commits that buildbeat creates.",
        "backlog": "The backlog file, relative to the repository root. Default: delivery/backlog.md.",
        "loop": "Settings of `buildbeat loop go`.",
        "delivery": "How candidates are published and merged.",
        "workers": "The worker for each role: a shell line, a mapping, or null to remove the project's default.",
    },
    WorkerSettings: {
        "command": "A program to execute, never split at spaces. Set exactly one of command, run and agent.",
        "run": "A shell line. Set exactly one of command, run and agent.",
        "agent": "An agent CLI, such as claude or codex. Set exactly one of command, run and agent.",
        "model": "The model that the agent uses.",
        "args": "The arguments of command, or additional arguments for agent.",
        "env": "Environment variables to add to the few that every worker receives.",
        "inheritEnv": "Whether the worker receives the whole environment.",
        "timeoutMs": "The worker's timeout in milliseconds. Default: none.",
        "report": "A JUnit file that the check writes, relative to the repository root.",
    },
    EnvelopeSettings: {
        "prompts": "The directory of the project's prompts, relative to this file.",
        "pin": "The hash of the commit to read the prompts from.",
        "vars": "Values for {vars.NAME} in prompts and arguments.",
    },
    Budgets: {
        "maxAttempts": "The attempt limit of each step, by step id.",
        "reviewRoundsPerWork": "The review rounds allowed over all Runs of a Work. Default: 6.",
        "timeMs": "The worker time allowed per Run, in milliseconds.",
        "tokens": "The tokens allowed per Run.",
        "dollars": "The cost allowed per Run, in US dollars.",
        "tokensPerWork": "The tokens allowed over all Runs of a Work.",
        "dollarsPerWork": "The cost allowed over all Runs of a Work, in US dollars.",
    },
    LoopSettings: {
        "jobs": "The number of Runs that execute concurrently.",
        "maxWaiting": "The loop starts no Run while this many Runs of cards are open.",
        "maxWorktrees": "The number of worktrees of ended Runs above which the loop pauses.",
        "stepTimeoutMs": "The timeout, in milliseconds, of workers that have none of their own.",
    },
    DeliverySettings: {
        "mode": "manual leaves the merge to you; pr makes the loop publish each Run as a pull request.",
        "autoMerge": "Whether a pull request is merged automatically once its checks pass.",
        "manualPaths": "A candidate that changes one of these paths is never merged automatically.",
        "fixForward": "The number of fix-forward Runs that start automatically for one pull request.",
        "remote": "The Git remote to push to.",
        "repository": "The GitHub repository, as OWNER/NAME or HOST/OWNER/NAME.",
    },
    CommitSettings: {
        "signOff": "Whether to add a Signed-off-by trailer.",
        "trailers": "Trailers to add, such as `Refs: PROJ-1`.",
        "message": "The message template. Placeholders: {subject}, {title}, {work}, {run} and {step}.",
    },
    Requirement: {
        "command": "A program that must exist. Set exactly one of command and probe.",
        "min": "The minimum version of command.",
        "versionFlag": "The flag that makes command print its version.",
        "probe": "A bash line that must succeed. Set exactly one of command and probe.",
        "expect": "A regular expression that the output of probe must match.",
        "name": "The name of the requirement in messages.",
        "timeoutMs": "The timeout of the check, in milliseconds.",
        "recover": "A shell line that the loop runs once when the requirement is not met.",
    },
    PoolFile: {
        "inherits": "With machine, a project's pool extends the machine's pool instead of replacing it.",
        "agents": "The agents by name: a shell line or a mapping.",
        "roles": "For each role: an agent's name, a list of names, or a mapping.",
        "profiles": "Rules that select a workflow profile for a Work. The first match applies.",
        "seed": "The seed of the seeded-random strategy.",
        "suspendMs": "How long a failing agent is suspended, in milliseconds. Default: 300000.",
        "rotateBuilder": "Whether the builder of the latest Run is excluded from building the next one.",
        "resumeConversation": "Whether a writing agent resumes its conversation from earlier in the Run.",
    },
    Agent: {
        "capabilities": "Labels that a role can require with needs.",
        "capacity": "The maximum number of Runs of one loop that use the agent concurrently.",
        "probe": "A shell line that succeeds once a suspended agent is available again.",
    },
    Binding: {
        "select": "The strategy that selects an agent.",
        "from": "The agents to select from. Default: all.",
        "needs": "The capabilities that the agent must have.",
    },
    ProfileRule: {
        "profile": "The profile for the Works that match.",
        "work": "A glob pattern that the Work's id must match.",
        "tag": "A tag that the Work's card must have.",
    },
    WorkflowFile: {
        "kind": "The file's type. Must be workflow.",
        "version": "The file's format version. Must be 1.",
        "name": "The name of the workflow.",
        "entry": "The id of the first step.",
        "steps": "The steps. One that succeeds leads to the next in the list unless a transition overrides that.",
        "terminal": "The ids of the steps that are a final decision. They have no worker.",
        "transitions": "The next step for an outcome. An outcome with no next step stops the Run for a decision.",
        "budgets": "The attempt limits of the steps.",
        "policies": "Policies that are enforced together with the config's.",
    },
    workflow.Step: {
        "id": "The name of the step: letters, digits, - and _.",
        "worker": "A role in the config's workers. A step with none is manual, and an approval completes it.",
        "standIn": "Another role, whose worker is used if this step's role has none.",
        "kind": "Default: check for the verifier, review for the reviewer, readback if readonly, otherwise write.",
        "readonly": "Whether the step is forbidden to change the worktree.",
        "optional": "Whether the step is skipped unless the config's conditions list its requiredWhen.",
        "requiredWhen": "The condition that enables this optional step.",
        "grade": "The grade of the step's evidence, from L0 (a claim) to L4 (an observation of the live system).",
        "allowedPaths": "Narrows the Run's allowedPaths for this step. <tests> matches every test file.",
        "protectedPaths": "Additional paths that this step may not change. <tests> matches every test file.",
        "expect": "With failure, the check passes only if its command fails, and is not evidence for the candidate.",
        "rounds": "Repeats the step, each time followed by a check, until one of the limits is reached.",
        "instructions": "Text that is added to the step's prompt.",
    },
    workflow.Rounds: {
        "checkedBy": "The check that follows each round. It must lead back to this step.",
        "most": "The maximum number of rounds.",
        "dry": "The maximum number of consecutive rounds whose check did not fail.",
        "withinMs": "The milliseconds since the first round after which no further round starts.",
    },
    workflow.Edge: {
        "from": "The id of the step that has finished.",
        "on": "The outcome of that step.",
        "to": "The id of the next step.",
    },
    FileBudgets: {
        "maxAttempts": "The attempt limit of each step, by step id. The config's budgets.maxAttempts overrides it.",
        "maxSameFailure": "Accepted for compatibility with the npm tool. Must be 2.",
        "stepTimeout": "Accepted for compatibility with the npm tool. Must be project-config.",
        "runBudget": "Accepted for compatibility with the npm tool. Must be project-config.",
    },
    PolicyReference: {"ref": "A policy file beside the workflow or in .buildbeat/policies/, or a preset's name."},
    policy.Policy: {
        "kind": "The file's type. Must be policy.",
        "version": "The file's format version. Must be 1.",
        "name": "The name of the policy in messages.",
        "type": "When it is evaluated: before or after a step, on entering a step, or to permit a worker's action.",
        "appliesTo": "A step id for pre and post, enter-STEP for transition, or an action's name for action.",
        "enforcement": "ADVISORY only records the result. LOCAL_ENFORCED and SERVER_ENFORCED stop the Run.",
        "rule": "The condition that must hold, with exactly one operator. An UNVERIFIED rule never passes.",
        "onFail": "The result if the rule does not hold.",
    },
    policy.Rule: {
        "all": "Holds if all of these rules hold.",
        "any": "Holds if at least one of these rules holds.",
        "not": "Holds if this rule fails.",
        "evidence.exists": "Holds if the current candidate has passing evidence of a kind.",
        "artifact.accepted": "Holds if an artifact of the Work is accepted in its current form.",
        "attempts.lt": "Holds if a step has made fewer than max attempts.",
        "budget.remaining": "Holds if a budget is not exhausted.",
        "candidate.clean": "Holds if the worktree is exactly the candidate.",
        "human.approved": "Holds if a user approved a transition in this Run.",
        "finding.maxSeverity": "Holds if no open finding is more severe than atMost.",
    },
    policy.EvidenceExists: {
        "kind": "The kind of evidence: command, test, review or screenshot.",
        "minGrade": "The minimum grade of the evidence.",
    },
    policy.ArtifactAccepted: {"artifact": "The artifact's file name without .md, such as plan."},
    policy.AttemptsBelow: {"step": "The id of the step.", "max": "The exclusive upper limit of its attempt count."},
    policy.BudgetRemaining: {"kind": "The budget to check."},
    policy.HumanApproved: {"transition": "The name of the transition, such as enter-build."},
    policy.MaxSeverity: {"atMost": "The highest severity allowed. P0 is the most severe."},
}


def get_key_description(descriptions: KeyDescriptions, struct_type: type, key: str) -> str | None:
    """Return the description of `key` in `struct_type` or in the base class that defines it."""
    for base_type in struct_type.__mro__:
        if description := descriptions.get(base_type, {}).get(key):
            return description
    return None
