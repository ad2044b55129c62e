"""Sends every request to GitHub, through the `gh` CLI."""

import re
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from buildbeat.common.errors import Hint
from buildbeat.common.text import strip_control_sequences, truncate_line
from buildbeat.delivery.network import RemoteFailed, run_network_command
from buildbeat.kernel.delivery_events import PublishRequest

T = TypeVar("T")

_TIMEOUT_SECONDS = 120
_AUTHENTICATION_EXIT_STATUS = 4
_PERMISSION_ERROR_PATTERN = (
    r"(?i)HTTP 40[13]|not accessible by|not authorized|correct permissions|must have \w+ (access|rights)"
)


class PermissionDenied(RemoteFailed):
    """gh is not logged in, or its token lacks a permission."""


class PullRequestSummary(Struct, rename="camel"):
    number: int
    url: str
    base_ref_name: str
    #: Anyone can open a pull request from a fork's branch of the same name.
    is_cross_repository: bool


class Commit(Struct):
    oid: str


class User(Struct):
    login: str


class PullRequestDetails(Struct, rename="camel"):
    state: str
    is_draft: bool
    head_ref_oid: str
    base_ref_name: str
    mergeable: str
    merge_state_status: str
    review_decision: str | None
    merge_commit: Commit | None
    merged_by: User | None


class GitHub(Struct, frozen=True):
    root: Path
    #: HOST/OWNER/NAME
    repository: str

    def find_pull_request(self, branch: str) -> PullRequestSummary | None:
        """Return the open pull request whose head is `branch` in this repository, not in a fork."""
        fields = format_field_names(PullRequestSummary)
        output = self._run_pr_command("list", "--head", branch, "--state", "open", "--limit", "1000", "--json", fields)
        pulls = _decode_response(output, list[PullRequestSummary])
        return next((pull for pull in pulls if not pull.is_cross_repository), None)

    def create_pull_request(self, request: PublishRequest, title: str, body: str) -> tuple[int, str]:
        output = self._run_pr_command(
            "create", "--head", request.branch, "--base", request.remote_target, "--title", title, "-F", "-", stdin=body
        )
        match = re.search(r"https?://\S+/pull/(\d+)", output)
        if not match:
            raise RemoteFailed(f"gh pr create printed no pull request URL: {truncate_line(output)}")
        return int(match[1]), match[0]

    def update_body(self, number: int, body: str) -> None:
        """Use the REST API, because `gh pr edit` before 2.82.1 requests a field that GitHub has removed."""
        payload = msgspec.json.encode({"body": body}).decode()
        self.call_api(f"pulls/{number}", "--method", "PATCH", "--input", "-", stdin=payload)

    def fetch_pull_request(self, number: int) -> PullRequestDetails:
        output = self._run_pr_command("view", str(number), "--json", format_field_names(PullRequestDetails))
        return _decode_response(output, PullRequestDetails)

    def merge_with_squash(self, number: int, head: str, subject: str, body: str) -> None:
        self._run_pr_command(
            "merge", str(number), "--squash", "--match-head-commit", head, "--subject", subject, "--body", body
        )

    def fetch_pages(self, path: str, key: str, result_type: type[T]) -> list[T]:
        """Return the items under `key`, from every page."""
        separator = "&" if "?" in path else "?"
        lines = self.call_api(f"{path}{separator}per_page=100", "--paginate", "--jq", f".{key}[]").split("\n")
        return [_decode_response(line, result_type) for line in lines if line]

    def call_api(self, path: str, *options: str, stdin: str = "") -> str:
        host, _, name = self.repository.partition("/")
        return self._run_gh("api", f"repos/{name}/{path}", "--hostname", host, *options, stdin=stdin)

    def _run_pr_command(self, *args: str, stdin: str = "") -> str:
        return self._run_gh("pr", *args, "--repo", self.repository, stdin=stdin)

    def _run_gh(self, *args: str, stdin: str) -> str:
        result = run_network_command(self.root, "gh", *args, timeout_seconds=_TIMEOUT_SECONDS, stdin=stdin)
        if result.returncode == 0:
            return result.stdout
        stderr = " ".join(strip_control_sequences(result.stderr).split()) or f"exit status {result.returncode}"
        message = f"gh: {truncate_line(stderr.removeprefix('gh: '), 300)}"
        is_denied = re.search(_PERMISSION_ERROR_PATTERN, stderr) and "rate limit" not in stderr.lower()
        if is_denied or result.returncode == _AUTHENTICATION_EXIT_STATUS:
            raise PermissionDenied(message, Hint(("gh", "auth", "status"), "show gh's account and token scopes"))
        raise RemoteFailed(message)


def format_field_names(struct_type: type[Struct]) -> str:
    return ",".join(field.encode_name for field in msgspec.structs.fields(struct_type))


def _decode_response(payload: str, result_type: type[T]) -> T:
    try:
        return msgspec.json.decode(payload, type=result_type)
    except msgspec.DecodeError as error:
        raise RemoteFailed(f"cannot parse gh's output: {error}") from None
