"""The state machine of one Run. No I/O and no clock."""
