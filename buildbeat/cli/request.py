"""Creates the request context of a command, and prints what its service reports."""

from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from buildbeat.cli.output import get_output_settings, print_lines, print_warning
from buildbeat.services.context import RequestContext, RequestListener, create_context, find_config_repository


class TerminalListener(RequestListener):
    """Prints to stderr. A closed stream does not fail the request."""

    def on_warning(self, message: str) -> None:
        with suppress(OSError):
            print_warning(message)

    def on_progress(self, message: str) -> None:
        with suppress(OSError):
            print_lines(message, err=True)

    def on_repository_changed(self, context: RequestContext) -> None:
        get_output_settings().context = context


def create_command_context(directory: Path | None, config_path: Path | None, user: str | None) -> RequestContext:
    """Use the repository of `directory`, else that of `config_path`, else that of the current directory."""
    if directory is None and config_path is not None:
        directory = find_config_repository(config_path)
    context = create_context(directory or Path.cwd(), user=user)
    with suppress(FileNotFoundError):  # `--repo` also works from a deleted directory
        context = replace(context, working_directory=Path.cwd())
    return attach_terminal(context)


def attach_terminal(context: RequestContext) -> RequestContext:
    """Return `context` with a TerminalListener, and make printed hints refer to its repository."""
    get_output_settings().context = context
    return replace(context, listener=TerminalListener())
