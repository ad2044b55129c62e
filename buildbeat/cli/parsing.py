"""Derives the options of a command from the signature of its function, and parses them with typer.

    def add_card(title: Annotated[str, "help", "TITLE"], *, context: ContextOption, json: JsonOption = False) -> None

A keyword-only parameter is an option, and any other is a positional argument. A parameter without a default is
required. Its type is bool (a switch, also written `--x true` or `--x false`), a Literal, a list, or another type that
typer supports. The strings in the annotation are the help text and the metavar. The docstring is the description of the
command, and the return value is the exit status. Every command also accepts `--verbose`.
"""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any, get_args

import typer

from buildbeat.cli.options import ByOption, DirectoryOption, UserContextOption, VerboseOption
from buildbeat.cli.output import BACKLOG_COMMANDS, get_output_settings
from buildbeat.cli.request import create_command_context
from buildbeat.common.debug import enable_debug_logging
from buildbeat.common.errors import BadInput, create_hint

#: The metavars of arguments that usually contain spaces.
_FREE_TEXT_METAVARS = ("GOAL", "WORDS", "TITLE", "MESSAGE")


def invoke_command(name: str, function: Callable[..., int | None], args: list[str], summary: str) -> int | None:
    parameters = list_parameters(function)
    args = _normalize_switches(args, _list_switches(parameters))
    settings = get_output_settings()
    settings.has_json_errors = "--json" in args
    values = _parse_arguments(name, parameters, args, function.__doc__ or f"{summary[0].upper()}{summary[1:]}.")
    if values is None:
        return 0
    if values.pop("verbose"):
        enable_debug_logging()
    config_path = values.get("config")
    if "context" in function.__annotations__:
        values["context"] = create_command_context(values.pop("repo"), config_path, values.pop("by", None))
    if config_path and name.split()[0] in BACKLOG_COMMANDS:
        settings.backlog_config_path = config_path.resolve()
    return function(**values)


def list_parameters(function: Callable[..., int | None]) -> list[Parameter]:
    """Return the parameters of `function` with `context` replaced by its options, followed by `verbose`."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name != "context":
            parameters.append(parameter)
            continue
        parameters.append(Parameter("repo", Parameter.KEYWORD_ONLY, default=None, annotation=DirectoryOption))
        if parameter.annotation == UserContextOption:
            parameters.append(Parameter("by", Parameter.KEYWORD_ONLY, default=None, annotation=ByOption))
    parameters.append(Parameter("verbose", Parameter.KEYWORD_ONLY, default=False, annotation=VerboseOption))
    return parameters


def get_flag(parameter: Parameter) -> str:
    return "--" + parameter.name.strip("_").replace("_", "-")


def _parse_arguments(
    name: str, parameters: list[Parameter], args: list[str], description: str
) -> dict[str, Any] | None:
    """Return None if the help was printed. The command runs outside typer, which would intercept its errors."""

    def collect_values(**values: object) -> dict[str, object]:
        return values

    collect_values.__dict__["__signature__"] = inspect.Signature(list(map(_convert_parameter, parameters)))
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(help=description, context_settings={"help_option_names": ["--help", "-h"]})(collect_values)
    try:
        values = typer.main.get_command(app).main(args, f"buildbeat {name}", standalone_mode=False)
    except typer.TyperException as error:
        raise _create_usage_error(name, parameters, args, error.format_message()) from None
    return values if isinstance(values, dict) else None


def _create_usage_error(name: str, parameters: list[Parameter], args: list[str], message: str) -> BadInput:
    """If a free-text argument was split into several, add a hint that quotes it."""
    help_hint = create_hint(*name.split(), "--help", why="list the options")
    metavar = get_args(parameters[0].annotation)[-1]
    if metavar not in _FREE_TEXT_METAVARS:
        return BadInput(message, help_hint)
    positional_args, option_args = _split_positional_args(parameters, args)
    if len(positional_args) < 2:
        return BadInput(message, help_hint)
    quoted_hint = create_hint(*name.split(), " ".join(positional_args), *option_args, why="if you meant this")
    return BadInput(f"{message}; put the {metavar.lower()} in quotes", quoted_hint, help_hint)


def _split_positional_args(parameters: list[Parameter], args: list[str]) -> tuple[list[str], list[str]]:
    """Return the positional arguments, and the options with their values."""
    switches = _list_switches(parameters)
    positional_args = []
    option_args = []
    is_value_expected = False
    for arg in args:
        if is_value_expected or arg.startswith("-"):
            option_args.append(arg)
            is_value_expected = not is_value_expected and arg not in switches and "=" not in arg
        else:
            positional_args.append(arg)
    return positional_args, option_args


def _list_switches(parameters: list[Parameter]) -> set[str]:
    return {get_flag(parameter) for parameter in parameters if get_args(parameter.annotation)[0] is bool}


def _convert_parameter(parameter: Parameter) -> Parameter:
    """Return `parameter` with the annotation that typer expects."""
    value_type, help_text, *metavars = get_args(parameter.annotation)
    settings = {"help": help_text, "metavar": metavars[0] if metavars else None, "show_default": False}
    if parameter.kind is Parameter.KEYWORD_ONLY:
        return parameter.replace(annotation=Annotated[value_type, typer.Option(get_flag(parameter), **settings)])
    return parameter.replace(annotation=Annotated[value_type, typer.Argument(**settings)])


def _normalize_switches(args: list[str], switches: set[str]) -> list[str]:
    """Rewrite `--x true` to `--x` and remove `--x false`, also with `=`.

    An option with an optional value would consume the goal in `start --plan "a goal"`.
    """
    normalized_args: list[str] = []
    previous_arg = ""
    for arg in args:
        flag, _, value = arg.partition("=")
        if previous_arg in switches and arg in ("true", "false"):
            if arg == "false":
                normalized_args.pop()
        elif flag in switches and value in ("true", "false"):
            if value == "true":
                normalized_args.append(flag)
        else:
            normalized_args.append(arg)
        previous_arg = arg
    return normalized_args
