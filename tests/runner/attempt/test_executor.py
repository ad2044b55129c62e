"""The runner passes each attempt to the executor of its hooks, as serializable values."""

import anyio
import msgspec

from buildbeat.execution.executor import AttemptReport, AttemptRequest
from buildbeat.runner.assembly import load_resources
from buildbeat.runner.attempt.local_executor import LocalExecutor
from buildbeat.runner.hooks import RunHooks
from buildbeat.runner.run_config import load_run_config
from buildbeat.runner.run_loop import execute_run
from buildbeat.runner.session import open_run
from buildbeat.store.layout import Repo
from tests.support.project import RUN


class SerializingExecutor:
    """Encodes and decodes each request and report, as a transport to another machine would."""

    def __init__(self):
        self.delegate = None
        self.step_ids = []

    async def run_attempt(self, request, sink):
        decoded_request = msgspec.json.decode(msgspec.json.encode(request), type=AttemptRequest)
        assert decoded_request == request
        self.step_ids.append(request.step.id)
        report = await self.delegate.run_attempt(decoded_request, sink)
        decoded_report = msgspec.json.decode(msgspec.json.encode(report), type=AttemptReport)
        assert decoded_report == report
        return decoded_report


async def resume_run(repo, executor):
    async with open_run(repo, RUN, RunHooks(executor=executor)) as session:
        resources = await load_resources(load_run_config(repo, session.state, None))
        executor.delegate = LocalExecutor(session, resources)
        await execute_run(session, resources)


def test_run_completes_through_a_serializing_executor(project):
    project.write_config(stopAt=["build"])
    project.start_run(expected_status=3)
    project.run_cli("approve")
    executor = SerializingExecutor()
    anyio.run(resume_run, Repo(project.root), executor)
    assert executor.step_ids == project.list_steps() == ["build", "verify", "review"]
    assert project.get_request()["kind"] == "final-decision"


def test_git_error_while_committing_keeps_the_flag_that_names_the_backup_ref(project):
    project.run_git("config", "filter.broken.clean", "false")
    project.run_git("config", "filter.broken.required", "true")
    fixer = "git commit -q --amend -m Amended; echo '*.bin filter=broken' > .gitattributes; echo data > src/new.bin"
    project.write_config({"verifier": "false", "fixer": fixer})
    project.start_run(expected_status=3)
    result = project.list_events("STEP_FINISHED")[-1]
    assert (result["step"], result["infra"]) == ("fix", True)
    [backup_ref] = [flag.split()[-1] for flag in result["flags"]]
    assert project.run_git("show", f"{backup_ref}:src/app.txt")
