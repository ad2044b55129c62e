"""Determines which parts of a merged change are currently reverted, by replaying the commits that affect it."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from msgspec import Struct

from buildbeat.git.command import run_git
from buildbeat.git.merge.patches import compute_path_digests

_MESSAGE_PREFIX = "This reverts commit "
#: With `--reference`, Git abbreviates each id and appends the subject and date.
_REVERT_MESSAGE = re.compile(
    rf"{_MESSAGE_PREFIX}([0-9a-f]{{7,64}})\b(?:[^\n]*, reversing\s+changes made to ([0-9a-f]{{7,64}})\b)?"
)

#: The effect of one commit on a change: for each commit of the change, True if applied and False if reverted.
Effect = dict[str, bool]


class RevertState(Struct, frozen=True):
    #: For each reverted commit of the change, the commit that reverted it. Newest first.
    reverted_by: dict[str, str]
    #: The last commit that applied a reverted part again.
    reapplied_by: str | None
    #: The commits that apply or revert any part. A revert of one of them invalidates this state.
    related_commits: tuple[str, ...]


class RevertLog:
    """The reverts that commit messages declare. `graph` maps each commit to its parents, children first."""

    def __init__(self, root: Path, graph: Mapping[str, list[str]]) -> None:
        self._positions = {commit: index for index, commit in enumerate(reversed(list(graph)))}
        self._targets = _read_revert_targets(root, graph)
        self._reverts_by_target = defaultdict[str, list[str]](list)
        for revert, targets in self._targets.items():
            for target in targets:
                self._reverts_by_target[target].append(revert)

    @property
    def reverted_commits(self) -> Collection[str]:
        return self._reverts_by_target.keys()

    def replay(self, own_commits: Mapping[str, Effect], patch_matches: Mapping[str, Effect]) -> RevertState:
        """Return the revert state of the change that consists of `own_commits`.

        `patch_matches` are the commits that have its patches or their inverses.
        """
        effects = dict(own_commits)
        related_commits = self._collect_reverts([*own_commits, *patch_matches]) - own_commits.keys()
        reverted_by: dict[str, str] = {}
        reapplied_by = None
        for commit in sorted(related_commits, key=self._positions.__getitem__):
            effects[commit] = patch_matches.get(commit) or self._invert_targets(commit, effects)
            for part, is_applied in effects[commit].items():
                if not is_applied:
                    reverted_by[part] = commit
                elif reverted_by.pop(part, None):
                    reapplied_by = commit
        newest_first = sorted(reverted_by.items(), key=lambda item: -self._positions[item[1]])
        return RevertState(dict(newest_first), reapplied_by, tuple(effects))

    def _collect_reverts(self, commits: list[str]) -> set[str]:
        """Return `commits` and their transitive reverts."""
        collected = set(commits)
        pending = list(commits)
        while pending:
            reverts = set(self._reverts_by_target.get(pending.pop(), ())) - collected
            collected |= reverts
            pending += reverts
        return collected

    def _invert_targets(self, revert: str, effects: Mapping[str, Effect]) -> Effect:
        """Return the effect of `revert`. Targets are newest first, so the oldest one determines each part's state."""
        targets = (effects[target] for target in self._targets[revert] if target in effects)
        return {part: not is_applied for effect in targets for part, is_applied in effect.items()}


def _read_revert_targets(root: Path, graph: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Return the commits that each non-empty revert in `graph` undoes. A merge expands to the commits it added."""
    declared_reverts = _read_revert_messages(root, graph)
    if not declared_reverts:
        return {}
    full_ids = _resolve_commits(
        root, {name for pairs in declared_reverts.values() for pair in pairs for name in pair if name}
    )
    changed_paths = compute_path_digests(root, [(graph[revert][0], revert) for revert in declared_reverts])
    targets = defaultdict[str, list[str]](list)
    for (_, revert), path_digest in changed_paths.items():
        for name, mainline in declared_reverts[revert] if path_digest else ():
            if name in full_ids and mainline in full_ids:
                merged_range = f"{full_ids[mainline]}..{full_ids[name]}"
                targets[revert] += run_git(root, "rev-list", "--topo-order", merged_range).split()
            elif name in full_ids:
                targets[revert].append(full_ids[name])
    return targets


def _read_revert_messages(root: Path, graph: Mapping[str, list[str]]) -> dict[str, list[tuple[str, str]]]:
    """Return, by commit, each reverted commit that its message names, with the mainline parent for a merge."""
    commits = "".join(f"{commit}\n" for commit, parents in graph.items() if len(parents) == 1)
    if not commits:
        return {}
    options = ("--no-walk", "--stdin", "--no-commit-header", "--format=%x00%H %B", "--fixed-strings")
    output = run_git(root, "rev-list", *options, f"--grep={_MESSAGE_PREFIX}", stdin=commits.encode())
    entries = (entry.partition(" ") for entry in output.split("\0")[1:])
    return {commit: _REVERT_MESSAGE.findall(message) for commit, _, message in entries}


def _resolve_commits(root: Path, names: Collection[str]) -> dict[str, str]:
    """Return the full id of each of `names` that is an unambiguous commit in this repository."""
    query = "".join(f"{name} {name}\n" for name in names).encode()
    output = run_git(root, "cat-file", "--batch-check=%(objecttype) %(objectname) %(rest)", stdin=query)
    rows = (line.split() for line in output.splitlines())
    return {row[2]: row[1] for row in rows if row[0] == "commit"}
