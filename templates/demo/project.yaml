# The verifier runs real tests. The other workers are scripts that simulate AI agents.
workers:
  builder: &scripted
    command: $python
    args: [-B, scripted/worker.py, "{worker}"]
    env: {DEMO_PAUSE: $pause}
  fixer: *scripted
  reviewer: *scripted
  verifier:
    command: $python
    args: [-B, run_tests.py]
    env: {DEMO_PAUSE: $pause}
    report: junit.xml
