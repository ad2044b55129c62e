"""Authorizes the publication of a candidate from the Run's own ledger, never from an index."""

from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager

from msgspec import Struct
from msgspec.structs import replace

from buildbeat.common.errors import Busy, Refused, create_hint
from buildbeat.config.loop import LoopConfig, load_loop
from buildbeat.config.settings import DeliverySettings
from buildbeat.runner.decisions import approval
from buildbeat.runner.hooks import RunHooks
from buildbeat.runner.run_config import freeze_rules
from buildbeat.runner.session import Session, open_run
from buildbeat.runner.user import identify_user
from buildbeat.store.layout import Repo, validate_id
from buildbeat.store.ledger.delivery_ledger import DeliveryLedger
from buildbeat.store.locks import acquire_lock
from buildbeat.store.runs.run_record import RunRecord, build_run_record, read_record


class PublishAuthorization(Struct, frozen=True):
    candidate: str
    base: str
    target: str | None
    config_path: str | None
    settings: DeliverySettings
    #: False once the Run is approved.
    is_waiting: bool
    #: None if only the run-record exists.
    session: Session | None = None


@contextmanager
def lock_delivery_ledger(repo: Repo, work: str) -> Iterator[DeliveryLedger]:
    """Lock and then read the delivery ledger of `work`. Refuse a caller that is a worker."""
    identify_user(repo)
    with ExitStack() as locks:
        try:
            locks.enter_context(acquire_lock(repo, f"delivery-{validate_id(work, 'Work')}"))
        except Busy:
            raise Busy(f"another process is publishing or reconciling {work}") from None
        yield DeliveryLedger(repo, work)


@asynccontextmanager
async def authorize_publishing(
    repo: Repo, work: str, run_id: str, run_hooks: RunHooks | None = None
) -> AsyncIterator[PublishAuthorization]:
    """Require that the Run is approved or can be approved now, and keep it locked until the context exits."""
    if not repo.get_ledger_path(run_id).exists():
        yield _create_authorization(repo, read_record(repo, repo.get_run_record_path(work, run_id)))
        return
    async with open_run(repo, run_id, run_hooks) as session:
        if not session.state.terminal:
            approval.get_pending_request(session.state)
            await freeze_rules(session, None)
            await approval.require_approvable(session, identify_user(repo))
        yield replace(_create_authorization(repo, build_run_record(session.state)), session=session)


def load_delivery_config(repo: Repo, config_path: str | None) -> LoopConfig:
    """Load the current settings, not the frozen ones, so that disabling `autoMerge` affects open pull requests."""
    return load_loop(repo.root, repo.root / config_path if config_path else None)


def _create_authorization(repo: Repo, record: RunRecord) -> PublishAuthorization:
    status_hint = create_hint("status", "--run", record.run)
    workspace = record.workspaces.get(record.run)
    if record.terminal and record.terminal.status != "SUCCEEDED":
        raise Refused(f"cannot deliver {record.run}: it has ended as {record.terminal.status}", status_hint)
    if not workspace or workspace.candidate is None or workspace.candidate == workspace.base:
        raise Refused(f"cannot deliver {record.run}: it made no changes", status_hint)
    approved_commit = record.decisions[-1].subject.candidate if record.decisions else None
    if record.terminal and approved_commit != workspace.candidate:
        raise Refused(f"cannot deliver {record.run}: its approval does not match its candidate", create_hint("audit"))
    return PublishAuthorization(
        candidate=workspace.candidate,
        base=workspace.base,
        target=record.target,
        config_path=record.config,
        settings=load_delivery_config(repo, record.config).delivery,
        is_waiting=not record.terminal,
    )
