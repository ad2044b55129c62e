"""Serves a `FakeGitHub` as GitHub's GraphQL and REST APIs, on a Unix socket."""

import json
import re
from http.server import BaseHTTPRequestHandler
from socketserver import UnixStreamServer
from urllib.parse import parse_qs, urlsplit

from tests.support.fake_github import Refusal

REPOSITORY = {"id": "R_1", "name": "app", "owner": {"login": "acme"}, "viewerPermission": "WRITE"}


class Server(UnixStreamServer):
    def __init__(self, path, github):
        super().__init__(str(path), Handler)
        self.github = github
        #: The input of each mutation.
        self.inputs = []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        assert self.headers["Authorization"] == "token dummy-key-for-the-mock"
        body = self.read_body()
        try:
            if self.path == "/graphql":
                self.send_text(200, json.dumps({"data": self.execute_graphql(**json.loads(body))}))
            else:
                self.handle_rest_request(body)
        except Refusal as refusal:
            error = {"message": refusal.message}
            self.send_text(refusal.status, json.dumps({"errors": [error]} if refusal.status == 200 else error))

    do_POST = do_PATCH = do_GET

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        content = b""
        while size := int(self.rfile.readline(), 16):
            content += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return content

    def handle_rest_request(self, body):
        address = urlsplit(self.path)
        assert address.path.startswith("/repos/acme/app/")
        key, items = self.server.github.handle_rest_request(address.path, body)
        if key is None:
            return self.send_text(200, items, {"Content-Type": "text/plain"})
        query = parse_qs(address.query)
        page = int(query.get("page", [1])[0])
        size = min(int(query.get("per_page", [30])[0]), 100)
        link = f'<https://api.github.com{address.path}?per_page={size}&page={page + 1}>; rel="next"'
        response = {"total_count": len(items), key: items[(page - 1) * size : page * size]}
        return self.send_text(200, json.dumps(response), {"Link": link} if page * size < len(items) else {})

    def execute_graphql(self, query, variables=None):
        github = self.server.github
        name = re.search(r"(?:query|mutation) (\w+)", query)[1]
        if "__type" in query:
            return {alias: {"fields": []} for alias in re.findall(r"(\w+): __type", query)}
        if name == "RepositoryInfo":
            return {"repository": REPOSITORY | {"defaultBranchRef": {"name": "main"}}}
        if name in ("PullRequestList", "PullRequestForBranch"):
            github.record_call("list")
            pulls = [
                select_queried_fields(query, pull)
                for pull in github.open_pulls(variables.get("headBranch") or variables["headRefName"])
            ]
            start = int(variables.get("endCursor") or 0)
            end = start + variables.get("limit", 30)
            info = {"hasNextPage": end < len(pulls), "endCursor": str(end)}
            return {
                "repository": {"pullRequests": {"totalCount": len(pulls), "nodes": pulls[start:end], "pageInfo": info}}
            }
        if name == "PullRequestByNumber":
            github.record_call("view")
            pull = github.get_pull_request(variables["pr_number"])
            commits = {"nodes": [{"commit": {"oid": pull["headRefOid"]}}]}
            return {"repository": {"pullRequest": select_queried_fields(query, pull | {"commits": commits})}}
        mutation_input = variables["input"]
        self.server.inputs.append(mutation_input)
        if name == "PullRequestCreate":
            github.record_call("create")
            pull = github.create_pull_request(
                mutation_input["headRefName"],
                mutation_input["baseRefName"],
                mutation_input["title"],
                mutation_input["body"],
            )
            return {"createPullRequest": {"pullRequest": select_queried_fields(query, pull)}}
        assert name == "PullRequestMerge" and mutation_input["mergeMethod"] == "SQUASH", query
        github.record_call("merge")
        message = f"{mutation_input['commitHeadline']}\n\n{mutation_input['commitBody']}"
        github.merge_pull_request(
            int(mutation_input["pullRequestId"].removeprefix("PR_")),
            "robot",
            mutation_input["expectedHeadOid"],
            message,
        )
        return {"mergePullRequest": {"clientMutationId": ""}}

    def send_text(self, status, text, headers=None):
        self.send_response(status)
        default_headers = {"Content-Type": "application/json; charset=utf-8", "Content-Length": len(text.encode())}
        for name, value in (default_headers | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def select_queried_fields(query, pull):
    """Return only the fields of `pull` that `query` names, as GitHub does."""
    return {key: value for key, value in pull.items() if re.search(rf"\b{key}\b", query)}
