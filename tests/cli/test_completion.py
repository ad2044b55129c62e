"""Runs each generated script in its own shell."""

import shlex
import shutil
import subprocess

import pytest

FILE_NAME = "zz.yaml"
#: The shell's arguments, and a script that prints the candidates for `words` or `line`.
DRIVERS = {
    # Readline's fallback to file names is emulated, because it too works only in an interactive shell.
    "bash": (
        ["--norc"],
        'has_fallback=1; compopt() {{ [ "$*" = "+o default" ] && has_fallback=; }}; '
        "source {script}; COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _buildbeat; "
        '[ -z "$COMPREPLY" ] && [ -n "$has_fallback" ] && COMPREPLY=(*); '
        'printf "%s\\n" "${{COMPREPLY[@]}}"',
    ),
    # `compadd` works only in an interactive completion widget, so a function replaces it.
    "zsh": (
        ["--no-rcs"],
        "compdef() {{ :; }}; _files() {{ print -l -- *; }}; "
        "compadd() {{ print -l -- ${{(M)${{(P)2}}:#$words[CURRENT]*}}; }}; "
        "source {script}; words=({words}); CURRENT=$#words; _buildbeat",
    ),
    "fish": (["--no-config"], "source {script}; complete -C {line}"),
}


@pytest.fixture(params=DRIVERS)
def complete(request, project, tmp_path):
    shell = request.param
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    script_path = project.write_file("../completion", project.run_cli("completion", shell))
    working_directory = tmp_path / "cwd"
    working_directory.mkdir()
    (working_directory / FILE_NAME).touch()

    def list_candidates(line):
        options, template = DRIVERS[shell]
        source = template.format(
            script=shlex.quote(str(script_path)), words=shlex.join(line.split(" ")), line=shlex.quote(line)
        )
        process = subprocess.run([shell, *options, "-c", source], cwd=working_directory, capture_output=True, text=True)
        assert process.stderr == ""
        candidates = {row.partition("\t")[0] for row in process.stdout.splitlines() if row}
        if shell == "fish":  # it adds fuzzy matches
            return {candidate for candidate in candidates if candidate.startswith(line.split(" ")[-1])}
        return candidates

    return list_candidates


def test_commands_and_subcommands_are_completed(complete):
    assert complete("buildbeat sta") == {"start", "status"}
    assert complete("buildbeat loop ") == {"go", "pause", "resume", "status"}
    assert complete("buildbeat --verbose step s") == {"show", "submit"}


def test_options_of_the_current_command_are_completed(complete):
    assert complete("buildbeat loop go --m") == {"--max-cycles"}
    assert complete("buildbeat approve --json --re") == {"--repo", "--resume"}
    assert complete("buildbeat start status --b") == {"--by"}


def test_choices_are_completed(complete):
    assert complete("buildbeat findings adjudicate --action ") == {"accept", "dismiss"}
    assert complete("buildbeat completion f") == {"fish"}


def test_file_names_are_completed_only_for_path_options(complete):
    for line in ("start --config ", "status --repo ", "step submit --verdict "):
        assert complete(f"buildbeat {line}") == {FILE_NAME}
    for line in ("start --work ", "status --run ", "approve --by ", "init --model ", "start zz"):
        assert complete(f"buildbeat {line}") == set()
