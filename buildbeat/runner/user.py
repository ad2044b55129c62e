"""Identifies the user who makes a decision."""

import getpass
import os

from msgspec import Struct

from buildbeat.common.errors import Refused
from buildbeat.execution.local.termination import is_called_by_worker
from buildbeat.git.repository import get_user_name
from buildbeat.kernel.events import Actor, Via
from buildbeat.store.layout import Repo


class User(Struct, frozen=True):
    name: str
    via: Via

    @property
    def actor(self) -> Actor:
        return Actor("human", self.name)


def identify_user(repo: Repo, by: str | None = None) -> User:
    """Return the user named `by`, or the Git or login user. Raise Refused if a worker of `repo` is the caller."""
    if is_called_by_worker(repo.runtime):
        raise Refused("a worker cannot make a decision about its own repository; a user must run this command")
    name = (by or "").strip() or get_user_name(repo.root) or getpass.getuser()
    return User(os.fsencode(name).decode(errors="replace"), "terminal" if os.isatty(0) else "script")
