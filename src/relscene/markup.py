"""Escaping of untrusted text for terminals, HTML and XML."""

import re
from collections.abc import Iterable
from html import escape

_VOID_ELEMENTS = frozenset({"img", "meta"})
# C0 and C1 controls, line and paragraph separators, bidirectional overrides and isolates,
# surrogates, the byte order mark, and the noncharacters that XML forbids. Non-ASCII spaces and
# zero-width joiners are ordinary text.
_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff\ufffe\uffff]"
)


def escape_control_characters(text: str) -> str:
    """Replace control characters with backslash escapes, so that a terminal ignores them."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class Html(str):
    """A string that is already markup, and is not escaped again."""


def _escape_text(text: str) -> str:
    return escape(escape_control_characters(text))


def build_element(tag: str, /, *children: str | Iterable[str], **attributes: str) -> Html:
    """Build an element. In attribute names, a trailing ``_`` is removed and others become ``-``."""
    pairs = (
        f' {name.rstrip("_").replace("_", "-")}="{_escape_text(value)}"'
        for name, value in attributes.items()
    )
    start_tag = f"<{tag}{''.join(pairs)}>"
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    content = "".join(part if isinstance(part, Html) else _escape_text(part) for part in parts)
    return Html(start_tag if tag in _VOID_ELEMENTS else f"{start_tag}{content}</{tag}>")


def build_document(title: str, style: str, policy: str, *body: str | Iterable[str]) -> str:
    """Return a standalone HTML page with an inline ``style`` and a Content-Security-Policy."""
    head = build_element(
        "head",
        build_element("meta", charset="utf-8"),
        build_element("meta", http_equiv="Content-Security-Policy", content=policy),
        build_element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        build_element("title", title),
        build_element("style", Html(style)),
    )
    root = build_element("html", head, build_element("body", *body), lang="en")
    return f"<!DOCTYPE html>\n{root}\n"
