"""Makes editable installs of the main checkout import from a Run's worktree instead.

buildbeat puts this directory on a worker's PYTHONPATH. Python runs this file after it has read the .pth
files, in whichever Python 3 the worker uses, so it needs only the standard library.
"""

# Importing pathlib would slow the start of every interpreter.
# ruff: noqa: PTH110, PTH114, PTH117, PTH118, PTH119, PTH120, PTH206

import os
import sys
from importlib.machinery import PathFinder

REDIRECT_DIRECTORY = os.path.dirname(os.path.realpath(__file__))
CHECKOUT = os.environ.get("BUILDBEAT_CHECKOUT", "")
WORKTREE = os.environ.get("BUILDBEAT_WORKTREE", "")
LIBRARY_DIRECTORY_NAMES = {"site-packages", "dist-packages"}


def is_within(path, directory):
    return (path + os.sep).startswith(directory + os.sep)


def redirect_path(path):
    """Map `path` from the main checkout or another Run's worktree to WORKTREE. Return any other path unchanged."""
    real_path = os.path.realpath(path)
    if (
        not os.path.isabs(path)
        or is_within(real_path, WORKTREE)
        or not is_within(real_path, CHECKOUT)
        or is_installed(real_path)
    ):
        return path
    parts = real_path[len(CHECKOUT) :].split(os.sep)[1:]
    return os.path.join(WORKTREE, *(parts[3:] if parts[:2] == [".buildbeat", "worktrees"] else parts))


def is_installed(path):
    """Return whether `path` belongs to an interpreter or a virtualenv inside the checkout."""
    prefixes = map(os.path.realpath, (sys.prefix, sys.base_prefix))
    return bool(LIBRARY_DIRECTORY_NAMES.intersection(path[len(CHECKOUT) :].split(os.sep))) or any(
        is_within(path, prefix) and not is_within(CHECKOUT, prefix) for prefix in prefixes
    )


def resolve_link_tree(entry):
    """Return the source directory of `entry` if it is a symlink tree of setuptools' strict mode, else `entry`."""
    if os.path.basename(entry).startswith("__editable__.") and redirect_path(entry) != entry:
        for directory, _, files in os.walk(entry):
            for link in (os.path.join(directory, name) for name in files):
                target = os.path.realpath(link)
                suffix = link[len(entry) :]
                if os.path.islink(link) and target.endswith(suffix):
                    return target[: -len(suffix)]
    return entry


def redirect_finders():
    """Redirect the package-to-path mappings of setuptools and the `editables` library."""
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):
            redirect_mapping(getattr(module, "MAPPING", {}))
            for paths in getattr(module, "NAMESPACES", {}).values():
                paths[:] = map(redirect_path, paths)
        elif name == "editables.redirector":
            redirect_mapping(module.RedirectingFinder._redirections)


def redirect_mapping(mapping):
    for name, path in list(mapping.items()):
        mapping[name] = redirect_path(path)
        if path.endswith(".py") and not os.path.exists(mapping[name]):
            del mapping[name]


class SymlinkedPackageFinder:
    """Finds packages that were installed as a symbolic link, as `flit install --symlink` does."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if path is not None:
            return None
        for library in (entry for entry in sys.path if os.path.basename(entry) in LIBRARY_DIRECTORY_NAMES):
            for link in (os.path.join(library, name), os.path.join(library, name + ".py")):
                if os.path.islink(link) and redirect_path(link) != link:
                    spec = PathFinder.find_spec(name, [os.path.dirname(redirect_path(link))])
                    if spec is None:
                        raise ModuleNotFoundError("No module named " + repr(name), name=name)
                    return spec
        return None


def import_original_sitecustomize():
    redirect_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", redirect_module)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != REDIRECT_DIRECTORY]
    if CHECKOUT and WORKTREE:
        sys.path[:] = [redirect_path(resolve_link_tree(entry)) for entry in sys.path]
        redirect_finders()
        sys.meta_path.insert(sys.meta_path.index(PathFinder), SymlinkedPackageFinder)
    import_original_sitecustomize()
