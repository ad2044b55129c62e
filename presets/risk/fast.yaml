# For small changes that are easy to undo: the only decision is the merge.
kind: risk-preset
version: 1
name: fast
policies:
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
