"""Detects whether changes are merged, squashed or rebased onto a branch, or reverted, with batched Git queries."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct

from buildbeat.git.command import query_git, run_git, try_git
from buildbeat.git.merge.patches import CommitRange, compute_patch_ids, compute_path_digests, filter_same_location
from buildbeat.git.merge.reverts import Effect, RevertLog
from buildbeat.git.repository import is_ancestor

#: The parents of each commit, with children listed first.
Graph = dict[str, list[str]]
#: In a reachability mask, the bit for the target's tips. Each base commit has one of the higher bits.
_TARGET_BIT = 1


class MergePoint(Struct, frozen=True, array_like=True, gc=False):
    how: Literal["merge", "squash", "rebase", "pull-request"]
    #: The commit on the branch that completes the change.
    commit: str
    #: The commits that currently revert the change or a part of it, newest first.
    reverts: tuple[str, ...] = ()


class MergeSearch(Struct, frozen=True, array_like=True, gc=False):
    """The merge point of a change, and the properties of a new commit that could invalidate this result."""

    merge_point: MergePoint | None = None
    #: A new commit is compared only if it has one of these path digests.
    path_digests: tuple[str, ...] = ()
    #: The commit ids and patch ids that invalidate this result.
    watched_ids: tuple[str, ...] = ()

    @property
    def is_reverted(self) -> bool:
        return self.merge_point is not None and bool(self.merge_point.reverts)


class _Change(Struct, frozen=True):
    whole: CommitRange
    #: All commits since the base.
    commits: frozenset[str]
    #: The commits that are not on the branch, newest first. Empty if one is a merge, whose content is arbitrary.
    parts: list[CommitRange]

    @property
    def patches(self) -> tuple[CommitRange, ...]:
        return self.whole, *self.parts


class _History(Struct, frozen=True):
    """A commit graph, with the reachability of each commit from the target's tips and from each base commit."""

    graph: Graph
    masks: defaultdict[str, int]
    base_bits: dict[str, int]

    def is_on_target(self, commit: str) -> bool:
        return bool(self.masks[commit] & _TARGET_BIT)

    def is_in_base(self, commit: str, commit_range: CommitRange) -> bool:
        return bool(self.masks[commit] & self.base_bits[commit_range[0]])

    def select_target_commits(self, ranges: Iterable[CommitRange]) -> Graph:
        """Return the commits that the target has gained since the base of at least one of `ranges`."""
        base_mask = sum({self.base_bits[base] for base, _ in ranges})
        return {
            commit: parents
            for commit, parents in self.graph.items()
            if self.masks[commit] & _TARGET_BIT and ~self.masks[commit] & base_mask
        }


def filter_existing_commits(root: Path, commits: Iterable[str]) -> set[str]:
    """Return the items of `commits` that are the full id of a commit in this repository."""
    query = "".join(f"{commit}\n" for commit in filter(re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}").fullmatch, commits))
    listing = run_git(root, "cat-file", "--buffer", "--batch-check=%(objecttype) %(objectname)", stdin=query.encode())
    return {line[7:] for line in listing.split("\n") if line.startswith("commit ")}


def read_first_parents(root: Path, commits: Iterable[str]) -> dict[str, str]:
    """Return the first parent of each of `commits` that exists in this repository."""
    query = "".join(f"{commit}\n" for commit in filter_existing_commits(root, commits))
    listing = run_git(root, "rev-list", "--no-walk", "--parents", "--stdin", stdin=query.encode()) if query else ""
    return {row[0]: row[1] for row in map(str.split, listing.splitlines()) if len(row) > 1}


def search_merges(root: Path, tips: Sequence[str], ranges: Collection[CommitRange]) -> dict[CommitRange, MergeSearch]:
    """Search for the change of each range among the commits that `tips` have gained since the range's base."""
    history = _read_history(root, tips, ranges)
    changes = {commit_range: _build_change(root, history, tips, commit_range) for commit_range in ranges}
    path_digests = compute_path_digests(root, (patch for change in changes.values() for patch in change.patches))
    results = {}
    unmerged_changes = {}
    for commit_range, change in changes.items():
        if not change.commits or not path_digests[change.whole]:
            results[commit_range] = MergeSearch()
        elif history.is_on_target(commit_range[1]):
            results[commit_range] = MergeSearch(MergePoint("merge", commit_range[1]))
        else:
            unmerged_changes[commit_range] = change
    results |= _search_copies(root, history, unmerged_changes, path_digests)

    merge_points = {key: result.merge_point for key, result in results.items() if result.merge_point}
    graph = history.select_target_commits(merge_points)
    own_parts = {key: _list_own_parts(history.graph, changes[key]) for key in merge_points}
    # Copies of a change with a true merge matter only after a revert, and searching for them doubles the cost.
    copied_ranges = {key for key, merge_point in merge_points.items() if merge_point.how != "merge"}
    results |= _search_reverts(root, history, graph, merge_points, own_parts, copied_ranges)
    reverted = {key: merge_points[key] for key in merge_points.keys() - copied_ranges if results[key].is_reverted}
    return results | _search_reverts(root, history, graph, reverted, own_parts, reverted.keys())


def filter_valid_results(
    root: Path, old_tips: Sequence[str], new_tips: Sequence[str], results: Mapping[CommitRange, MergeSearch]
) -> dict[CommitRange, MergeSearch]:
    """Return the `results` for `old_tips` that are still valid for `new_tips`, reading only the commits in between."""
    if try_git(root, "rev-list", "--max-count=1", *old_tips, "--not", *new_tips) != "":
        return {}  # commits were removed from the branch
    new_commits = _read_graph(root, new_tips, old_tips)
    path_digests = {digest for result in results.values() for digest in result.path_digests}
    new_ids = {*new_commits, *_index_patches(root, new_commits, path_digests)}
    if any(result.merge_point for result in results.values()):
        new_ids.update(RevertLog(root, new_commits).reverted_commits)
    return {key: result for key, result in results.items() if new_ids.isdisjoint(result.watched_ids)}


def _read_history(root: Path, tips: Sequence[str], ranges: Collection[CommitRange]) -> _History:
    base_bits = {base: _TARGET_BIT << index for index, base in enumerate({base for base, _ in ranges}, 1)}
    common_ancestor = query_git(root, "merge-base", "--octopus", *base_bits)
    graph = _read_graph(
        root, [*tips, *base_bits, *(tip for _, tip in ranges)], [common_ancestor] if common_ancestor else []
    )
    masks = _compute_reachability(graph, [*((tip, _TARGET_BIT) for tip in tips), *base_bits.items()])
    return _History(graph, masks, base_bits)


def _search_copies(
    root: Path, history: _History, changes: Mapping[CommitRange, _Change], path_digests: Mapping[CommitRange, str]
) -> dict[CommitRange, MergeSearch]:
    """Search the target for a squashed or rebased copy of each of `changes`."""
    patch_ids = compute_patch_ids(root, (patch for change in changes.values() for patch in change.patches))
    graph = history.select_target_commits(changes)
    target_patches = _index_patches(root, graph, {path_digests[patch] for patch in patch_ids})
    pairs = [(patch, copy) for patch, patch_id in patch_ids.items() for copy in target_patches[patch_id]]
    matching_pairs = filter_same_location(root, pairs)
    results = {}
    for commit_range, change in changes.items():
        patches = [patch for patch in change.patches if patch_ids[patch]]
        copies = {
            patch: [
                commit
                for parent, commit in target_patches[patch_ids[patch]]
                if (patch, (parent, commit)) in matching_pairs
                and not history.is_in_base(commit, commit_range)
                and commit not in change.commits
            ]
            for patch in patches
        }
        part_copies = [copies[part] for part in change.parts if patch_ids[part]]
        if merge_point := _select_merge_point(copies[change.whole], part_copies):
            results[commit_range] = MergeSearch(merge_point)
        else:
            unmerged_commits = (commit for commit in change.commits if not history.is_on_target(commit))
            results[commit_range] = MergeSearch(
                path_digests=tuple(path_digests[patch] for patch in patches),
                watched_ids=(*unmerged_commits, *{patch_ids[patch] for patch in patches}),
            )
    return results


def _search_reverts(
    root: Path,
    history: _History,
    graph: Graph,
    merge_points: Mapping[CommitRange, MergePoint],
    own_parts: Mapping[CommitRange, dict[CommitRange, list[str]]],
    copied_ranges: Collection[CommitRange],
) -> dict[CommitRange, MergeSearch]:
    """Add the reverts in `graph` to each of `merge_points`. A revert has an inverse patch or Git's revert message.

    For the ranges in `copied_ranges`, a commit with the same patch as a part applies that part.
    """
    if not merge_points:
        return {}
    patches = [_invert_range(part) for commit_range in merge_points for part in own_parts[commit_range]]
    patches += [part for commit_range in copied_ranges for part in own_parts[commit_range]]
    path_digests = compute_path_digests(root, patches)
    patch_ids = compute_patch_ids(root, patches)
    target_patches = _index_patches(root, graph, set(path_digests.values()))
    pairs = [(patch, copy) for patch in patch_ids for copy in target_patches[patch_ids[patch]] if copy != patch]
    matching_pairs = filter_same_location(root, pairs)
    revert_log = RevertLog(root, graph)
    results = {}
    for commit_range, merge_point in merge_points.items():
        parts = own_parts[commit_range]
        effects = {_invert_range(part): dict.fromkeys(commits, False) for part, commits in parts.items()}
        if commit_range in copied_ranges:  # these take precedence: a change may contain a commit and its revert
            effects |= {part: dict.fromkeys(commits, True) for part, commits in parts.items()}
        patch_matches: dict[str, Effect] = {}
        for patch, effect in effects.items():
            copies = (copy[1] for copy in target_patches[patch_ids[patch]] if (patch, copy) in matching_pairs)
            patch_matches |= {commit: effect for commit in copies if not history.is_in_base(commit, commit_range)}
        own_commits = {commit: {commit: True} for commits in parts.values() for commit in commits}
        state = revert_log.replay(own_commits, patch_matches)
        # A revert that is older than a true merge undid another copy of the patch.
        reverts = [
            revert
            for commit, revert in state.reverted_by.items()
            if merge_point.how != "merge" or is_ancestor(root, commit, revert)
        ]
        watched_patches = effects.keys() if reverts else effects.keys() - parts.keys()
        results[commit_range] = MergeSearch(
            MergePoint(merge_point.how, state.reapplied_by or merge_point.commit, tuple(dict.fromkeys(reverts))),
            tuple({path_digests[patch] for patch in watched_patches}),
            (*state.related_commits, *{patch_ids[patch] for patch in watched_patches}),
        )
    return results


def _list_own_parts(graph: Graph, change: _Change) -> dict[CommitRange, list[str]]:
    """Return the commits that each first-parent commit of `change`, and the whole change, represent.

    Commits that the change merged from its target are excluded, because reverting them does not revert the change.
    """
    parts: dict[CommitRange, list[str]] = {}
    commit = change.whole[1]
    while commit in change.commits and (parents := graph[commit]):
        if len(parents) == 1:
            parts[parents[0], commit] = [commit]
        commit = parents[0]
    return parts | {change.whole: [commit for _, commit in parts] or [change.whole[1]]}


def _invert_range(commit_range: CommitRange) -> CommitRange:
    return commit_range[1], commit_range[0]


def _select_merge_point(whole_copies: list[str], part_copies: list[list[str]]) -> MergePoint | None:
    """Return the squash or rebase that the copies prove, if any. Each copy counts for only one part."""
    if whole_copies:
        return MergePoint("squash", whole_copies[0])
    if part_copies and all(
        len(copies) >= part_count for copies, part_count in Counter(map(tuple, part_copies)).items()
    ):
        return MergePoint("rebase", part_copies[0][0])
    return None


def _read_graph(root: Path, tips: Iterable[str], excluded_commits: Iterable[str]) -> Graph:
    revisions = "".join(f"{line}\n" for line in (*tips, *(f"^{commit}" for commit in excluded_commits)))
    listing = run_git(root, "rev-list", "--topo-order", "--parents", "--stdin", stdin=revisions.encode())
    return {line[0]: line[1:] for line in map(str.split, listing.splitlines())}


def _compute_reachability(graph: Graph, starts: Iterable[tuple[str, int]]) -> defaultdict[str, int]:
    """Return, for each commit, the union of the bits of all `starts` that reach it."""
    masks = defaultdict[str, int](int)
    for commit, bit in starts:
        masks[commit] |= bit
    for commit, parents in graph.items():
        for parent in parents:
            masks[parent] |= masks[commit]
    return masks


def _build_change(root: Path, history: _History, tips: Sequence[str], commit_range: CommitRange) -> _Change:
    base, tip = commit_range
    commits: Graph = {}
    pending = [tip]
    while pending:
        commit = pending.pop()
        if commit in history.graph and commit not in commits and not history.is_in_base(commit, commit_range):
            commits[commit] = history.graph[commit]
            pending += history.graph[commit]
    unmerged_commits = {commit: parents for commit, parents in commits.items() if not history.is_on_target(commit)}
    if all(len(parents) == 1 for parents in unmerged_commits.values()):
        parts = [(parents[0], commit) for commit, parents in unmerged_commits.items()]
        return _Change(commit_range, frozenset(commits), parts)
    # If the target was merged into the change, a squash contains only the difference from the fork point.
    fork_point = query_git(root, "merge-base", tip, *tips)
    return _Change((fork_point if fork_point in commits else base, tip), frozenset(commits), [])


def _index_patches(root: Path, graph: Graph, path_digests: Collection[str]) -> defaultdict[str, list[CommitRange]]:
    """Return the commits of `graph` that have one of `path_digests`, by patch id."""
    ranges = [(parents[0], commit) for commit, parents in graph.items() if path_digests and len(parents) == 1]
    matching_ranges = (
        commit_range
        for commit_range, digest in compute_path_digests(root, ranges).items()
        if digest and digest in path_digests
    )
    ranges_by_patch_id = defaultdict(list)
    for commit_range, patch_id in compute_patch_ids(root, matching_ranges).items():
        ranges_by_patch_id[patch_id].append(commit_range)
    return ranges_by_patch_id
