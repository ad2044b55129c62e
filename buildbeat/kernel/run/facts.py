"""The kernel's inputs from outside the ledger. The runner reads them before each decision."""

from msgspec import Struct, field

from buildbeat.kernel.policy import BudgetKind


class Facts(Struct, frozen=True):
    #: The worktree's HEAD, and whether it has uncommitted changes.
    head: str
    is_dirty: bool = False
    #: The current digest and the last accepted digest of each of the Work's artifacts.
    artifacts: dict[str, str] = field(default_factory=dict)
    accepted: dict[str, str] = field(default_factory=dict)
    #: The `Finding.normalized_summary` of every finding that is currently dismissed.
    dismissed: frozenset[str] = frozenset()
    workers: frozenset[str] = frozenset()
    #: The budget usage of the Work's other Runs. "attempts" counts review rounds.
    other_runs_usage: dict[BudgetKind, int] = field(default_factory=dict)

    def is_accepted(self, artifact: str) -> bool:
        return artifact in self.artifacts and self.accepted.get(artifact) == self.artifacts[artifact]
