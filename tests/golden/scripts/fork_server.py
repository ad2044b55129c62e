"""Import the package once, then run each requested script in a forked process.

Reads one JSON request per line from stdin and writes each exit status to stdout. Imports take most of the CPU time
of a short command, and the golden tests run about 250 commands.
"""

import gc
import importlib
import json
import os
import pkgutil
import runpy
import sys
import tempfile
import traceback

import anyio

import buildbeat


def import_package():
    for module in pkgutil.walk_packages(buildbeat.__path__, "buildbeat."):
        if module.name.endswith(".__main__"):
            continue
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            is_optional_dependency = not error.name.startswith("buildbeat")
            if not is_optional_dependency:
                raise


def run_script(request):
    """Run `request["argv"]` as `__main__` and return its exit status."""
    for descriptor, path in enumerate((os.devnull, request["stdout"], request["stderr"])):
        file_descriptor = os.open(path, os.O_RDWR | os.O_APPEND)
        os.dup2(file_descriptor, descriptor)
        os.close(file_descriptor)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    tempfile.tempdir = None
    sys.argv = request["argv"]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as error:
        return error.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


def main():
    gc.disable()
    import_package()
    anyio.run(anyio.sleep, 0)  # imports the asyncio backend
    gc.freeze()
    for line in sys.stdin.buffer:
        process_id = os.fork()
        if process_id == 0:
            os._exit(run_script(json.loads(line)))
        print(os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]), flush=True)


if __name__ == "__main__":
    main()
