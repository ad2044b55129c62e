"""Keeps a worker's edit of its own card's status cell out of the candidate.

The loop writes that cell in the main checkout without committing it, so Git would refuse to merge such a candidate.
"""

from buildbeat.common.card_table import find_status_cell
from buildbeat.git.files import read_committed_file
from buildbeat.runner.attempt.context import AttemptContext
from buildbeat.runner.candidate.validation import TreeValidation


def restore_status_cell(context: AttemptContext, validation: TreeValidation) -> bool:
    """Reset the cell in the worktree to its text in `validation.base`. Return whether the file changed."""
    backlog = context.state.backlog
    if backlog not in validation.new or validation.changed.get(backlog) != "M":
        return False
    path = context.worktree.path.resolve() / backlog
    if path.resolve() != path or not path.is_file():  # never write through a worker's symbolic link
        return False
    base_content = read_committed_file(context.worktree.root, validation.base, backlog) or b""
    base_text = base_content.decode(errors="surrogateescape")
    text = path.read_bytes().decode(errors="surrogateescape")
    base_cell = find_status_cell(base_text, context.state.work)
    cell = find_status_cell(text, context.state.work)
    if base_cell is None or cell is None or text[cell].strip() == base_text[base_cell].strip():
        return False  # the edit stays in the candidate and is flagged
    restored_text = text[: cell.start] + base_text[base_cell] + text[cell.stop :]
    path.write_bytes(restored_text.encode(errors="surrogateescape"))
    context.worktree.invalidate_status_cache()
    return True


def list_backlog_flags(backlog: str, validation: TreeValidation) -> list[str]:
    """Flag any other edit: it can also block the merge, or change which cards the loop builds."""
    if backlog in validation.new and backlog in validation.changed:
        return [f"the backlog changed, which may conflict with the loop's status edits: {backlog}"]
    return []
