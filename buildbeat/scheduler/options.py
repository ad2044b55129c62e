"""The options and the result of `loop go`."""

from typing import Literal

from msgspec import Struct, field

from buildbeat.backlog.card_status import CardFilter
from buildbeat.common.errors import Hint, create_hint
from buildbeat.config.loop import LoopConfig
from buildbeat.kernel.run.state import RunState
from buildbeat.scheduler.eligibility import SkippedCard


class LoopOptions(Struct, frozen=True, kw_only=True):
    config: LoopConfig
    scope: CardFilter = CardFilter()
    jobs: int = 1
    max_cycles: int | None = None
    #: The time limit, after which no Run starts.
    time_limit_seconds: float | None = None
    #: The user name that is recorded when the loop accepts a plan.
    by: str | None = None

    def suggest_restart(self, purpose: str) -> Hint:
        """Return `loop go` with this scope. Without it, the loop would select other cards, or none while paused."""
        args = []
        if self.scope.cards:
            args += ["--cards", ",".join(self.scope.cards)]
        if self.scope.epic:
            args += ["--epic", self.scope.epic]
        if self.jobs != self.config.settings.jobs:
            args += ["--jobs", str(self.jobs)]
        return create_hint("loop", "go", *args, why=purpose)


class LoopTermination(Struct, frozen=True):
    kind: Literal["idle", "cycles", "time", "paused", "requirements", "infra", "error"]
    reason: str
    next: tuple[Hint, ...] = ()


class RunOutcome(Struct, frozen=True):
    """The state in which a scheduled Run stopped."""

    run: str
    card: str
    status: str
    #: The kind of its pending request.
    waiting: str | None
    reason: str

    @staticmethod
    def from_state(state: RunState) -> "RunOutcome":
        request = state.request
        if request:
            reason = request.reasons[0] if request.reasons else ""
        else:
            reason = state.terminal.reason if state.terminal else ""
        first_line = reason.partition("\n")[0]
        return RunOutcome(state.id, state.work, state.status, request.kind if request else None, first_line)

    @property
    def description(self) -> str:
        if self.waiting == "final-decision":
            return "is ready for your merge decision"
        return f"stopped ({self.waiting or self.status}): {self.reason}"


class LoopSummary(Struct, frozen=True):
    termination: LoopTermination = field(name="ended")
    runs: list[RunOutcome]
    #: The cards that are neither done nor cut, and had no Run in this invocation.
    remaining_cards: list[SkippedCard] = field(name="left")
