"""The flag on a candidate that passes only with its own version of the tests."""


def test_flag_names_the_changed_test_and_its_failing_output(project):
    project.write_file("tests/test_app.sh", "echo running; echo FAIL: app is empty; exit 1\n")
    project.commit_paths("tests")
    project.write_config({"builder": "echo true > tests/test_app.sh", "verifier": "sh tests/test_app.sh"})
    project.start_run()
    (flag,) = project.run_json("status")["candidate"]["flags"]
    assert flag.startswith("the candidate changed tests/test_app.sh, and verify fails with its version from the base")
    assert "output: FAIL: app is empty;" in flag
