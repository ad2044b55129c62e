"""Replaces `gh`. The first argument is a JSON file with the pull requests; the others are those of `gh`."""

import json
import sys
from pathlib import Path

CHECK_RUN = {
    "id": 1,
    "name": "tests",
    "status": "completed",
    "conclusion": "success",
    "completed_at": "2020-01-01T00:00:00Z",
    "app": {"slug": "github-actions"},
    "output": {"title": None, "summary": None, "text": None},
}


def get_response(pull_requests, args):
    match args:
        case ["--version"]:
            return "gh version 2.80.0 (2025-09-23)"
        case ["pr", "list", *_]:
            branch = args[args.index("--head") + 1]
            return json.dumps([pull for pull in pull_requests if pull["exists"] and pull["headRefName"] == branch])
        case ["pr", "create", *_]:
            pull_requests[-1]["exists"] = True
            return pull_requests[-1]["url"]
        case ["pr", "view", number, *_]:
            return json.dumps(pull_requests[int(number) - 1])
    if any("/check-runs" in argument for argument in args):
        return json.dumps(CHECK_RUN)
    return "" if any("/status" in argument for argument in args) else "{}"


if __name__ == "__main__":
    state_path = Path(sys.argv[1])
    state = json.loads(state_path.read_text())
    print(get_response(state, sys.argv[2:]))
    state_path.write_text(json.dumps(state))
