# Design a change before it is built, for when the risk is building the wrong thing.
kind: workflow
version: 1
name: designed
entry: spec
steps:
  # Entered only by `start --plan`.
  - id: plan
    worker: planner
  # Writes the Work's spec.md, which every later step reads.
  - id: spec
    worker: planner
    standIn: builder
    instructions: |
      Write the design that a builder will follow at once; no user reviews it first, so decide rather than ask.
      Name the modules and interfaces that change, the edge cases, what must stay as it is, and how a
      reviewer can tell that the plan was met. Stay within the plan, and leave the plan itself as it is.
  - id: build
    worker: builder
  - id: verify
    worker: verifier
  - id: review
    worker: reviewer
    readonly: true
  - id: wait-merge
  - id: fix
    worker: fixer
transitions:
  - from: verify
    on: failed
    to: fix
  - from: review
    on: findings-blocking
    to: fix
  - from: fix
    on: succeeded
    to: verify
terminal:
  - wait-merge
