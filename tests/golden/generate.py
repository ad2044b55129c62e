"""Write `data/` from the released version.

Usage: python -m tests.golden.generate RELEASED_COMMAND [SCENARIO...]
"""

import json
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.golden.declarations import describe_command, introspect_package, list_commands
from tests.golden.scenarios import ARCHIVED_SCENARIOS, SCENARIOS
from tests.golden.support import DATA_DIRECTORY, Workspace, start_fork_server

#: Archived logs contain this path, so it is fixed and does not depend on the machine.
GENERATION_DIRECTORY = Path("/tmp/buildbeat-golden")

#: The structs of release 0.1.0 that are stored, printed as JSON or read from config, by their module in that release.
#: `*` selects all structs of a module, except those prefixed with `-`. The disposable index is not pinned.
RELEASED_STRUCTS = {
    "cli.report.archive": "Written",
    "config.model": "Requirement",
    "config.notify": "*",
    "config.observe": "* -ObserveConfig",
    "config.pool": "* -Pool",
    "config.presets": "*",
    "config.profiles": "*",
    "config.settings": "*",
    "delivery.pending": "Outcome",
    "git.merge_check": "MergeCheck",
    "kernel.brakes": "Note",
    "kernel.criteria": "*",
    "kernel.drafts": "*",
    "kernel.errors": "Hint",
    "kernel.events": "* -Event",
    "kernel.findings": "*",
    "kernel.observe": "* -ProbeState -ObserveState",
    "kernel.policy": "*",
    "kernel.pool": "Suspension Standing",
    "kernel.rules": "*",
    "kernel.text": "SecretDigest",
    "kernel.trail": "* -Trail",
    "kernel.usage": "*",
    "kernel.workflow": "*",
    "loop.order": "Ending Outcome Summary",
    "loop.roles": "Unavailable",
    "notify.message": "Message",
    "observe.cycle": "*",
    "observe.drafting": "*",
    "observe.journal": "*",
    "observe.triage": "*",
    "runner.attended": "Assignment",
    "runner.briefing": "*",
    "runner.leftovers": "Leftover",
    "runner.repair": "Repair",
    "store.account": "FindingRow RulingRow",
    "store.chain": "_Envelope",
    "store.live": "Live",
    "store.run_record": "*",
    "store.work": "DecisionRow",
    "views.active": "*",
    "views.audit": "*",
    "views.backlog": "CardView",
    "views.candidate": "*",
    "views.cohorts": "*",
    "views.comparison": "*",
    "views.deliveries": "*",
    "views.doctor.check": "*",
    "views.drafts": "*",
    "views.findings": "*",
    "views.flight": "*",
    "views.follow": "*",
    "views.inbox": "*",
    "views.loop": "*",
    "views.metrics": "*",
    "views.observe": "*",
    "views.overview": "*",
    "views.picks": "LeftCard",
    "views.run": "*",
    "views.stages": "Artifact",
    "views.standing": "*",
    "views.steps": "*",
}


def is_pinned_struct(qualified_name):
    module_name, _, class_name = qualified_name.removeprefix("buildbeat.").rpartition(".")
    selectors = RELEASED_STRUCTS.get(module_name, "").split()
    return class_name in selectors or ("*" in selectors and f"-{class_name}" not in selectors)


def write_expected(name, entries_by_label):
    (DATA_DIRECTORY / f"{name}.json").write_text(json.dumps(entries_by_label, indent=1) + "\n")


def write_declarations(workspace):
    write_expected("commands", {name: describe_command(workspace, name) for name in list_commands(workspace)})
    write_expected("api", introspect_package(workspace, "api"))
    structs = introspect_package(workspace, "structs")
    write_expected("structs", {name: keys for name, keys in sorted(structs.items()) if keys and is_pinned_struct(name)})


def main():
    command = Path(sys.argv[1]).absolute()

    @contextmanager
    def create_workspace(name):
        directory = GENERATION_DIRECTORY / name
        directory.mkdir(parents=True)
        try:
            yield Workspace(directory, command, server)
        finally:
            shutil.rmtree(directory)

    with start_fork_server(command) as server:
        with create_workspace("declarations") as workspace:
            write_declarations(workspace)
        for name in sys.argv[2:] or SCENARIOS | ARCHIVED_SCENARIOS:
            run_scenario, record_queries = ARCHIVED_SCENARIOS.get(name) or (SCENARIOS[name], None)
            with create_workspace(name) as workspace:
                run_scenario(workspace)
                if name in SCENARIOS:
                    write_expected(f"output_{name}", workspace.observations)
                if record_queries is None:
                    continue
                workspace.create_archive(name)
            with create_workspace(f"{name}-extracted") as workspace:
                workspace.extract_archive(name)
                record_queries(workspace)
                write_expected(f"stored_{name}", workspace.observations)


if __name__ == "__main__":
    main()
