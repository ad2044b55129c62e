"""The graph of steps. A step that succeeds leads to the next in the list unless a transition overrides that."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, get_args

from msgspec import field

from buildbeat.common.record import Grade, Name, Positive, Record

Kind = Literal["write", "check", "review", "readback"]
Outcome = Literal["succeeded", "failed", "findings-blocking"]
_KeyPath = tuple[str | int, ...]


class Rounds(Record, frozen=True):
    """The step repeats, each time followed by a check, until one of these limits is reached."""

    checked_by: Name
    max_rounds: Positive = field(name="most")
    #: The limit on consecutive rounds after which the check passed.
    max_dry_rounds: Positive = field(name="dry")
    within_ms: Positive | None = None


class Step(Record, frozen=True):
    id: Name
    worker: Name | None = None
    #: The fallback role, used if `worker` is not configured.
    stand_in: Name | None = None
    explicit_kind: Kind | None = field(default=None, name="kind")
    readonly: bool = False
    optional: bool = False
    required_when: Name | None = None
    grade: Grade = "L2"
    #: Narrow the Run's scope for this step. `<tests>` matches every test file.
    allowed_paths: tuple[str, ...] | None = None
    protected_paths: tuple[str, ...] = ()
    #: A check that is expected to fail passes only if it does, and is not evidence about the candidate.
    expect: Literal["success", "failure"] = "success"
    rounds: Rounds | None = None
    #: Added to the built-in prompt.
    instructions: str | None = None

    @property
    def kind(self) -> Kind:
        if self.explicit_kind:
            return self.explicit_kind
        if self.worker == "verifier":
            return "check"
        if self.worker == "reviewer":
            return "review"
        return "readback" if self.readonly else "write"

    @property
    def writes_artifact(self) -> bool:
        """Whether the step writes the Work's intent, spec or plan rather than the candidate."""
        return self.worker == "planner"

    @property
    def may_write(self) -> bool:
        return self.kind in ("write", "check") and not self.readonly


class Edge(Record, frozen=True):
    source: Name = field(name="from")
    on: Outcome
    to: Name


class StepBudgets(Record, frozen=True):
    max_attempts: dict[Name, Positive] = field(default_factory=dict)


class Workflow(Record, frozen=True):
    kind: Literal["workflow"]
    version: Literal[1]
    name: str
    entry: Name
    steps: tuple[Step, ...]
    terminal: tuple[Name, ...]
    transitions: tuple[Edge, ...] = ()
    budgets: StepBudgets = field(default_factory=StepBudgets)

    @property
    def fallback_roles(self) -> dict[str, str]:
        return {step.worker: step.stand_in for step in self.steps if step.worker and step.stand_in}

    def get_step(self, name: str) -> Step:
        return next(step for step in self.steps if step.id == name)

    def get_next_step(self, name: str, outcome: Outcome) -> str | None:
        for edge in self.transitions:
            if edge.source == name and edge.on == outcome:
                return edge.to
        if outcome != "succeeded" or name in self.terminal:
            return None
        later_steps = self.steps[self.steps.index(self.get_step(name)) + 1 :]
        return later_steps[0].id if later_steps else None

    def iter_errors(self) -> Iterator[tuple[_KeyPath, str]]:
        """Yield the key path and the message of each error in the graph."""
        if reference_errors := list(self._iter_reference_errors()):
            yield from reference_errors
            return
        for index, step in enumerate(self.steps):
            if not self.list_reachable_steps(step.id) & set(self.terminal):
                yield ("steps", index), f"no path leads from step {step.id} to a terminal step"

    def _iter_reference_errors(self) -> Iterator[tuple[_KeyPath, str]]:
        step_counts = Counter(step.id for step in self.steps)
        edge_counts = Counter((edge.source, edge.on) for edge in self.transitions)
        references: list[tuple[_KeyPath, str]] = [(("entry",), self.entry)]
        references += [(("terminal", index), name) for index, name in enumerate(self.terminal)]
        references += [(("budgets", "maxAttempts", name), name) for name in self.budgets.max_attempts]
        for index, edge in enumerate(self.transitions):
            references += [(("transitions", index, "from"), edge.source), (("transitions", index, "to"), edge.to)]
            if edge_counts[edge.source, edge.on] > 1:
                yield ("transitions", index), f"step {edge.source} has two transitions on {edge.on}"
        for index, step in enumerate(self.steps):
            if step_counts[step.id] > 1:
                yield ("steps", index, "id"), f"step {step.id} is listed twice"
            if step.rounds:
                references.append((("steps", index, "rounds", "checkedBy"), step.rounds.checked_by))
            if step.expect == "failure" and step.kind != "check":
                yield ("steps", index, "expect"), "only a check can be expected to fail"
            if step.id in self.terminal and (step.worker or step.optional):
                yield (
                    ("steps", index),
                    f"terminal step {step.id} is a decision: it cannot have a worker or be optional",
                )
        for path, name in references:
            if name not in step_counts:
                yield path, f"there is no step {name}; the steps are {', '.join(step_counts)}"
        if not self.terminal:
            yield ("terminal",), "at least one step must be terminal"

    def list_reachable_steps(self, start: str) -> set[str]:
        reachable_steps = {start}
        pending_steps = [start]
        while pending_steps:
            name = pending_steps.pop()
            targets = set(filter(None, (self.get_next_step(name, outcome) for outcome in get_args(Outcome))))
            pending_steps += targets - reachable_steps
            reachable_steps |= targets
        return reachable_steps


def get_profile_name(workflow: str) -> str:
    """Return the profile name by which `workflow` is selected and compared."""
    return "verified" if workflow == "software-delivery" else workflow
