# A change to a user interface is approved only once it has been rendered.
# A check meets this by passing and leaving images in $BUILDBEAT_SCREENSHOT_DIR.
# `conditions: [ui-delivery]` in the config turns it on.
kind: policy
version: 1
name: ui-render-gate
type: transition
appliesTo: enter-wait-merge
enforcement: LOCAL_ENFORCED
rule:
  evidence.exists:
    kind: screenshot
    minGrade: L2
