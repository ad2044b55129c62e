"""Selects a Work's profile, which is a workflow preset, from its card's tag or from a rule of the pool."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Literal, get_args

from buildbeat.common.errors import BadInput
from buildbeat.common.record import Record
from buildbeat.common.tags import get_tag_values
from buildbeat.config.model import Text
from buildbeat.config.yaml.conversion import format_suggestion

Profile = Literal["quick", "verified", "designed", "adversarial"]


class ProfileRule(Record, frozen=True):
    """Selects `profile` for a Work that meets every condition that is set."""

    profile: Profile
    work: Text | None = None
    tag: Text | None = None

    def matches(self, work: str, tags: Sequence[str]) -> bool:
        has_tag = self.tag is None or self.tag.lower() in map(str.lower, tags)
        return has_tag and fnmatchcase(work.lower(), (self.work or "*").lower())

    def __str__(self) -> str:
        conditions = [f"{key} {value}" for key, value in (("work", self.work), ("tag", self.tag)) if value]
        return f"the rule for {' and '.join(conditions) or 'every Work'}"


def get_requested_profile(work: str, tags: Sequence[str], rules: Sequence[ProfileRule]) -> tuple[str, str] | None:
    """Return the profile and the reason for it, or None to keep the config's workflow."""
    tagged_profiles = sorted({name.lower() for name in get_tag_values(tags, "profile")})
    if not tagged_profiles:
        return next(((rule.profile, str(rule)) for rule in rules if rule.matches(work, tags)), None)
    if len(tagged_profiles) > 1:
        raise BadInput(f"the card is tagged with more than one profile: {', '.join(tagged_profiles)}")
    profile = tagged_profiles[0]
    if profile not in get_args(Profile):
        raise BadInput(f"the tag profile:{profile} names no profile; {format_suggestion(profile, get_args(Profile))}")
    return profile, f"the tag profile:{profile}"
