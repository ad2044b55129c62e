"""Stops a setup command from installing into an environment that was active when buildbeat started.

That environment stays on PATH for its tools, so a bare `pip` or `python` is its own. buildbeat puts this directory on
setup's PYTHONPATH. The file runs in whichever Python 3 setup uses, so it needs only the standard library.
"""

# Importing pathlib would slow the start of every interpreter.
# ruff: noqa: PTH100, PTH119, PTH120, PTH206

import os
import sys

PROTECTED_PREFIXES = os.environ.get("BUILDBEAT_PROTECTED_ENVIRONMENTS", "").split(os.pathsep)
#: The indexes of the arguments that name a modified path, by audit event.
PATH_ARGUMENTS = {"open": (0,), "os.mkdir": (0,), "os.remove": (0,), "os.rename": (0, 1), "os.symlink": (1,)}
MESSAGE = (
    "buildbeat: setup tried to change your active environment {}. Give the checkout its own, for example with "
    "`setup: python3 -m venv .venv && .venv/bin/pip install -e .`\n"
)


def reject_package_writes(event, arguments):
    if event not in PATH_ARGUMENTS or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        return
    for index in PATH_ARGUMENTS[event]:
        if isinstance(arguments[index], (str, bytes, os.PathLike)):
            path = os.path.abspath(os.fsdecode(arguments[index]))
            if path.startswith(PACKAGE_DIRECTORIES) and "__pycache__" not in path.split(os.sep):
                os.write(2, os.fsencode(MESSAGE.format(sys.prefix)))
                os._exit(1)  # pip would catch an exception and start a rollback


def import_shadowed_sitecustomize():
    directory = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != directory]
    module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", module)


PACKAGE_DIRECTORIES = tuple(entry + os.sep for entry in sys.path if os.path.basename(entry) == "site-packages")

if __name__ == "sitecustomize":
    if os.path.realpath(sys.prefix) in PROTECTED_PREFIXES and hasattr(sys, "addaudithook"):
        sys.addaudithook(reject_package_writes)
    import_shadowed_sitecustomize()
