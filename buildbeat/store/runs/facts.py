"""Reads the kernel's `Facts` from a Work's files."""

from collections import Counter
from collections.abc import Iterable

from buildbeat.common.newlines import matches_text_digest
from buildbeat.kernel.events import FrozenConfig
from buildbeat.kernel.policy import BudgetKind
from buildbeat.kernel.run.facts import Facts
from buildbeat.kernel.run.state import RunState
from buildbeat.store.layout import Repo
from buildbeat.store.runs.summary import RunSummary
from buildbeat.store.works import work
from buildbeat.store.works.findings_log import read_findings_log


def read_stored_facts(repo: Repo, state: RunState) -> Facts:
    """Return the facts of `state`, assuming that the worktree equals the candidate. The runner adds its status."""
    artifacts = work.read_artifacts(repo, state.work, list_artifact_names(state.frozen))
    digests = work.compute_artifact_digests(artifacts, state.artifacts)
    accepted_digests = work.get_accepted_digests(work.read_decisions(repo, state.work))
    # The Run may be bound to the accepted text with other line endings.
    equivalent_digests = {
        name: digests[name] for name in artifacts if matches_text_digest(artifacts[name], accepted_digests.get(name))
    }
    return Facts(
        head=state.head,
        artifacts=digests,
        accepted=accepted_digests | equivalent_digests,
        dismissed=read_findings_log(repo, state.work).dismissed,
    )


def list_artifact_names(frozen: FrozenConfig | None) -> list[str]:
    leaves = (leaf for policy in (frozen.rules.policies if frozen else ()) for leaf in policy.rule.list_leaves())
    policy_artifacts = (leaf.artifact_accepted.artifact for leaf in leaves if leaf.artifact_accepted)
    return list(dict.fromkeys((*work.ARTIFACTS, *policy_artifacts)))


def aggregate_budget_usage(runs: Iterable[RunSummary]) -> dict[BudgetKind, int]:
    usage: Counter[BudgetKind] = Counter()
    for run in runs:
        usage.update(run.budget_usage)
    return dict(usage)
