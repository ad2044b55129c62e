# The default: the user accepts the plan and decides the merge.
kind: risk-preset
version: 1
name: standard
policies:
  # No code is written until the user has accepted the current plan.md.
  - kind: policy
    version: 1
    name: plan-accepted
    type: pre
    appliesTo: build
    enforcement: LOCAL_ENFORCED
    rule:
      artifact.accepted:
        artifact: plan
  # The final decision needs a passing command on the candidate, and no open finding above P2.
  - kind: policy
    version: 1
    name: merge-evidence-floor
    type: transition
    appliesTo: enter-wait-merge
    enforcement: LOCAL_ENFORCED
    rule:
      all:
        - evidence.exists:
            kind: command
            minGrade: L2
        - finding.maxSeverity:
            atMost: P2
