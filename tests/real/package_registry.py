"""A static npm registry and Python index on loopback: `package_registry.py DIRECTORY COMMAND...`."""

import base64
import hashlib
import io
import json
import subprocess
import sys
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution

PORT = 8098
URL = f"http://127.0.0.1:{PORT}"


def publish_npm_package(root, name):
    manifest = {"name": name, "version": "1.0.0"}
    (root / name).mkdir(parents=True)
    tarball = root / name / f"{name}-1.0.0.tgz"
    with tarfile.open(tarball, "w:gz") as archive:
        for path, text in {"package.json": json.dumps(manifest), "index.js": f"module.exports = '{name}'"}.items():
            entry = tarfile.TarInfo(f"package/{path}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    integrity = f"sha512-{base64.b64encode(hashlib.sha512(tarball.read_bytes()).digest()).decode()}"
    version = manifest | {"dist": {"tarball": f"{URL}/{name}/{tarball.name}", "integrity": integrity}}
    document = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    (root / name / "index.html").write_text(json.dumps(document | {"time": {"1.0.0": "2020-01-01T00:00:00Z"}}))


def publish_python_module(root, name, version="1.0.0"):
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    _publish_wheel(root, name, version, {f"{name}.py": "", f"{name}-{version}.dist-info/METADATA": metadata})


def publish_installed_distribution(root, name):
    """Repackage a pure-Python distribution of the environment that runs the tests."""
    installed = distribution(name)
    paths = [path for path in installed.files if ".." not in path.parts and path.suffix != ".pyc"]
    files = {str(path): path.read_binary() for path in paths if path.name not in ("INSTALLER", "REQUESTED")}
    _publish_wheel(root, name, installed.version, files)


def _publish_wheel(root, name, version, files):
    stem = f"{name.replace('-', '_')}-{version}"
    files[f"{stem}.dist-info/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = f"{stem}.dist-info/RECORD"
    files.pop(record, None)
    files[record] = "".join(f"{path},,\n" for path in (*files, record))
    directory = root / "simple" / name
    directory.mkdir(parents=True)
    wheel = directory / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, content in files.items():
            archive.writestr(path, content)
    checksum = hashlib.sha256(wheel.read_bytes()).hexdigest()
    (directory / "index.html").write_text(f'<!DOCTYPE html><a href="{wheel.name}#sha256={checksum}">{wheel.name}</a>')


class _Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def main(directory, *command):
    server = ThreadingHTTPServer(("127.0.0.1", PORT), partial(_Handler, directory=directory))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
