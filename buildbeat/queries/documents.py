"""Reads the versions of the intent, spec and plan that a Run is bound to."""

from collections.abc import Mapping

from buildbeat.common.newlines import matches_text_digest
from buildbeat.common.record import UNVERIFIED
from buildbeat.store.layout import Repo
from buildbeat.store.works.work import ARTIFACTS


def read_bound_documents(repo: Repo, work: str, run: str, digests: Mapping[str, str]) -> dict[str, str | None]:
    """Return each text by name, or None if neither the Run's copy nor the Work's file matches its digest."""
    documents = {}
    for name in (name for name in ARTIFACTS if digests.get(name, UNVERIFIED) != UNVERIFIED):
        paths = (repo.get_bound_artifact_path(run, name), repo.get_artifact_path(work, name))
        contents = (path.read_bytes() for path in paths if path.is_file())
        matches = (data for data in contents if matches_text_digest(data, digests[name]))
        documents[name] = next((data.decode("utf-8-sig", errors="replace") for data in matches), None)
    return documents
