"""The config, prompts and caches that a Run's attempts share. Each runner process loads them again."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property

from anyio.to_thread import run_sync
from msgspec import Struct

from buildbeat.agents import load_profile
from buildbeat.common.tasks import open_task_group
from buildbeat.config.model import Prompt, RunConfig
from buildbeat.execution.environment import build_worker_environment, extract_secrets
from buildbeat.execution.included_secrets import read_included_secrets
from buildbeat.execution.local import sandbox
from buildbeat.execution.local.sandbox import GitDirectories
from buildbeat.git.main_checkout import CheckoutSnapshot, capture_snapshot
from buildbeat.store.layout import Repo


class RunResources(Struct, kw_only=True, dict=True):
    config: RunConfig
    prompts: dict[str, Prompt]
    #: The state of the main checkout after the last step.
    checkout_snapshot: CheckoutSnapshot | None = None
    #: As of the last setup, which may have moved the hooks.
    git_directories: GitDirectories | None = None

    @property
    def sandbox(self) -> str:
        return sandbox.resolve_level(self.config.sandbox)

    @cached_property
    def secrets(self) -> tuple[str, ...]:
        """The secrets of included files and of every worker, since one step can print what another has left.

        A plain word, such as a test database's `postgres`, is excluded: it would corrupt paths and findings.
        """
        workers = self.config.workers.values()
        environments = [build_worker_environment(worker.env, worker.inherit_env) for worker in workers]
        environments += [load_profile(worker.agent).build_environment(worker) for worker in workers if worker.agent]
        secrets = [
            secret for env in environments for secret in extract_secrets(env) if not re.fullmatch("[a-z]{,12}", secret)
        ]
        return tuple(dict.fromkeys((*secrets, *read_included_secrets(Repo(self.config.repo)))))

    def capture_checkout_snapshot(self) -> CheckoutSnapshot:
        self.checkout_snapshot = capture_snapshot(self.config.repo, self.checkout_snapshot)
        return self.checkout_snapshot

    @asynccontextmanager
    async def prefetch_capabilities(self) -> AsyncIterator[None]:
        """Probe the sandbox in a thread while the body creates the worktree."""
        async with open_task_group() as group:
            group.start_soon(run_sync, lambda: self.sandbox)
            yield
