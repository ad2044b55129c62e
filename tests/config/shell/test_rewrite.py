"""Strict shell scripts, run by real shells."""

import os
import random
import shlex
import shutil
import subprocess
import sys

import pytest

from buildbeat.config.shell import UnsupportedScript, make_argv_strict

SHELLS = [name for name in ("dash", "bash") if shutil.which(name)]
PROGRAMS = {
    # Writes more than a pipe holds, so that a consumer that exits early would kill it before its result.
    "runtests": 'echo collected; seq 20000; [ "$STATUS" = 0 ] || echo FAIL; exit "$STATUS"',
    "server": "trap 'exit 1' TERM; : > ready; while :; do sleep 0.02; done",
}
AWAIT_SERVER = "until [ -e ready ]; do sleep 0.01; done; rm ready"


@pytest.fixture
def run_script(tmp_path):
    (tmp_path / "tmp").mkdir()
    for name, body in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run(argv, status=0):
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "STATUS": str(status), "TMPDIR": str(tmp_path / "tmp")}
        options = {"cwd": tmp_path, "env": env, "stdin": subprocess.DEVNULL, "text": True, "timeout": 30}
        return subprocess.run(argv, capture_output=True, check=False, **options)

    return run


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize(
    "script",
    [
        "runtests | cut -c1-200",
        "runtests & wait",
        "cd tmp && runtests && cd ..\necho done",
        "runtests 2>&1 |\n  tee 'my log' >&2  # it's long",
        "echo x | runtests | cat | cat\necho done > log",
        "true && runtests >log | cat",
        "runtests | head -1",
        "runtests | grep -q collected",
        "yes | runtests | head -1",
        "{ runtests | sed s/a/${B}/; } || exit 1",
        "(runtests; echo done) || { echo failed; exit 1; }",
        "(runtests; true) && echo done",
        "{ runtests; echo done; } > log",
        "for n in 1 2; do [ $n = 2 ] || runtests; done",
        "echo 1 | while read n; do runtests; echo $n; done",
        "for n in 1 2; do runtests && break; true; done; echo done",
        "case a in a) runtests; echo done;; esac",
        "check() { runtests; echo done; }; check",
        "check() { runtests; echo done; }; check || exit 1",
        "check() { runtests; echo done; }; if ! check; then exit 1; fi",
        "if runtests | tee log; then echo done; else exit 1; fi",
        "echo $(runtests)",
        "echo `runtests`",
        'export RESULT="$(runtests | tail -1)"',
        'test -n "$(runtests)"',
        "for n in $(runtests | head -1); do echo $n; done",
        "sh -c 'runtests | cat'",
        'N=1; env A=b sh -c "runtests | head -$N; echo \\"it\'s done\\""',
        "eval 'runtests; echo done'",
        "set +e; runtests; echo done; exit 0",
        "set -eu; runtests | cat; echo $(runtests)",
        "set -e; echo $(runtests; echo done)",
        "trap 'exit 0' EXIT; runtests | cat",
        'runtests; echo "status $?"',
        "runtests; status=$?; echo $status",
        "runtests | tee log; status=$?; echo done; exit $status",
        "runtests; status=$?; [ $status -ne 0 ] && echo failed; exit $status",
        "runtests; if [ $? -ne 0 ]; then exit 1; fi",
        "false; [ $? = 1 ]; runtests; echo done",
        "runtests && exit 0; echo failed",
        "! runtests | grep FAIL",
        "! runtests | grep FAIL\necho done",
        "! (runtests; echo FAIL$STATUS) | grep -q 'FAIL[1-9]'",
        "if runtests | grep -q FAIL; then exit 1; fi",
        "runtests | grep FAIL && exit 1 || exit 0",
        "runtests | grep FAIL; [ $? -ne 0 ]",
        "failed() { runtests | grep FAIL; }; ! failed",
        "runtests & first=$!; true & second=$!; wait $first $second",
        "runtests | cat & wait $!",
        "for n in 1 2; do runtests & done; wait; echo done",
        "{ runtests || exit 1; } & wait",
        f"server >/dev/null 2>&1 & pid=$!; trap 'kill $pid' EXIT; {AWAIT_SERVER}; runtests | cat",
        f"server & pid=$!; {AWAIT_SERVER}; runtests; status=$?; kill $pid; wait $pid; exit $status",
        f'server & trap "kill $!" EXIT; {AWAIT_SERVER}; runtests & tests=$!; wait $tests; echo $?',
        "cat <<EOF\npytest | tail\nEOF\nruntests",
        "cat <<'A' <<-B; runtests | cat\n) it's | tail\nA\n\té & \"\n\tB\necho done",
        "sh <<'EOF'\nruntests | cat\necho done\nEOF",
        'N=1; sh -s <<EOF\nM=$N; runtests | head -\\$M\necho "done"\nEOF\necho done',
        "cat >log <<EOF\n$(runtests | tail -1)\nEOF",
        "exec runtests | cat",
        "runtests $(grep -q missing runtests && echo --flag); echo done",
        "{ runtests || exit 1; } | cat",
        "echo $(runtests || exit 1)",
        '[ -n "$UNSET" ] && missing; command -v missing && missing; runtests',
        "runtests <<EOF | tail -1\ninput\nEOF",
        "echo 'é {workspace}' {workspace}/{vars.name}; runtests | cat",
        "[ -f missing ] && . ./missing\nruntests",
        'test "$(grep -c missing runtests)" = 0; grep missing runtests | wc -l; runtests',
        'test -z "$(cat runtests | grep missing)"; runtests',
        'test "$(runtests | grep -c missing)" = 0',
    ],
)
def test_script_fails_exactly_when_its_tests_fail(run_script, tmp_path, shell, script):
    argv = make_argv_strict([shell, "-c", script])
    passing = run_script(argv, status=0)
    assert passing.returncode == 0, passing.stderr
    assert run_script(argv, status=3).returncode in (1, 3)
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize(
    "script",
    [
        "runtests || true; echo done",
        "runtests | cat || true",
        "(runtests; echo done) || true",
        "(runtests || true) | grep -q FAIL",
        "if runtests; then exit 1; fi; echo done",
        "! runtests; echo done",
        "runtests; [ $? = 3 ]",
        "set +e; runtests; status=$?; set -e; test $status = 3",
        "runtests & pid=$!; wait $pid || true",
        "check() { runtests; echo done; }; check || true; echo done",
        "for STATUS in 3 0; do runtests && break; done; echo done",
        "runtests && exit 1; echo done",
        "echo $(runtests || true)",
        'cat <<EOF\n"a" \\"b\\" \\$c \\\\ \\d $(echo "e") $STATUS\nEOF',
        "tr -dc a-z </dev/urandom | head -c 0; yes | cat | head -1",
    ],
)
def test_handled_failure_changes_neither_status_nor_output(run_script, shell, script):
    actual = run_script(make_argv_strict([shell, "-c", script]), status=3)
    assert (actual.returncode, actual.stdout) == (0, run_script([shell, "-c", script], status=3).stdout)


@pytest.mark.parametrize(
    "argv",
    [
        ["bash", "-c", '"$1" | cat', "name", "runtests"],
        ["/bin/bash", "--norc", "-o", "nounset", "-ec", "cat <(runtests) |& cat"],
        ["env", "A=b", "sh", "-c", "runtests; true"],
        ["sh", "-c", "set -o pipefail; runtests | cat"],
        ["bash", "-c", "i=0; echo ${PWD:$i:1} $((10#$i)); runtests | cat"],
        ["bash", "-c", "runtests | cat; exit ${PIPESTATUS[0]}"],
        ["bash", "-c", "check() { local out=$(runtests); [[ -n $out ]]; }; check"],
    ],
)
def test_shell_in_argv_is_made_strict(run_script, argv):
    assert [run_script(make_argv_strict(argv), status).returncode for status in (0, 3)] == [0, 3]


@pytest.mark.parametrize(("script", "stdout"), [("false; echo a", ""), ("set +e; false; echo a; echo b", "a\nb\n")])
def test_failure_ends_the_script_unless_errexit_is_disabled(run_script, script, stdout):
    result = run_script(make_argv_strict(["sh", "-c", script]))
    assert (result.returncode, result.stdout) == (1, stdout)


@pytest.mark.parametrize(
    "line", ["runtests & lint", "runtests & sleep 1", "(runtests &); wait", "a | | b", "cat <<EOF"]
)
def test_script_that_cannot_be_made_strict_is_refused_with_its_line(line):
    with pytest.raises(UnsupportedScript) as error:
        make_argv_strict(["sh", "-c", f"echo start\n{line}"])
    assert f"`{line}`" in str(error.value)


def test_plain_scripts_do_not_import_the_parser():
    program = (
        "import sys; from buildbeat.config.shell import make_script_strict as strict\n"
        "assert all(strict(line) == line for line in sys.argv[1:]) and 'tree_sitter' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, "pytest -q\n", ". .venv/bin/activate && pytest 2>&1"], check=True)


def generate_script(generator, depth):
    """Return a random script, and whether a command in it fails unhandled."""
    if depth == 0:
        fails = generator.random() < 0.15
        return (f"sh -c 'echo failed; exit {generator.randint(1, 9)}'" if fails else "echo passed"), fails
    first, first_fails = generate_script(generator, depth - 1)
    second, second_fails = generate_script(generator, generator.randrange(depth))
    either_fails = first_fails or second_fails
    name = f"f{generator.randrange(10**9)}"
    return generator.choice(
        [
            (f"{first}; {second}", either_fails),
            (f"{first} # a | comment\n{second}", either_fails),
            (f"{{ {first}; }} && ( {second} )", either_fails),
            (f"( {first} ) || {{ {second}; }}", first_fails and second_fails),
            (f"{{ {first}; }} || true", False),
            (f"{{ {first}; }} 2>&1 | cut -c1-20 | cat", first_fails),
            (f"( {first} ) | head -1; {second}", either_fails),
            (f"{{ {first}; }} & wait", first_fails),
            (f"for n in 1 2; do {first}; done", first_fails),
            (f"if true; then {first}; else {second}; fi", first_fails),
            (f"if ( {first} ); then {second}; else false; fi", either_fails),
            (f"case a in (b) {first};; (*) {second};; esac", second_fails),
            (f"{name}() {{ {first}; }}; {name}", first_fails),
            (f'export VALUE="$( {first} )"; echo "$VALUE"', first_fails),
            (f"sh -c {shlex.quote(first)}", first_fails),
            (f"( set +e; {first}; true )", first_fails),
            (f"cat <<'{name}'\n{second}\n{name}\n{first}", first_fails),
        ]
    )


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize("seed", range(int(os.environ.get("SHELL_SEEDS", "4"))))
def test_random_scripts_agree_with_the_model_and_the_unmodified_shell(run_script, shell, seed):
    generator = random.Random(seed)
    for _ in range(20):
        script, fails = generate_script(generator, 3)
        actual = run_script(make_argv_strict([shell, "-c", script]))
        assert (bool(actual.returncode), actual.stderr) == (fails, ""), script
        if "failed" not in script:
            assert actual.stdout == run_script([shell, "-c", script]).stdout, script
