"""Formats tool calls for display. All agents use nearly the same tool and argument names."""

from collections.abc import Mapping

_TOOLS_BY_VERB = {
    "editing": ("write", "edit", "multiedit", "notebookedit", "write_file", "replace", "apply_patch"),
    "reading": ("read", "read_file", "list", "list_directory"),
    "running": ("bash", "run_shell_command"),
    "searching for": ("grep", "glob", "grep_search", "websearch", "google_web_search"),
    "fetching": ("webfetch", "web_fetch"),
}
_SUBJECT_ARGUMENTS = (
    "command",
    "file_path",
    "filePath",
    "notebook_path",
    "pattern",
    "query",
    "url",
    "dir_path",
    "path",
)


def is_read_tool(tool: str) -> bool:
    return tool.lower() in (*_TOOLS_BY_VERB["reading"], "read_many_files", "grep", "glob", "grep_search")


def format_tool_call(tool: str, arguments: Mapping[str, object]) -> str:
    verb = next((verb for verb, tools in _TOOLS_BY_VERB.items() if tool.lower() in tools), None)
    subject = next((arguments[name] for name in _SUBJECT_ARGUMENTS if name in arguments), None)
    return f"{verb} {subject}" if verb and subject else f"using {tool}"
