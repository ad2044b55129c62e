"""`accept`."""

from typing import Annotated

from buildbeat.cli.options import JsonOption, OpenWorkOption, UserContextOption
from buildbeat.cli.output import print_json, print_lines, render_hints
from buildbeat.services import works


def accept_artifacts(
    *,
    context: UserContextOption,
    work: OpenWorkOption = None,
    artifact: Annotated[str, "plan (the default), intent or spec; separate several with commas", "NAMES"] = "plan",
    json: JsonOption = False,
) -> None:
    """Accept the plan, intent or spec of a Work. The acceptance is valid until the file changes."""
    artifact_names = [name.strip() for name in artifact.split(",") if name.strip()]
    result = works.accept_artifacts(context, work, artifact_names)
    if json:
        print_json({"accepted": result.decisions, "next": result.hints})
        return
    print_lines(*(f"accepted {path}" for path in result.paths))
    print_lines(*(render_hints(result.hints) or [f"  {result.advice}"]))
