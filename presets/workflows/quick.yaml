# Build and verify a small change, with no review.
kind: workflow
version: 1
name: quick
entry: build
steps:
  # Entered only by `start --plan`.
  - id: plan
    worker: planner
  - id: build
    worker: builder
  - id: verify
    worker: verifier
  - id: wait-merge
  - id: fix
    worker: fixer
transitions:
  - from: verify
    on: failed
    to: fix
  - from: fix
    on: succeeded
    to: verify
terminal:
  - wait-merge
