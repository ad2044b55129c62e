# The defaults of every Run in this repository. Commit this file.
workers:
  # An agent may also have a `model`. A second agent makes the most independent reviewer.
  builder: $agent
  reviewer: $reviewer
  fixer: $agent
  # A shell line, run in a clean checkout of the candidate. Exit status 0 is a pass.
  verifier: $test

# Shell lines that install dependencies in a fresh checkout. They run again when a dependency manifest changes.
setup:$setup

# protectedPaths: [.github, LICENSE]   # paths that no worker may change
# budgets: {dollars: 5}                # ask before a Run spends more
