# One agent writes the tests and then attacks the result. Another writes the code, and may not change a test.
kind: workflow
version: 1
name: adversarial
entry: tests
steps:
  # Entered only by `start --plan`.
  - id: plan
    worker: planner
  - id: tests
    worker: tester
    allowedPaths: ["<tests>"]
    instructions: |
      Write only the tests for the plan, and none of the code: another agent will make them pass. They must fail
      now, because the behaviour is missing, and pass for any correct implementation.
  # Tests that pass before the change prove nothing, so they return to the tester.
  - id: red
    worker: verifier
    expect: failure
  - id: build
    worker: builder
    protectedPaths: ["<tests>"]
    instructions: |
      Another agent has written the tests for the plan. Make them pass by changing the code; write no tests.
  - id: verify
    worker: verifier
  # Each round is followed by verify. A round is dry if verify still passes.
  - id: attack
    worker: tester
    allowedPaths: ["<tests>"]
    rounds:
      checkedBy: verify
      most: 4
      dry: 2
      withinMs: 2700000
    instructions: |
      The plan has been built, and its tests pass. Try to break it: add tests for behaviour that the plan asks for
      and the code gets wrong. Leave them failing, for another agent to fix. Keep every existing test, and ask for
      nothing beyond the plan. If you find no flaw, change nothing.
  - id: review
    worker: reviewer
    readonly: true
  - id: wait-merge
  - id: fix
    worker: fixer
    protectedPaths: ["<tests>"]
transitions:
  - from: red
    on: failed
    to: tests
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
# Each defect that an attack finds is one failure of verify, in addition to the default four.
budgets:
  maxAttempts:
    verify: 8
