"""Runs the kernel without I/O: a function replaces each worker."""

import msgspec
from msgspec.structs import replace

from buildbeat.config.presets import find_preset_path
from buildbeat.config.yaml.document import load_document
from buildbeat.kernel import events as ev
from buildbeat.kernel.findings import Finding
from buildbeat.kernel.policy import Policy
from buildbeat.kernel.rules import Rules
from buildbeat.kernel.run import reducer
from buildbeat.kernel.run.actions import Append, Compact, Halt, Perform, Recover
from buildbeat.kernel.run.completion import AttemptResult, create_completion_events
from buildbeat.kernel.run.decide import decide_next_action
from buildbeat.kernel.run.facts import Facts
from buildbeat.kernel.workflow import Workflow
from buildbeat.store.ledger import chain

DELIVERY = load_document(find_preset_path("workflows", "software-delivery"), Workflow)


def build_rules(workflow=DELIVERY, attempts=4, **settings):
    limits = {step.id: 6 if step.kind == "review" else attempts for step in workflow.steps}
    return Rules(workflow, workflow.entry, limits, **{"review_rounds_per_work": 6, **settings})


def build_workflow(steps, transitions=(), terminal=("done",)):
    """`steps` are `id:worker` or dicts; `transitions` are `from on to`."""
    rows = [
        step if isinstance(step, dict) else dict(zip(("id", "worker"), step.split(":"), strict=False)) for step in steps
    ]
    edges = [dict(zip(("from", "on", "to"), edge.split(), strict=True)) for edge in transitions]
    fields = {"kind": "workflow", "version": 1, "name": "test", "entry": rows[0]["id"], "terminal": terminal}
    return msgspec.convert({**fields, "steps": rows, "transitions": edges}, Workflow)


def build_policy(rule, phase="pre", applies_to="build", **fields):
    required_fields = {
        "kind": "policy",
        "version": 1,
        "name": "p",
        "type": phase,
        "appliesTo": applies_to,
        "rule": rule,
    }
    return msgspec.convert({"enforcement": "LOCAL_ENFORCED", **required_fields, **fields}, Policy)


class Simulation:
    """An attempt's outcome is `pass`, `same` (no change), `fail`, `infra`, a list of findings, or an AttemptResult."""

    def __init__(self, rules=None, **facts):
        self.rules = rules or build_rules()
        self.state = None
        self.lines = []
        self.link = chain.ChainPosition("RUN", "WORK")
        self.clock = 0
        workers = frozenset(step.worker for step in self.rules.workflow.steps if step.worker)
        self.facts = replace(Facts("base", workers=workers), **facts)
        frozen = ev.FrozenConfig(self.rules)
        created = ev.RunCreated("test", "sha256:0", "base", "fast", self.rules.entry, "UNVERIFIED", "UNVERIFIED")
        self.append(replace(created, frozen=frozen), ev.WorkspaceBound("RUN", ".", "run/RUN", "worktree", "base"))

    def append(self, *payloads):
        for payload in payloads:
            self.lines.append(
                chain.encode_event(self.link, payload, ev.KERNEL, chain.format_timestamp(self.clock), ev.RUN_EVENTS)
            )
            event = chain.decode_event(self.lines[-1], self.link, ev.RUN_EVENTS)
            self.state = reducer.apply_event(self.state, event)
            self.link = chain.ChainPosition.advance_past(event)

    def run(self, outcome=None, **scripts):
        """Advance until the Run stops. Each script lists a step's outcomes; the last one repeats."""
        for _ in range(2000):
            match decide_next_action(self.state, replace(self.facts, head=self.state.head)):
                case Append(events):
                    self.append(*events)
                case Perform(step, number, events):
                    self.append(*events, ev.StepStarted(step.id, number, step.worker, "shell", "RUN"))
                    script = scripts.get(step.id, ["pass"])
                    result = outcome(step) if outcome else script[min(number, len(script)) - 1]
                    self.clock += 1
                    self.append(*create_completion_events(self.state, self._create_result(step, result)))
                case Recover(attempt):
                    self.append(ev.StepFinished(attempt.step, attempt.number, "crashed", infra=True, interrupted=True))
                case Compact():
                    self.append(ev.RunCompacted("record", "sha256:0"))
                case Halt():
                    return self.state.request
        raise AssertionError("the Run never stopped")

    def approve(self):
        request, ref = self.state.request, f"D-{len(self.state.decisions) + 1}"
        self.append(ev.DecisionRecorded("approved", request.transition, request.subject, ref))

    @property
    def steps(self):
        return [attempt.step for attempt in self.state.attempts]

    def _create_result(self, step, outcome):
        if isinstance(outcome, AttemptResult):
            return outcome
        result = AttemptResult()
        head = self.state.head
        if outcome == "infra":
            result = AttemptResult(status="timeout", infra=True, problem="it timed out")
        elif outcome == "fail":
            result = AttemptResult(status="failed", problem="it exited with status 1")
        elif step.kind == "write" and outcome != "same":
            head = f"commit-{self.state.seq}"
            result = AttemptResult(pin=ev.CandidatePinned("RUN", "base", head, f"tree-{self.state.seq}"))
        status = "passed" if result.is_passing else "failed"
        evidence = [ev.EvidenceRecorded(f"log-{self.state.seq}", "command", head, "sha256:1", status, "L2")]
        if step.kind == "review" and result.is_passing:
            findings = tuple(Finding(text[:2], text[3:]) for text in outcome) if isinstance(outcome, list) else ()
            evidence.append(ev.EvidenceRecorded("verdict", "review", head, "sha256:2", status, "L2", findings))
        return replace(result, evidence=tuple(evidence))
