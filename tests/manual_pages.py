"""The pages of the manual, and their Markdown code blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE_PATHS = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def read_code_blocks(path, language):
    """Return the contents of the fenced blocks in ``language``, in page order."""
    blocks = _CODE_BLOCK.findall(path.read_text("utf-8"))
    return [code for block_language, code in blocks if block_language == language]


def read_prose(path):
    """Return the page without its fenced blocks."""
    return _CODE_BLOCK.sub("", path.read_text("utf-8"))
