# Copy this file to .buildbeat/observe.yaml and replace the example probe.
# A probe exits with 0 if healthy, 75 if it could not check, and any other status if it found a failure.
kind: workflow
version: 1
name: observe

providers:
  - id: site
    command: curl
    args:
      - -fsS
      - --max-time
      - "10"
      - "http://localhost:8080/health"
    schedule: 5m
    consecutiveFailures: 2
    evidence:
      kind: runtime-health
      subject: site
    diagnose:
      command: curl
      args:
        - -isS
        - --max-time
        - "10"
        - "http://localhost:8080/health"

# A failure has severity error, and a probe that could not check has severity warn.
bands:
  - level: log
    when: "severity >= info"
  - level: diagnose
    when: "severity >= error"
  - level: intent
    when: "severity >= error"

triage:
  actions:
    - fix_now
    - schedule
    - dismiss
  dismissFeedback: bands
