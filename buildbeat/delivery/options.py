"""The options of one `reconcile`, which override the project's delivery settings."""

from msgspec import Struct


class ReconcileOptions(Struct, frozen=True):
    #: Start a fix-forward Run regardless of `delivery.fixForward`.
    fix: bool = False
    #: Repeat a merge check that has already failed for the same merge.
    recheck: bool = False

    @property
    def requests_check(self) -> bool:
        """Whether to check a merge that `autoMerge` would not perform."""
        return self.fix or self.recheck
