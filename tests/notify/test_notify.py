import shlex
import subprocess
import sys

import anyio
import pytest

from buildbeat import notify
from buildbeat.common.errors import BadInput, create_hint
from buildbeat.notify import dispatch, transport
from buildbeat.store.layout import Repo
from tests.support.project import RUN, WORK, wait_until
from tests.support.webhook_server import SECRET, WebhookServer, configure_channel

WEBHOOK_KEYS = {"kind", "run", "work", "status", "repo", "at", "title", "reasons", "candidate", "nextReply", "text"}
LOG_LINE = "a line of the worker's log"


@pytest.fixture
def send_notification(project, monkeypatch):
    monkeypatch.setattr(dispatch, "RETRY_DELAYS", (0, 0))

    async def send(url, kind="webhook", **keys):
        configure_channel(project, kind, **keys)
        monkeypatch.setenv("HOOK_URL", url)
        failures = await notify.send_notification(
            Repo(project.root), "paused", (f"a reason\n{LOG_LINE}",), (create_hint("inbox"),)
        )
        assert SECRET not in f"{failures} {read_notify_log(project)}"
        return failures

    return send


def read_notify_log(project):
    path = project.root / ".buildbeat/runtime/notify.log"
    return path.read_text() if path.exists() else ""


def test_request_and_termination_are_sent_and_suggested_reply_works(project):
    configure_channel(project)
    with WebhookServer() as server:
        env = {"HOOK_URL": server.url}
        output = project.start_run(env=env)
        (request_body,) = server.bodies
        assert request_body.keys() == WEBHOOK_KEYS
        assert [request_body[key] for key in ("kind", "run", "work")] == ["HUMAN_REQUESTED", RUN, WORK]
        assert request_body["candidate"] == project.run_git("rev-parse", f"run/{RUN}")
        output += project.run_cli(*shlex.split(request_body["nextReply"][0])[1:], env=env)
    assert [(body["kind"], body["status"]) for body in server.bodies[1:]] == [("RUN_TERMINAL", "SUCCEEDED")]
    assert str(project.root) not in str(server.bodies)
    stored = b"".join(path.read_bytes() for path in project.root.rglob("*") if path.is_file())
    assert SECRET not in output and SECRET.encode() not in stored


def test_stall_is_sent_and_unresponsive_server_does_not_block_step(project, tmp_path):
    release_file = tmp_path / "release"
    project.write_config({"verifier": f"until test -e {release_file}; do sleep 0.05; done"}, stallAfterMs=500)
    configure_channel(project, events=["STALLED"])
    with WebhookServer(None) as server:
        process = project.spawn_cli("start", "--work", WORK, env={"HOOK_URL": server.url})
        wait_until(lambda: any("verify" in body["title"] for body in server.bodies))
        release_file.touch()
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 0, output
    assert {body["kind"] for body in server.bodies} == {"STALLED"}
    assert "STALLED hook CANCELLED" in (project.get_run_directory() / "notify.log").read_text()


def test_http_error_does_not_affect_run(project):
    configure_channel(project)
    with WebhookServer((403, b"")) as server:
        project.start_run(env={"HOOK_URL": server.url})
    assert project.get_request()["kind"] == "final-decision"
    assert "HUMAN_REQUESTED hook FAILED HTTP 403" in (project.get_run_directory() / "notify.log").read_text()


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("kind", "responses", "request_count", "failures"),
    [
        ("webhook", [(503, b""), (429, b""), (204, b"")], 3, []),
        ("webhook", [(500, b"")], 3, ["hook FAILED HTTP 500"]),
        ("webhook", [(404, SECRET.encode())], 1, ["hook FAILED HTTP 404"]),
        ("dingtalk", [(200, b'{"errcode":0,"errmsg":"ok"}')], 1, []),
        ("dingtalk", [(200, b'{"errcode":310000,"errmsg":"keywords"}')], 1, ["hook FAILED DingTalk errcode 310000"]),
        ("dingtalk", [(200, b"<html>")], 1, ["hook FAILED invalid DingTalk response"]),
    ],
)
async def test_only_transient_failures_are_retried(send_notification, kind, responses, request_count, failures):
    with WebhookServer(*responses) as server:
        assert await send_notification(server.url, kind) == failures
    assert len(server.bodies) == request_count


@pytest.mark.anyio
async def test_dingtalk_message_has_keyword_and_no_log_lines(send_notification):
    with WebhookServer((200, b'{"errcode":0}')) as server:
        await send_notification(server.url, "dingtalk", keyword="告警")
    content = server.bodies[0]["text"]["content"]
    assert server.bodies[0]["msgtype"] == "text" and content.startswith("告警\n[BuildBeat] paused")
    assert "- a reason" in content and "buildbeat inbox" in content
    assert LOG_LINE not in content


@pytest.mark.anyio
async def test_apprise_delivers_and_reports_failure(send_notification):
    with WebhookServer((200, b"{}"), (500, b"")) as server:
        url = server.url.replace("http://", "json://")
        assert await send_notification(url, "apprise") == []
        assert await send_notification(url, "apprise") == ["hook FAILED Apprise could not deliver the message"]
    assert server.bodies[0]["title"] == "[BuildBeat] paused" and "a reason" in server.bodies[0]["message"]


@pytest.mark.anyio
@pytest.mark.parametrize(("kind", "scheme"), [("webhook", "http"), ("apprise", "json")])
async def test_unresponsive_server_times_out(send_notification, monkeypatch, kind, scheme):
    monkeypatch.setattr(dispatch, "TIMEOUT_SECONDS", 0.2)
    with WebhookServer(None) as server, anyio.fail_after(30):
        assert await send_notification(server.url.replace("http", scheme), kind) == [
            "hook FAILED timed out after 0.2 s"
        ]


@pytest.mark.anyio
async def test_channel_receives_only_subscribed_events(send_notification):
    with WebhookServer() as server:
        assert await send_notification(server.url, events=["RUN_TERMINAL"]) == []
    assert not server.bodies


@pytest.mark.parametrize(
    ("kind", "url", "problem"),
    [
        ("webhook", "", "HOOK_URL is not set"),
        ("webhook", f"file:///{SECRET}", "HOOK_URL does not contain an http or https URL"),
        ("webhook", f"http://127.0.0.1:{SECRET}", "HOOK_URL does not contain an http or https URL"),
        ("apprise", f"nothing://{SECRET}", "HOOK_URL does not contain a URL that Apprise supports"),
        ("webhook", "http://127.0.0.1/hook", None),
    ],
)
def test_channel_status_reports_blocking_reason(project, monkeypatch, kind, url, problem):
    configure_channel(project, kind)
    monkeypatch.setenv("HOOK_URL", url)
    assert [channel.problem for channel in notify.list_channels(Repo(project.root))] == [problem]


def test_apprise_is_optional(project, monkeypatch):
    configure_channel(project, "apprise")
    monkeypatch.setenv("HOOK_URL", "json://127.0.0.1")
    monkeypatch.setattr(transport, "find_spec", lambda _: None)
    assert "`notify` extra" in notify.list_channels(Repo(project.root))[0].problem


@pytest.mark.parametrize("key", ["url", "urlEnv"])
def test_url_in_config_is_rejected_without_quoting_it(project, key):
    configure_channel(project, **{key: f"http://127.0.0.1/{SECRET}"})
    with pytest.raises(BadInput, match=rf"notify.yaml:1: channels\[0\].{key}") as refusal:
        notify.create_notifier(Repo(project.root))
    assert SECRET not in str(refusal.value)


def test_repository_without_channels_imports_no_dependencies(tmp_path):
    code = """if True:
        import sys, pathlib, buildbeat.notify as n, buildbeat.store.layout as l
        print(n.create_notifier(l.Repo(pathlib.Path())), {"httpx", "yaml", "anyio", "apprise"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "None set()\n"


@pytest.mark.parametrize("channel", ["{url}", "{{id: a, urlEnv: A, type: '{url}'}}", "{{'{url}': 1}}"])
def test_url_in_unexpected_key_is_not_printed(project, channel):
    entry = channel.format(url="https://chat.invalid/hook/s3cret")
    project.write_file(".buildbeat/notify.yaml", f"kind: notify\nversion: 1\nchannels:\n  - {entry}\n")
    output = project.run_cli("doctor", expected_status=1)
    assert "notify.yaml:4" in output and "s3cret" not in output
