"""The settings that are frozen when a Run starts. They are stored in the ledger, so a config edit cannot relax them."""

from msgspec import field

from buildbeat.common.record import Record
from buildbeat.kernel.policy import BudgetKind, Phase, Policy
from buildbeat.kernel.workflow import Step, Workflow


class Rules(Record, frozen=True):
    workflow: Workflow
    entry: str
    #: The attempt limit of every step, resolved from the config, the workflow and the defaults.
    max_attempts: dict[str, int]
    review_rounds_per_work: int
    policies: tuple[Policy, ...] = ()
    stop_at: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()
    allowed_paths: tuple[str, ...] | None = None
    protected_paths: tuple[str, ...] = ()
    review_triage: bool = False
    #: Milliseconds of worker time, tokens and micro-dollars.
    run_caps: dict[BudgetKind, int] = field(default_factory=dict)
    work_caps: dict[BudgetKind, int] = field(default_factory=dict)
    #: The digest of each check's command, to detect one that changes during the Run.
    checks: dict[str, str] = field(default_factory=dict)
    #: Workers that the Run does not use even if they are configured.
    idle_workers: tuple[str, ...] = ()
    tcr_required: bool = False

    def get_step(self, name: str) -> Step:
        return self.workflow.get_step(name)

    def is_skipped(self, step: Step) -> bool:
        return step.optional and step.required_when not in self.conditions

    def list_steps_from(self, start: str | None) -> list[Step]:
        """Return the steps that run from `start` if each succeeds, excluding the terminal step."""
        steps: list[Step] = []
        while start and start not in self.workflow.terminal and self.get_step(start) not in steps:
            steps.append(self.get_step(start))
            start = self.workflow.get_next_step(start, "succeeded")
        return [step for step in steps if not self.is_skipped(step)]

    def list_evaluation_steps(self) -> list[Step]:
        """Return the steps that evaluate a candidate. The user completes one without a worker by approving it."""
        return [step for step in self.list_steps_from(self.entry) if step.kind != "write" and step.expect == "success"]

    def list_required_steps(self) -> list[Step]:
        """Return the steps whose evidence a candidate needs for the final decision."""
        return [step for step in self.list_evaluation_steps() if step.worker]

    def get_fix_step(self) -> str | None:
        """Return the id of the write step that follows a failed check or a blocking review."""
        next_steps = (
            self.workflow.get_next_step(step.id, outcome)
            for step in self.list_required_steps()
            for outcome in ("failed", "findings-blocking")
        )
        return next((name for name in next_steps if name and self.get_step(name).kind == "write"), None)

    def is_fixing(self, step: Step) -> bool:
        return step.kind == "write" and (step.id == self.get_fix_step() or step not in self.list_steps_from(self.entry))

    def needs_tcr(self, step: Step) -> bool:
        return self.tcr_required and step.worker == "builder"

    def list_policies(self, phase: Phase, subject: str) -> list[Policy]:
        return [policy for policy in self.policies if policy.type == phase and policy.applies_to == subject]
