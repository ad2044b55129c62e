# Build, verify and review a change, fixing it until it is ready for the merge decision.
# A step that succeeds leads to the next one in the list, unless a transition overrides that.
kind: workflow
version: 1
name: software-delivery
# Enter at intent or plan instead to have the planner draft the Work's files first.
entry: build
steps:
  - id: intent
    worker: planner
  # Skipped unless the config has `conditions: [ui-delivery]`.
  - id: spec
    worker: planner
    optional: true
    requiredWhen: ui-delivery
  - id: plan
    worker: planner
  - id: build
    worker: builder
  - id: verify
    worker: verifier
  - id: review
    worker: reviewer
    readonly: true
  # The Run stops here for the merge decision.
  - id: wait-merge
  # Listed after the decision, so that only a transition leads here.
  - id: fix
    worker: fixer
transitions:
  - from: verify
    on: failed
    to: fix
  - from: review
    on: findings-blocking
    to: fix
  # The fixer's changes are verified and reviewed again.
  - from: fix
    on: succeeded
    to: verify
terminal:
  - wait-merge
