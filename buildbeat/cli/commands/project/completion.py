"""`completion`. The scripts contain every command and option, so completing a word does not start Python."""

import shlex
from collections.abc import Iterator
from inspect import Parameter
from string import Template
from typing import Annotated, Literal, NamedTuple, get_args, get_origin

from buildbeat.cli.main import COMMANDS
from buildbeat.cli.output import print_lines
from buildbeat.cli.parsing import get_flag, list_parameters

_PATH_METAVARS = ("PATH", "FILE")
#: Valid in both bash and zsh.
_CANDIDATE_FUNCTION = Template("""\
# Arguments: the words between `buildbeat` and the cursor. Returns 1 if the word at the cursor is a path.
_buildbeat_list_candidates() {
  local command= previous= word
  for word in "$$@"; do
    case "$${command:+$$command }$$word" in
      $command_patterns) command="$${command:+$$command }$$word" ;;
    esac
    [ "$$word" = "=" ] || previous=$$word
  done
  case "$$command $$previous" in
    *'>'|*'<') return 1 ;;
$value_cases
  esac
  case "$$command" in
$command_cases
  esac
}
""")
_BASH_FOOTER = """\
_buildbeat() {
  local candidates
  COMPREPLY=()
  candidates=$(_buildbeat_list_candidates "${COMP_WORDS[@]:1:COMP_CWORD-1}") || return 0
  compopt +o default 2>/dev/null  # disables the fallback to file names; bash 3 has no compopt
  COMPREPLY=($(compgen -W "$candidates" -- "${COMP_WORDS[COMP_CWORD]}"))
}
complete -o default -F _buildbeat buildbeat"""
_ZSH_FOOTER = """\
_buildbeat() {
  local output
  local -a candidates
  if output=$(_buildbeat_list_candidates "${(@)words[2,CURRENT-1]}"); then
    candidates=(${=output})
    compadd -a candidates
  else
    _files
  fi
}
if [[ $funcstack[1] == _buildbeat ]]; then _buildbeat "$@"; else compdef _buildbeat buildbeat; fi"""
_FISH_HEADER = Template("""\
function __buildbeat_is_command
  set -l name ''
  for word in (commandline -opc)[2..]
    set -l extended_name (string trim -- "$$name $$word")
    contains -- "$$extended_name" $command_names; and set name $$extended_name
  end
  test "$$name" = "$$argv[1]"
end
complete -c buildbeat -f""")


class _Candidate(NamedTuple):
    """A subcommand, an option, or a choice for a positional argument."""

    word: str
    description: str = ""
    takes_value: bool = False
    value_choices: tuple[str, ...] = ()
    takes_path: bool = False


#: The candidates that can follow each command name. The empty name is `buildbeat` itself.
_CandidateTable = dict[str, list[_Candidate]]


def print_completion_script(shell: Annotated[Literal["bash", "zsh", "fish"], "bash, zsh or fish", "SHELL"]) -> None:
    """Print the script that completes commands, subcommands and options. To enable it, add one line:

    \b
    ~/.bashrc:                  eval "$(buildbeat completion bash)"
    ~/.zshrc, after compinit:   eval "$(buildbeat completion zsh)"
    ~/.config/fish/config.fish: buildbeat completion fish | source
    """
    table = _build_candidate_table()
    if shell == "bash":
        lines = [_render_candidate_function(table), _BASH_FOOTER]
    elif shell == "zsh":
        lines = ["#compdef buildbeat", _render_candidate_function(table), _ZSH_FOOTER]
    else:
        lines = list(_render_fish_script(table))
    print_lines(*"\n".join(lines).splitlines())


def _build_candidate_table() -> _CandidateTable:
    table: _CandidateTable = {"": [_Candidate("--help"), _Candidate("--version"), _Candidate("--verbose")]}
    for name, command in COMMANDS.items():
        parent_name, _, last_word = name.rpartition(" ")
        if parent_name not in table:
            table[""].append(_Candidate(parent_name))
            table[parent_name] = []
        table[parent_name].append(_Candidate(last_word, command.summary))
        table[name] = [_Candidate("--help")]
        for parameter in list_parameters(command.load_function()):
            table[name] += _list_parameter_candidates(parameter)
    return table


def _list_parameter_candidates(parameter: Parameter) -> list[_Candidate]:
    value_type, help_text, *metavars = get_args(parameter.annotation)
    choices = _list_choices(value_type)
    if parameter.kind is Parameter.KEYWORD_ONLY:
        takes_path = any(metavar in _PATH_METAVARS for metavar in metavars)
        return [_Candidate(get_flag(parameter), help_text, value_type is not bool, choices, takes_path)]
    return [_Candidate(choice) for choice in choices]


def _list_choices(value_type: object) -> tuple[str, ...]:
    """Return the values of each Literal in `value_type`, which may be a union."""
    if get_origin(value_type) is Literal:
        return get_args(value_type)
    return tuple(choice for member_type in get_args(value_type) for choice in _list_choices(member_type))


def _render_candidate_function(table: _CandidateTable) -> str:
    value_cases = []
    command_cases = []
    for name, candidates in table.items():
        words = " ".join(candidate.word for candidate in candidates)
        command_cases.append(f"    {shlex.quote(name)}) echo {shlex.quote(words)} ;;")
        for option in candidates:
            if option.takes_value:
                pattern = shlex.quote(f"{name} {option.word}")
                choices = shlex.quote(" ".join(option.value_choices))
                action = "return 1" if option.takes_path else f"echo {choices}; return"
                value_cases.append(f"    {pattern}) {action} ;;")
    return _CANDIDATE_FUNCTION.substitute(
        command_patterns="|".join(shlex.quote(name) for name in table if name),
        value_cases="\n".join(value_cases),
        command_cases="\n".join(command_cases),
    )


def _render_fish_script(table: _CandidateTable) -> Iterator[str]:
    yield _FISH_HEADER.substitute(command_names=shlex.join(name for name in table if name))
    for name, candidates in table.items():
        for candidate in candidates:
            arguments = ["complete", "-c", "buildbeat", "-n", f'__buildbeat_is_command "{name}"']
            if candidate.word.startswith("--"):
                arguments += ["-l", candidate.word.removeprefix("--")]
            else:
                arguments += ["-a", candidate.word]
            if candidate.value_choices:
                arguments += ["-x", "-a", " ".join(candidate.value_choices)]
            elif candidate.takes_path:
                arguments += ["-r", "-F"]
            elif candidate.takes_value:
                arguments.append("-x")
            yield shlex.join([*arguments, "-d", candidate.description])
