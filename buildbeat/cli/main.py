"""The table of commands. Only the module of the invoked command is imported."""

import gc
import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple


class Command(NamedTuple):
    #: `module:function` in `buildbeat.cli.commands`. `cli.parsing` derives the options from the function's signature.
    target: str
    summary: str

    def load_function(self) -> Callable[..., int | None]:
        module_name, _, function_name = self.target.partition(":")
        module = import_module(f"buildbeat.cli.commands.{module_name}")
        function: Callable[..., int | None] = getattr(module, function_name)
        return function


#: The commands by help section, in the order of `--help`. A two-word name is a subcommand.
COMMAND_GROUPS = {
    "Common commands": {
        "init": Command("project.init:initialize_project", "detect the agents and tests, and write the config"),
        "start": Command("runs.start:start_run", "build, verify, fix and review, up to the merge decision"),
        "status": Command("runs.status:show_status", "show the status of a Run and the next commands"),
        "approve": Command("runs.decide:approve_run", "approve the pending request of a Run"),
        "review": Command("runs.review:review_commits", "verify and review existing commits"),
    },
    "Decisions": {
        "inbox": Command("reports.inbox:show_inbox", "list the Runs that are waiting for a decision"),
        "report": Command("reports.report:export_report", "write a Run's decision page, or an archive, as HTML"),
        "accept": Command("works.accept:accept_artifacts", "accept the current plan, intent or spec of a Work"),
        "revise": Command("runs.decide:revise_run", "send instructions to the fixer, then verify again"),
        "reject": Command("runs.decide:reject_run", "reject the pending request, which ends the Run"),
        "resume": Command("runs.start:resume_run", "continue a Run, or adopt your own commit"),
        "step show": Command("runs.step:show_step", "print the prompt of a step to perform manually"),
        "step submit": Command("runs.step:submit_step", "submit a manually performed step"),
    },
    "Monitoring": {
        "watch": Command("runs.watch:watch_run", "follow the output of a Run"),
        "logs": Command("runs.logs:print_logs", "print the output of a step"),
        "stop": Command("runs.decide:stop_run", "end a Run, even while it is running"),
        "demo": Command("project.demo:run_demo", "watch a Run on a sample project; needs no AI account"),
    },
    "Works and history": {
        "overview": Command("reports.overview:show_overview", "show the stage and next command of each Work"),
        "findings list": Command("works.findings:list_findings", "list the review findings of a Work"),
        "findings adjudicate": Command("works.findings:adjudicate_finding", "accept or dismiss a finding"),
        "close": Command("works.close:close_work", "close a Work as done or cancelled"),
        "metrics": Command("reports.metrics:show_metrics", "show outcomes, wait times and cost across all Runs"),
        "compare": Command("reports.compare:show_comparison", "compare two Runs of one Work"),
    },
    "Delivery": {
        "deliver": Command("works.deliver:deliver_run", "push the verified candidate and open its pull request"),
        "reconcile": Command("works.deliver:reconcile_deliveries", "update and show the status of each pull request"),
        "audit": Command("reports.audit:show_audit", "check the records against Git; fails on drift"),
    },
    "Backlog and loop": {
        "backlog list": Command("works.backlog:list_cards", "list the cards and their derived status"),
        "backlog add": Command("works.backlog:add_card", "add a card"),
        "backlog hold": Command("works.backlog:hold_card", "prevent the loop from selecting a card"),
        "backlog release": Command("works.backlog:release_card", "take a card off hold"),
        "next": Command("works.loop:preview_selection", "show which cards the loop would select or skip"),
        "loop go": Command("works.loop:run_loop", "start a Run for each ready card"),
        "loop pause": Command("works.loop:pause_loop", "prevent the loop from starting Runs"),
        "loop resume": Command("works.loop:resume_loop", "allow the loop to start Runs again"),
        "loop status": Command("works.loop:show_loop_status", "show the state of the loop and its Runs"),
        "agents list": Command("project.agents:list_agents", "list the state, load and health of each agent"),
        "agents route": Command("project.agents:preview_route", "show the profile and agents that a Run would get"),
        "tcr": Command("runs.tcr:run_tcr_cycle", "for a worker: verify, then commit or revert the edit"),
    },
    "Production probes": {
        "observe run": Command("project.observe:run_probes", "run the probes once, and draft a Work for a failure"),
        "observe status": Command("project.observe:show_observe_status", "show the results and due time of each probe"),
        "observe triage": Command("project.observe:triage_draft", "fix, schedule or dismiss a draft"),
        "observe cron": Command("project.observe:print_crontab_line", "print the crontab line that runs the probes"),
    },
    "Maintenance": {
        "doctor": Command("project.doctor:diagnose_project", "check whether `start` would succeed"),
        "preflight": Command("project.preflight:run_preflight", "run the worker of one step, outside any Run"),
        "gc": Command("project.gc:collect_garbage", "remove the worktrees and branches of ended Runs"),
        "events": Command("runs.ledger:list_events", "list the events in a Run's ledger"),
        "replay": Command("runs.ledger:replay_ledger", "verify a Run's ledger from its first event"),
        "repair": Command("runs.ledger:repair_ledger", "back up a damaged ledger and keep its valid events"),
        "schema": Command("project.schema:print_schema", "print the JSON Schema of a config file"),
        "completion": Command(
            "project.completion:print_completion_script", "print the completion script for bash, zsh or fish"
        ),
    },
}
COMMANDS = {name: command for commands in COMMAND_GROUPS.values() for name, command in commands.items()}


def main() -> None:
    gc.disable()  # imports allocate many objects and no garbage
    from buildbeat.cli.error_boundary import run_with_error_boundary

    exit_status = run_with_error_boundary(lambda: _dispatch_command(sys.argv[1:]))
    os._exit(exit_status)  # all output is flushed, so interpreter finalization would only cost time


def _dispatch_command(args: list[str]) -> int | None:
    from buildbeat.cli.parsing import invoke_command

    global_options = []
    if args[:1] == ["--verbose"]:
        global_options.append("--verbose")
        args = args[1:]
    if args[:1] == ["help"]:
        args = [*args[1:], "--help"]
    name = next((name for name in (" ".join(args[:2]), *args[:1]) if name in COMMANDS), None)
    if name is None:
        from buildbeat.cli.usage import handle_missing_command

        return handle_missing_command(args)
    function = COMMANDS[name].load_function()
    gc.freeze()
    gc.set_threshold(500_000)  # the default threshold would rescan the objects of a long history many times
    gc.enable()
    return invoke_command(name, function, [*global_options, *args[len(name.split()) :]], COMMANDS[name].summary)
