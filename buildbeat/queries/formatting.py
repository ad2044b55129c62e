"""Compact formats for durations, counts and cost. An unknown value is `?` or `not reported`, never 0."""

from buildbeat.kernel.usage import Spend


def format_duration(ms: int, *, whole_seconds: bool = False) -> str:
    """Durations under 10 seconds show tenths, unless `ticking` is set."""
    seconds = ms // 1000
    if seconds < 10 and not whole_seconds:
        return f"{ms / 1000:.1f}s"
    if seconds < 60:
        return f"{seconds}s"
    if seconds < 3600:
        return f"{seconds // 60}m{seconds % 60:02}s"
    if seconds < 48 * 3600:
        return f"{seconds // 3600}h{seconds // 60 % 60:02}m"
    return f"{seconds // 86400}d{seconds // 3600 % 24:02}h"


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_tokens(spend: Spend) -> str:
    if spend.tokens >= 999_950:
        text = f"{spend.tokens / 1e6:.1f}M"
    elif spend.tokens >= 1000:
        text = f"{spend.tokens / 1e3:.1f}k"
    else:
        text = str(spend.tokens)
    return _format_lower_bound(text, spend.tokens, spend.without_tokens) + " tokens"


def format_money(spend: Spend) -> str:
    dollars = spend.micro_dollars / 1e6
    text = f"${dollars:.6f}".rstrip("0") if 0 < dollars < 0.01 else f"${dollars:,.2f}"
    return _format_lower_bound(text, spend.micro_dollars, spend.without_money, placeholder="$?")


def format_spend(spend: Spend, separator: str = ", ") -> str:
    """Return the tokens and the price of `spend`, or state that they were not reported."""
    has_tokens = spend.tokens or not spend.without_tokens
    has_price = spend.micro_dollars or not spend.without_money
    if not has_tokens and not has_price:
        return "tokens and price not reported"
    tokens = format_tokens(spend) if has_tokens else "tokens not reported"
    price = format_money(spend) if has_price else "price not reported"
    return f"{tokens}{separator}{price}"


def format_cost(worker_ms: int, spend: Spend) -> str:
    return f"{format_duration(worker_ms)} of worker time, {format_spend(spend)}"


def _format_lower_bound(text: str, reported_total: int, unreported_count: int, placeholder: str = "?") -> str:
    if not unreported_count:
        return text
    return f"at least {text}" if reported_total else placeholder
