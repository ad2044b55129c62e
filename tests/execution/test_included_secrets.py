import os

import pytest

from buildbeat.common.text import REDACTED, Redactor
from buildbeat.execution.included_secrets import find_secrets, read_included_secrets
from buildbeat.store.layout import Repo

SECRET = "hunter2-Xy7"
TOKEN = "9f8e7d6c5b4a39281706f5e4d3c2b1a0"


@pytest.mark.parametrize(
    ("file_name", "text", "secret"),
    [
        (".env", f"export API_KEY={SECRET} # production", SECRET),
        (".env", f"DB_PASS = '{SECRET}'", SECRET),
        (".env", f'# OLD_TOKEN="{SECRET}"', SECRET),
        (".env", f'API_TOKEN="{SECRET}\nDEBUG=1', SECRET),
        (".env", f"API_TOKEN=`{SECRET}`", SECRET),
        (".env", "API_TOKEN=opensesame", "opensesame"),
        (".env", 'PASSWORD="quo\\"ted-Xy7"', 'quo"ted-Xy7'),
        (".env", 'PASSWORD="quo\\"ted-Xy7"', 'quo\\"ted-Xy7'),
        (".env", f'SIGNING_KEY="first-line\n{SECRET}\nlast-line"', SECRET),
        (".env", f"DATABASE_URL=postgres://app:{SECRET}@db/app", SECRET),
        (".env", "DATABASE_URL=postgres://app:p%40ss-Xy7z@db/app", "p@ss-Xy7z"),
        (".env", f"DATABASE=Server=db;Password={SECRET};Pooling=true", SECRET),
        (".env.local", f"STRIPE=live_{TOKEN}", f"live_{TOKEN}"),
        (".npmrc", f"//registry.example.invalid/:_authToken={SECRET}", SECRET),
        ("secrets.yml", f"mail:\n  password: {SECRET}\n", SECRET),
        ("local.toml", f'[mail]\napi-key = "{SECRET}"\n', SECRET),
        ("account.json", f'{{"web": [{{"clientSecret": "{SECRET}"}}]}}', SECRET),
        ("master.key", f"{TOKEN}\n", TOKEN),
        ("dev.pem", f"-----BEGIN PRIVATE KEY-----\n{TOKEN}\nAb==\n-----END PRIVATE KEY-----\n", TOKEN),
    ],
)
def test_secret_is_redacted(file_name, text, secret):
    assert Redactor(secrets=sorted(find_secrets(file_name, text))).redact_text(f"got {secret}.") == f"got {REDACTED}."


def test_ordinary_settings_are_not_redacted():
    text = """\
NODE_ENV=development
API_URL=http://localhost:3000/api/v1
AUTH_URL=http://localhost:3000/auth
TLS_KEY_FILE=certs/server.key
POSTGRES_USER=storefront
POSTGRES_PASSWORD=storefront
ADMIN_PASSWORD=password
SESSION_KEY=dev
MODEL=claude-sonnet-4-5-20250929
"""
    assert find_secrets(".env", text) == set()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_with_byte_order_mark_and_crlf_is_read(project, encoding):
    project.write_file(".worktreeinclude", ".env\n")
    project.write_file("web/.env", f"TOKEN={SECRET}\r\nDEBUG=1\r\n".encode(encoding))
    assert read_included_secrets(Repo(project.root)) == (SECRET,)


def test_worktree_copy_of_an_earlier_version_is_read(project):
    project.write_file(".worktreeinclude", ".env\n")
    project.write_file(".env", f"TOKEN={TOKEN}\n")
    os.utime(project.write_file(".buildbeat/worktrees/A/.env", f"TOKEN={SECRET}\n"), (0, 0))
    assert read_included_secrets(Repo(project.root)) == (TOKEN, SECRET)
