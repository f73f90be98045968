"""A photo's address as an index keeps it: enough to tell the photo, but not to be let in."""

import re
from urllib.parse import unquote

# Parameters that are a signature or a secret, by the last word of their name.
_SECRET = re.compile(
    r"(.*[-_.])?(sig|hmac|auth|jwt|hdnts|hdnea)_*|.*(signature|token|secret|password|api[-_]?key)_*"
    r"|x-(amz|goog|oss|bce|tos)-.*|q-sign-.*|auth[-_]?key"
)
# Those that go with a signature, and change with it. Without one they may name the photo.
_COMPANION = re.compile(
    r"(x-)?expires?(_at)?|exp|policy|key-pair-id|keyname|urlprefix|.*access(key)?id|nonce|timestamp"
    r"|response-(content|cache|expires).*|x-id|q-(ak|key-time|header-list|url-param-list)"
    r"|s[eprstv]|s(i|ip|pr|rt|es|dd|cid|aoid|uoid)|sk([estv]|oid|tid)|rsc[cdelt]"  # Azure's
)


def _name(parameter: str) -> str:
    return unquote(parameter.partition("=")[0]).lower()


def unsigned(address: str) -> str:
    """Without a URL's password and signature. The rest of its query stays, such as ?id=7."""
    if not address.lower().startswith(("http://", "https://")):
        return address
    place, _, query = re.sub(r"(?<=://)[^/?#]*@", "", address, count=1).partition("?")
    parameters = query.split("&") if query else []
    kept = [parameter for parameter in parameters if not _SECRET.fullmatch(_name(parameter))]
    if len(kept) < len(parameters):
        kept = [parameter for parameter in kept if not _COMPANION.fullmatch(_name(parameter))]
    return f"{place}?{'&'.join(kept)}" if kept else place
