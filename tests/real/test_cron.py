"""A real cron daemon runs the line that `observe cron` printed. It needs root, or sudo without a password."""

import getpass
import os
import shlex
import subprocess
import sys
from contextlib import contextmanager

import pytest

from buildbeat.observe.drafts.storage import read_drafts
from buildbeat.observe.ledger import read_observe
from tests.support.observe import ObservedProject
from tests.support.project import Project, wait_until
from tests.support.webhook_server import WebhookServer, configure_channel

pytestmark = pytest.mark.real

#: The daemon's clock runs this many times faster, so that its minutes are short. Its jobs see the real clock.
CLOCK_SPEED = int(os.environ.get("CRON_SPEED", "30"))
FETCH_SCRIPT = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1], timeout=10)"


@contextmanager
def run_cron_daemon(crontab_path):
    """Run cron with only `crontab_path`. Its processes are terminated with its PID namespace."""
    namespace_options = ["--dev-bind", "/", "/", "--dev", "/dev", "--unshare-pid", "--as-pid-1", "--proc", "/proc"]
    namespace_options += ["--tmpfs", "/run", "--tmpfs", "/etc/cron.d", "--ro-bind", "/dev/null", "/etc/crontab"]
    namespace_options += ["--perms", "1730", "--tmpfs", "/var/spool/cron/crontabs"]
    script = f"crontab -u {getpass.getuser()} {shlex.quote(str(crontab_path))} || exit\n"
    script += f"faketime -f '+0 x{CLOCK_SPEED}' /usr/sbin/cron -f & echo started; read _"
    sudo = ["sudo", "-n"] if os.geteuid() else []
    argv = [*sudo, "bwrap", *namespace_options, "sh", "-c", script]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as daemon:
        assert daemon.stdout.readline() == "started\n"
        yield


def test_cron_cycles_report_an_outage_its_recovery_and_its_recurrence(tmp_path):
    project = Project(tmp_path / "100% my project")
    observed = ObservedProject(project)
    configure_channel(project)

    def wait_for_cron(condition):
        wait_until(condition, seconds=60 + 180 / CLOCK_SPEED)

    with WebhookServer() as service, WebhookServer() as hook:
        probe = {"command": sys.executable, "args": ["-c", FETCH_SCRIPT, service.url]}
        observed.configure({"id": "site", **probe, "schedule": "1s", "diagnose": {"run": "echo port is closed"}})
        line = project.run_cli("observe", "cron", stderr=subprocess.DEVNULL)
        crontab_path = tmp_path / "crontab"
        crontab_path.write_text(f'MAILTO=""\nHOOK_URL={hook.url}\n{line}')
        with run_cron_daemon(crontab_path):
            wait_for_cron(lambda: read_observe(observed.repo).state.finished_at)
            assert project.run_json("observe", "status")["probes"][0]["last"]["status"] == "passed"
            assert not read_drafts(observed.repo).valid

            service.__exit__()
            wait_for_cron(lambda: hook.bodies)
            triage_output = project.run_cli(*shlex.split(hook.bodies[0]["nextReply"][0])[1:])
            intent = observed.repo.get_artifact_path(observed.draft.header.work, "intent").read_text()
            assert "Connection refused" in intent and "port is closed" in intent
            assert "approve" in observed.run_hint(triage_output, "start")

            with WebhookServer(port=service.port):
                wait_for_cron(lambda: observed.draft.header.recovered)
            wait_for_cron(lambda: hook.bodies[1:])
    assert "reopened" in hook.bodies[1]["text"] and observed.draft.header.is_open
    project.run_cli("replay", "--observe")
