"""Converts text to a short identifier."""

import re
import unicodedata
from itertools import accumulate

_MAX_LENGTH = 32
_STOP_WORDS = frozenset(("a", "an", "the", "to", "of", "in", "on", "for", "and", "that", "so", "please"))


def create_slug(text: str) -> str:
    """Join the first words of `text`, in any script. Combining marks are removed, since an id cannot contain them."""
    normalized_text = unicodedata.normalize("NFKC", text).lower()
    unmarked_text = "".join(character for character in normalized_text if unicodedata.category(character)[0] != "M")
    tokens = re.findall(r"[^\W_]+", re.sub(r"['\u2019]", "", unmarked_text))
    keywords = [token for token in tokens if token not in _STOP_WORDS][:_MAX_LENGTH] or tokens[:1] or ["goal"]
    prefixes = accumulate(keywords, lambda prefix, keyword: f"{prefix}-{keyword}")
    valid_prefixes = (prefix for prefix in prefixes if len(prefix) <= _MAX_LENGTH)
    return max(valid_prefixes, key=len, default=keywords[0][:_MAX_LENGTH])
