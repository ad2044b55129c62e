"""A project with probes. Its cycles run in the test's process."""

import json
import shlex

import anyio

from buildbeat.observe.config import OBSERVE_FILE, load_observe_config
from buildbeat.observe.cycle import run_cycle
from buildbeat.observe.drafts.storage import read_drafts
from buildbeat.observe.drafts.triage import triage_draft
from buildbeat.observe.ledger import get_ledger_path
from buildbeat.store.layout import Repo


class ObservedProject:
    def __init__(self, project):
        self.project = project
        self.repo = Repo(project.root)
        self.ledger = get_ledger_path(self.repo)
        self.configure_probe()

    def configure(self, *probes, **settings):
        self.project.write_file(OBSERVE_FILE, json.dumps({"providers": probes, **settings}, indent=1))

    def configure_probe(self, settings=None, **keys):
        """Configure a single probe, `api`, which exits with the status in `.git/code`. `keys` override its keys."""
        probe = {"id": "api", "run": "echo looked; exit $(cat .git/code)", "diagnose": {"run": "echo the cause"}}
        self.configure(probe | keys, **settings or {})

    def set_exit_status(self, exit_status):
        self.project.write_file(".git/code", str(exit_status))

    async def run_cycle_async(self, exit_status=0, due=False):
        self.set_exit_status(exit_status)
        return await run_cycle(load_observe_config(self.project.root / OBSERVE_FILE), due=due)

    def run_cycle(self, exit_status=0, due=False):
        return anyio.run(self.run_cycle_async, exit_status, due)

    def run_cycles(self, *exit_statuses):
        """Run a cycle for each of `exit_statuses`, and return the draft outcomes of each."""
        results = [self.run_cycle(exit_status).results[0] for exit_status in exit_statuses]
        return [",".join(change.outcome for change in result.drafts) for result in results]

    def triage_draft(self, action, **options):
        return anyio.run(lambda: triage_draft(self.repo, self.draft.path.name, action, **options))

    @property
    def draft(self):
        (draft,) = read_drafts(self.repo).valid
        return draft

    def list_events(self, kind):
        return [event for event in map(json.loads, self.ledger.read_bytes().splitlines()) if event["type"] == kind]

    def run_hint(self, output, substring, **options):
        """Run the only suggested command in `output` that contains `substring`."""
        (line,) = (line for line in output.splitlines() if line.startswith("    buildbeat ") and substring in line)
        return self.project.run_cli(*shlex.split(line)[1:], **options)
