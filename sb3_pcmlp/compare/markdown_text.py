"""Users' labels and messages as Markdown that shows them as they are."""

import re

# No more than could be read as markup, since the tables are also printed. An underscore within a word is never any.
_INLINE_MARKUP = re.compile(r"[\\`*<$~|]|&(?=#?\w+;)|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])")
_BLOCK_MARKUP = re.compile(r"^(\d*)([#>+.)-])")


def inline(text: str) -> str:
    """Return text for a table's cell or a heading."""
    return _INLINE_MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def list_item(text: str) -> str:
    """Return a line of a list."""
    return "- " + _BLOCK_MARKUP.sub(r"\1\\\2", inline(text))
