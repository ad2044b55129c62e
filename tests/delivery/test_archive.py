from tests.delivery.test_pull_requests import publish_run
from tests.support.fake_github import URL


def test_archive_index_links_to_the_pull_request(project, hub):
    publish_run(project)
    project.run_cli("report", "--output", "../site")
    index = (project.root.parent / "site/index.html").read_text()
    assert f'<a href="{URL}' in index
    assert "awaiting merge" in index
