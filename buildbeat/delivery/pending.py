"""Lists the Works that need requests to GitHub. It imports neither the runner nor the event loop."""

from collections.abc import Mapping, Sequence

from msgspec import Struct, field

from buildbeat.common.errors import Hint
from buildbeat.kernel.delivery_status import DeliveryFacts, needs_refresh, select_next_action


class ReconcileResult(Struct, frozen=True):
    """The result of reconciling one Work."""

    #: A description of each action.
    actions: Sequence[str] = field(default=(), name="did")
    #: A transient error, which the next `reconcile` retries.
    waiting: str | None = None
    #: An error that a retry does not fix.
    error: str | None = None
    next: Sequence[Hint] = ()


def list_pending_works(facts: Mapping[str, DeliveryFacts], work: str | None = None) -> list[str]:
    return [
        work_id
        for work_id, work_facts in facts.items()
        if work in (None, work_id) and (needs_refresh(work_facts) or select_next_action(work_facts))
    ]
