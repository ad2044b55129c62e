"""Call each function of `buildbeat.api` in the current directory, and print the results as JSON."""

import asyncio
import json

from buildbeat import api


async def call_functions():
    await api.accept(".", "API", "plan", by="reviewer")
    views = {"start": await api.start(".", work="API", by="reviewer")}
    run_id = views["start"].run
    views["read"] = await api.read(".", run_id)
    views["approve"] = await api.approve(".", run_id, transition=views["read"].request.transition)
    views["resume"] = await api.resume(".", run_id)
    views["reject"] = await api.reject(".", run_id, reason="not needed")
    views["stop"] = await api.stop(".", (await api.start(".", "Add a date filter")).run, reason="not needed")
    results = {
        name: {"status": view.status, "phase": view.phase, "ok": isinstance(view, api.RunView)}
        for name, view in views.items()
    }
    try:
        await api.approve(".", run_id)
    except api.BuildbeatError as error:
        results["error"] = {"hints": [{"argv": hint.argv, "why": hint.why} for hint in error.hints]}
    return results


if __name__ == "__main__":
    print(json.dumps(asyncio.run(call_functions())))
