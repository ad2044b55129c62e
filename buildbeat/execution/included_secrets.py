"""Finds the secrets in the files that `.worktreeinclude` copies into a Run, such as `.env` and `.npmrc`."""

import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from buildbeat.execution.environment import extract_secrets
from buildbeat.git.main_checkout import list_included_files
from buildbeat.store.layout import Repo

#: A larger file is data, not configuration.
FILE_SIZE_LIMIT = 256 * 1024
_MINIMUM_LENGTH = 8
_DEPENDENCY_DIRECTORIES = frozenset(("node_modules", "site-packages", "vendor"))
_DOTENV_NAME = r"(^|[._-])env(rc)?($|[._-])|\.vars$"
#: Matched against a name in upper snake case.
_SECRET_NAME = (
    r"(KEY|TOKEN|SECRET|PASS(WORD|WD|PHRASE)|CREDENTIAL|HEADER|WEBHOOK)S?(_|\d|$)"
    r"|(^|_)(PASS|PWD?|PAT|SALT|DSN|COOKIE)(_|$)|(^|_)AUTH$"
)
_LOCATION_NAME = r"_(FILE|PATH|DIR)$"
#: A generated token, whatever its variable is called.
_GENERATED_TOKEN = r"(?=.*[0-9])(?=.*[A-Za-z0-9]{16})(?=.*[A-Za-z])[\w+-][\w+/.-]{19,}={,2}"
_EMBEDDED_SECRET = r"(?i)(?:password|pwd|token|secret|key|sig)=([^&;\s'\"]{8,})|://([^/:@\s]{16,})@"
_PRIVATE_KEY = r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(.+?)-----END"
#: Redacting these would corrupt ordinary text and protect nothing.
_PLACEHOLDER = (
    r"(?i)password|postgres(ql)?|changeme|development|production|localhost|disabled|required|optional|undefined"
    r"|\$\{\w+\}|\$[A-Z_]+"
)


def read_included_secrets(repo: Repo) -> tuple[str, ...]:
    """Return the secrets in the main checkout's included files, and in worktrees' copies of their earlier versions."""
    secrets: set[str] = set()
    for name in list_included_files(repo.root):
        if _DEPENDENCY_DIRECTORIES.isdisjoint(PurePosixPath(name).parts):
            for path in _list_versions(repo, name):
                secrets.update(find_secrets(path.name, _read_text(path)))
    return tuple(sorted(secrets))


def find_secrets(file_name: str, text: str) -> set[str]:
    """Return the secrets in `text`, which is dotenv, INI, TOML, YAML, JSON, a private key or a single token."""
    secrets = {body.strip() for body in re.findall(_PRIVATE_KEY, text)}
    if re.fullmatch(_GENERATED_TOKEN, text.strip()):
        return {text.strip()}
    is_dotenv = bool(re.search(_DOTENV_NAME, file_name))
    public_values = set()
    for name, value in _parse_assignments(text):
        secrets.update(_find_embedded_secrets(value))
        if _is_secret(name, value) or (is_dotenv and re.fullmatch(_GENERATED_TOKEN, value)):
            secrets.add(value)
        elif value.isalpha():
            public_values.add(value)
    # A password that is also the user or database name is a development default.
    return {secret for secret in secrets - public_values if secret and not re.fullmatch(_PLACEHOLDER, secret)}


def _list_versions(repo: Repo, name: str) -> Iterator[Path]:
    original = repo.root / name
    if not original.is_file() or not os.access(original, os.R_OK):  # a Run cannot get its content either
        return
    yield original
    # A copy keeps its modification time, so an older one predates the user's last edit.
    for worktree in repo.worktrees.glob("*"):
        if (copy := worktree / name).is_file() and copy.stat().st_mtime_ns < original.stat().st_mtime_ns:
            yield copy


def _read_text(path: Path) -> str:
    """Return an empty string for a binary file, or one that exceeds FILE_SIZE_LIMIT."""
    with path.open("rb") as file:
        content = file.read(FILE_SIZE_LIMIT + 1)
    encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    text = content.decode(encoding, errors="replace").replace("\r\n", "\n")
    return "" if len(content) > FILE_SIZE_LIMIT or "\0" in text else text


def _is_secret(name: str, value: str) -> bool:
    normalized = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).upper()
    is_location = re.search(_LOCATION_NAME, normalized) or value.startswith(("./", "../", "~/"))
    return len(value) >= _MINIMUM_LENGTH and not is_location and bool(re.search(_SECRET_NAME, normalized))


def _find_embedded_secrets(value: str) -> Iterator[str]:
    """Yield the passwords and tokens inside a URL or connection string, as written and percent-decoded."""
    matches = [parameter_value or url_user for parameter_value, url_user in re.findall(_EMBEDDED_SECRET, value)]
    for secret in (*extract_secrets({"URL": value}), *matches):
        # A short password is redacted only inside its URL.
        yield f":{secret}@" if len(secret) < _MINIMUM_LENGTH and not secret.endswith("@") else secret
        if len(decoded := unquote(secret)) >= _MINIMUM_LENGTH:
            yield decoded


def _parse_assignments(text: str) -> Iterator[tuple[str, str]]:
    try:
        yield from _flatten_json("", json.loads(text))
    except (ValueError, RecursionError):
        yield from _parse_dotenv(text)


def _flatten_json(name: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten_json(key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _flatten_json(name, item)
    elif isinstance(value, str):
        yield name, value


def _parse_dotenv(text: str) -> Iterator[tuple[str, str]]:
    """Yield each value as parsed and as written, since `cat .env` prints the latter and loaders disagree."""
    from dotenv.parser import parse_stream

    # `name: value` is YAML, and a commented-out assignment often holds a working secret.
    text = re.sub(r"""(?m)^[ \t#-]*["']?([\w.-]+)["']?(?::[ \t]+|=)""", r"\1=", text)
    for binding in parse_stream(io.StringIO(text)):
        if binding.key and binding.value:
            yield binding.key, binding.value
        name, _, raw_value = binding.original.string.strip().partition("=")
        if not name.startswith("#"):
            raw_value = re.sub(r"\s+#.*", "", raw_value).strip().rstrip(",").strip("'\"`")
            yield name.strip(), raw_value
            yield name.strip(), raw_value.partition("#")[0]
