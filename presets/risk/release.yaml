# For the release-readback workflow.
kind: risk-preset
version: 1
name: release
# The user performs the release at this stop, then approves to start the readback.
stopAt:
  - apply-readback
policies:
  # The release closes only on evidence from the live system.
  - kind: policy
    version: 1
    name: close-evidence-floor
    type: transition
    appliesTo: enter-wait-close
    enforcement: LOCAL_ENFORCED
    rule:
      evidence.exists:
        kind: command
        minGrade: L4
