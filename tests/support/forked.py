"""Runs the command's entry point in a process that is forked from a server with the imports loaded.

Imports are half the cost of a short command, and the suite runs thousands. `Project.run_hint`, `Project.spawn_cli`
and the tests in `tests/real` use the installed script instead.
"""

import multiprocessing
import os
import sys
import tempfile
import time

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *(f"buildbeat.cli.{name}" for name in ("main", "parsing")),
        *(
            f"buildbeat.cli.commands.{name}"
            for name in ("runs.start", "runs.decide", "runs.status", "works.loop", "reports.overview")
        ),
        *("anyio._backends._asyncio", "buildbeat.execution.local.process_tree", "yaml", __name__),
    ]
)


def run_forked(args, cwd, env, *, with_stderr):
    """Return the exit status and the output."""
    with tempfile.NamedTemporaryFile("r") as output:
        process = _CONTEXT.Process(target=_run_main, args=(args, cwd, env, output.name, with_stderr))
        process.start()
        process.join(120)
        process.kill()
        return process.exitcode, output.read()


def _run_main(args, cwd, env, output, with_stderr):
    from buildbeat.cli.main import main

    null_descriptor, output_descriptor = os.open(os.devnull, os.O_RDWR), os.open(output, os.O_WRONLY | os.O_APPEND)
    for descriptor, source in enumerate(
        (null_descriptor, output_descriptor, output_descriptor if with_stderr else null_descriptor)
    ):
        os.dup2(source, descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    tempfile.tempdir = None
    sys.argv = ["buildbeat", *map(str, args)]
    main()
