"""`close`."""

from typing import Annotated

from buildbeat.cli.options import JsonOption, UserContextOption
from buildbeat.cli.output import print_json, print_lines
from buildbeat.services import works


def close_work(
    *,
    context: UserContextOption,
    work: Annotated[str, "the Work", "WORK"],
    result: Annotated[str, "the outcome to record", "TEXT"] = "",
    cancelled: Annotated[bool, "record the Work as cancelled instead of done"] = False,
    json: JsonOption = False,
) -> None:
    """Close a Work. Its files are kept, and starting another Run reopens it."""
    row = works.close_work(context, work, result, is_cancelled=cancelled)
    if json:
        print_json({"work": work, "decision": row})
    else:
        print_lines(f"{row.decision} {work}")
