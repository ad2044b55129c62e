"""The structs of a policy file. `kernel.run.gates` evaluates them."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, UnsetType, field, structs

from buildbeat.common.record import Grade, Name, Positive, Record
from buildbeat.kernel.findings import Severity

Phase = Literal["pre", "post", "transition", "action"]
Enforcement = Literal["ADVISORY", "LOCAL_ENFORCED", "SERVER_ENFORCED"]
BudgetKind = Literal["attempts", "tokens", "cost", "time"]


class EvidenceExists(Record, frozen=True):
    kind: str
    min_grade: Grade = "L0"


class ArtifactAccepted(Record, frozen=True):
    artifact: Name


class AttemptsBelow(Record, frozen=True):
    step: Name
    max: Positive


class BudgetRemaining(Record, frozen=True):
    kind: BudgetKind


class HumanApproved(Record, frozen=True):
    transition: str


class MaxSeverity(Record, frozen=True):
    at_most: Severity


class NoArguments(Record, frozen=True):
    pass


class Rule(Record, frozen=True):
    """A condition. Exactly one field, the operator, is set."""

    all: Annotated[tuple["Rule", ...], Meta(min_length=1)] | None = None
    any: Annotated[tuple["Rule", ...], Meta(min_length=1)] | None = None
    negated: "Rule | None" = field(default=None, name="not")
    evidence_exists: EvidenceExists | None = field(default=None, name="evidence.exists")
    artifact_accepted: ArtifactAccepted | None = field(default=None, name="artifact.accepted")
    attempts_below: AttemptsBelow | None = field(default=None, name="attempts.lt")
    budget_remaining: BudgetRemaining | None = field(default=None, name="budget.remaining")
    candidate_clean: bool | NoArguments | UnsetType | None = field(default=UNSET, name="candidate.clean")
    human_approved: HumanApproved | None = field(default=None, name="human.approved")
    max_severity: MaxSeverity | None = field(default=None, name="finding.maxSeverity")

    def __post_init__(self) -> None:
        operator_count = sum(value not in (None, UNSET) for value in structs.astuple(self))
        if self.candidate_clean is None:  # `candidate.clean:` without an argument
            operator_count += 1
        if operator_count != 1:
            raise ValueError("a rule must have exactly one operator; combine several with all or any")

    def list_leaves(self) -> list["Rule"]:
        """Return the rules nested in `all` and `any`. A `not` is returned as a leaf, without its operand."""
        children = self.all or self.any
        return [leaf for child in children for leaf in child.list_leaves()] if children else [self]


class Policy(Record, frozen=True):
    kind: Literal["policy"]
    version: Literal[1]
    name: str
    type: Phase
    applies_to: str
    enforcement: Enforcement
    rule: Rule
    on_fail: Literal["WAIT_HUMAN", "BLOCK"] = "WAIT_HUMAN"
