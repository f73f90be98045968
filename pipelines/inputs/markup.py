"""Taking out the HTML that web forms and scrapers leave in text.

Only the tags that format prose are known. All else stays, such as "<3" or "a<b and c>d".
"""

import html
import re
from html.entities import html5

_ATTRIBUTES = r"""(?:\s+[\w:-]+\s*=\s*(?:"[^"<>]*"|'[^'<>]*'|[^\s"'<>]+))*\s*/?"""
_BREAKING = (
    "br|p|div|li|ul|ol|dl|dt|dd|hr|h[1-6]|blockquote|pre|center|section|article|"
    "table|thead|tbody|tr|td|th|html|body"
)
_INLINE = "a|b|i|u|s|em|strong|span|font|small|big|sub|sup|mark|strike|del|ins|code|abbr|cite|wbr"
# What holds no words, written as a page's own markup is: with its attributes in quotes.
_UNSHOWN = re.compile(
    r"""<!--[^<>]*-->|<(?:img|input)(?:\s+[\w:-]+=(?:"[^"<>]*"|'[^'<>]*'))+\s*/?>""", re.IGNORECASE
)
_BREAK = re.compile(rf"</?(?:{_BREAKING}){_ATTRIBUTES}>|&lt;br ?/?&gt;", re.IGNORECASE)
_STYLE = re.compile(rf"</?(?:{_INLINE}){_ATTRIBUTES}>", re.IGNORECASE)
# Exports often escape twice: &amp;quot; is a quote. The semicolon is required, unlike in a browser,
# so that "?a=1&copy=2" stays as it is.
_ENTITY = re.compile(r"&(?:amp;)*(#[0-9]{1,7};|#[xX][0-9a-fA-F]{1,6};|[a-zA-Z][a-zA-Z0-9]*;)")


def _character(entity: re.Match[str]) -> str:
    name = entity[1]
    if name.startswith("#") or name in html5:
        return html.unescape(f"&{name}")
    return f"&{name}"


def without_markup(text: str) -> str:
    if "<" not in text and "&" not in text:
        return text
    text = _BREAK.sub("\n", text)
    text = _STYLE.sub("", text)
    text = _UNSHOWN.sub("", text)
    return _ENTITY.sub(_character, text)
