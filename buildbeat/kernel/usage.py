"""The token usage, cost and service faults that an agent reports for an attempt."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

Fault = Literal["rate-limit", "quota", "login", "network", "service"]


class Usage(Struct, frozen=True, rename="camel", omit_defaults=True):
    """`input_tokens` includes `cached_tokens`. `micro_dollars` is None, never 0, if no cost was reported."""

    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    micro_dollars: int | None = None

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def subtract_usage(self, earlier: "Usage") -> "Usage":
        """Return the increase of a cumulative total since `earlier`. A total that decreased was reset."""
        if self.input_tokens < earlier.input_tokens or self.output_tokens < earlier.output_tokens:
            return self
        return Usage(
            input_tokens=self.input_tokens - earlier.input_tokens,
            cached_tokens=max(0, self.cached_tokens - earlier.cached_tokens),
            output_tokens=self.output_tokens - earlier.output_tokens,
            micro_dollars=self.micro_dollars and max(0, self.micro_dollars - (earlier.micro_dollars or 0)),
        )


class Spend(Struct, frozen=True, rename="camel"):
    """The total usage of several attempts. It is a lower bound if any attempt did not report its tokens or cost."""

    tokens: int = 0
    micro_dollars: int = 0
    #: The number of attempts that reported no tokens, and no cost.
    without_tokens: int = 0
    without_money: int = 0

    def __add__(self, other: "Spend") -> "Spend":
        return Spend(
            self.tokens + other.tokens,
            self.micro_dollars + other.micro_dollars,
            self.without_tokens + other.without_tokens,
            self.without_money + other.without_money,
        )


def aggregate_usage(reports: Iterable[Usage | None]) -> Spend:
    spend = Spend()
    for usage in reports:
        if usage is None:
            spend += Spend(without_tokens=1, without_money=1)
        else:
            spend += Spend(usage.tokens, usage.micro_dollars or 0, 0, int(usage.micro_dollars is None))
    return spend
