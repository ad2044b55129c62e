"""The POSIX shell functions that a rewritten script calls.

A failure is recorded by appending its exit status to the file of the current scope, so that it survives pipelines,
command substitutions and background jobs. The script runs in a subshell, so that its `exit`, `exec` and traps cannot
skip the final check. Every function preserves `$?`.
"""

#: Bytes read from a pipe after its consumer has exited. A producer that writes more gets SIGPIPE and fails.
DRAIN_LIMIT_BYTES = 256 * 1024 * 1024
SIGPIPE_STATUS = 141

_PRELUDE = (
    '_bb_directory=$(command -p mktemp -d "${TMPDIR:-/tmp}/buildbeat-status.XXXXXX") || exit 126',
    "_bb_file=$_bb_directory/scope",
    "_bb_abort=1",
    # Record `$?` unless it is 0 or equals the argument.
    '_bb_record() { set -- "$?" "${1-0}"; case $1 in 0|"$2") ;;'
    ' *) command -p mkdir -p "$_bb_directory"; echo "$1" >>"$_bb_file";; esac; return "$1"; }',
    # Call `_bb_record`, and exit if the scope has a failure and aborts on failure.
    '_bb_check() { _bb_record "${1-0}" && :; set -- "$?"; if [ "$_bb_abort" = 1 ] && [ -s "$_bb_file" ];'
    ' then read -r _bb_status <"$_bb_file"; exit "$_bb_status"; fi; return "$1"; }',
    # Enter a scope that does not abort. The argument is `capture` or `ignore`; the file name is the scope stack.
    '_bb_open() { set -- "$?" "$1"; command -p mkdir -p "$_bb_directory";'
    ' _bb_file=$(command -p mktemp "$_bb_file.$_bb_abort${2%"${2#?}"}-XXXXXX") || exit 126;'
    ' _bb_abort=0; return "$1"; }',
    # Leave the scope. A `capture` scope returns its first failure if `$?` is 0.
    "_bb_close() { _bb_status=$?; case ${_bb_file##*.} in 1*) _bb_abort=1;; esac; case $_bb_status/${_bb_file##*.} in"
    ' 0/?c*) if [ -s "$_bb_file" ]; then read -r _bb_status <"$_bb_file"; fi;; esac;'
    ' command -p rm -f "$_bb_file"; _bb_file=${_bb_file%.*}; return "$_bb_status"; }',
    '_bb_return() { return "$1"; }',
    f'_bb_drain() {{ set -- "$?"; command -p head -c {DRAIN_LIMIT_BYTES} >/dev/null; return "$1"; }}',
    # Scopes that `exit` or `return` left open are read too.
    '_bb_finish() { _bb_status=$?; for _bb_file in "$_bb_directory"/scope*; do case $_bb_status${_bb_file##*/} in'
    ' *.?i-*) ;; 0*) if [ -s "$_bb_file" ]; then read -r _bb_status <"$_bb_file"; fi;; esac; done;'
    ' command -p rm -rf "$_bb_directory"; exit "$_bb_status"; }',
    "trap _bb_finish EXIT",
)


def add_runtime(script: str) -> str:
    """The prelude shares the first line, so that the shell's error messages keep their line numbers."""
    return f"{'; '.join(_PRELUDE)}; ( {script}\n); exit"
