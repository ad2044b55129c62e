"""A shell project in which renaming a function on the target breaks a candidate without a merge conflict."""

CHECK_SCRIPT = '. ./src/lib.sh\nfor file in tests/*.sh; do . "./$file" || exit 1; done\n'
RENAMED_LIBRARY = 'welcome() { echo "hello $1"; }\n'
SAVE_INPUT = 'printf %s "$BUILDBEAT_INPUT" > src/input.json'
WORKERS = {
    "builder": "echo 'greet again' > src/caller.sh",
    "verifier": "sh check.sh",
    "fixer": f"{SAVE_INPUT} && echo 'welcome again' > src/caller.sh",
}


def create_library(project, workers=None, **settings):
    project.write_file("check.sh", CHECK_SCRIPT)
    project.write_file("src/lib.sh", 'greet() { echo "hello $1"; }\n')
    project.write_file("src/caller.sh", "true\n")
    project.write_file("tests/test_caller.sh", ". ./src/caller.sh\n")
    project.commit_paths("check.sh", "src", "tests")
    project.write_config({**WORKERS, **(workers or {})}, **settings)


def commit_file(project, path, text):
    project.write_file(path, text)
    return project.commit_paths(path)


def list_merge_logs(project, run):
    return sorted(log.name for log in project.get_run_directory(run).glob("logs/verify.merge-*.log"))
