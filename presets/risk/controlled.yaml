# For changes that are costly to get wrong: the intent is accepted too, and P2 findings block the merge.
kind: risk-preset
version: 1
name: controlled
policies:
  # No code is written until the user has accepted the current intent.md.
  - kind: policy
    version: 1
    name: intent-accepted
    type: pre
    appliesTo: build
    enforcement: LOCAL_ENFORCED
    rule:
      artifact.accepted:
        artifact: intent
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
  # The final decision needs a passing command on the candidate, and no open finding above P3.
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
            atMost: P3
