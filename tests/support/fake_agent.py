"""A fake `claude` program that prints events in its stream format and calls no model."""

import json
import os
import shlex

from tests.support.project import Project

CLAUDE = {"agent": "claude"}


def make_result_event(message):
    """Return a shell line that prints a result event with `message`, 1,000 tokens and a cost of $0.25."""
    usage = {"total_cost_usd": 0.25, "modelUsage": {"scripted": {"inputTokens": 900, "outputTokens": 100}}}
    event = {"type": "result", "subtype": "success", "is_error": False, "result": message, **usage}
    return f"printf '%s\\n' {shlex.quote(json.dumps(event))}"


def install_claude(project: Project, monkeypatch, write="echo more >> src/app.txt"):
    """Put a fake `claude` on PATH that saves each prompt, passes a review, and runs `write` in any other step."""
    verdict = json.dumps({"status": "succeeded", "findings": []})
    script = f"""#!/bin/sh
step=$(printf %s "$BUILDBEAT_INPUT" | sed -n 's/^{{[^{{]*"step":"\\([a-z]*\\)".*/\\1/p')
cat > "$(dirname "$0")/$step.prompt"
if [ "$step" = review ]; then {make_result_event(verdict)}; else {write}; {make_result_event("Done.")}; fi
"""
    program = project.write_file("../bin/claude", script, 0o755)
    monkeypatch.setenv("PATH", f"{program.parent.resolve()}{os.pathsep}{os.environ['PATH']}")


def read_given_prompt(project: Project, step):
    return (project.root.parent / "bin" / f"{step}.prompt").read_text()
