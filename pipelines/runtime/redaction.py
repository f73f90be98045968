"""Keeping secrets out of messages and records."""

import re


def redacted(text: str) -> str:
    """Without the passwords and signed queries that URLs in it may carry."""
    return re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", re.sub(r"://[^/\s]*@", "://", text))
