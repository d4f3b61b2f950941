"""Which TOML is too costly to parse, judged in one pass and without parsing it.

For a key of n parts, `tomllib` takes time and memory in proportion to n squared. It walks a table's
whole name again for each key in that table, and spends about a kilobyte on each table. So the parts
of a key and the number of tables are both limited. All else costs it little for each byte.
"""

import re

MAX_KEY_PARTS = 16
MAX_STRUCTURE = 10_000

# Text that is left open is taken as far as it goes. The parser stops there with an error.
_TEXT_OR_COMMENT = re.compile(
    r'''"""(?:[^"\\]+|\\.|"(?!""))*"{0,5}|"(?:[^"\\\n]+|\\.)*"?'''
    r"""|'''(?:[^']+|'(?!''))*'{0,5}|'[^'\n]*'?"""
    r"|#[^\n]*",
    re.DOTALL,
)


def why_too_costly(text: str) -> str:
    """Words that can follow "the file", or "" if it is safe to parse."""
    bare = _TEXT_OR_COMMENT.sub(lambda found: "\n" * found[0].count("\n"), text)
    for number, line in enumerate(bare.split("\n"), 1):
        if any(piece.count(".") >= MAX_KEY_PARTS for piece in re.split("[=,]", line)):
            return (
                f"has a key of more than {MAX_KEY_PARTS} dotted parts on line {number}; "
                "if the dots belong to a name, put it in quotes"
            )
    if sum(map(bare.count, ".[{")) > MAX_STRUCTURE:
        return (
            f"has more than {MAX_STRUCTURE:,} tables, lists and dots outside quotes; "
            "keep bulky data in a file of its own"
        )
    return ""
