"""`demo`."""

import sys
from typing import Annotated

from buildbeat.cli.options import JsonOption
from buildbeat.cli.output import is_terminal, print_lines
from buildbeat.cli.request import attach_terminal
from buildbeat.cli.supervision import supervise_run
from buildbeat.common.styled_text import make_bold
from buildbeat.services import onboarding

_DELAY_SECONDS = 0.6


def run_demo(*, quick: Annotated[bool, "run the workers without delays"] = False, json: JsonOption = False) -> int:
    """Create a sample project in a temporary directory, and execute a complete Run in it. Needs no AI account."""
    has_delays = is_terminal(sys.stdout) and not (quick or json)
    context = attach_terminal(onboarding.create_demo_context(delay_seconds=_DELAY_SECONDS if has_delays else 0.0))
    if not json:
        print_lines(["The goal: ", make_bold(onboarding.DEMO_GOAL)], f"The project: {context.repository.root}")
        print_lines("The tests and the engine are real. The builder, fixer and reviewer are scripted.", "")
    return supervise_run(context, onboarding.run_demo, json=json)
