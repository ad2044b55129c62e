# Records the state of the real system around a release that the user performs.
# Use it with `riskPreset: release`, which stops before apply-readback for the release.
# Every step only reads, and its evidence is grade L4: observed on the live system.
kind: workflow
version: 1
name: release-readback
entry: preflight
steps:
  # Is the system ready for the release?
  - id: preflight
    worker: readback
    readonly: true
    grade: L4
  # Did the release take effect?
  - id: apply-readback
    worker: readback
    readonly: true
    grade: L4
  # Is the system healthy with it?
  - id: observe
    worker: observe
    readonly: true
    grade: L4
  - id: wait-close
terminal:
  - wait-close
# A failed readback needs the user's attention, so none is retried without an approval.
budgets:
  maxAttempts:
    preflight: 1
    apply-readback: 1
    observe: 1
