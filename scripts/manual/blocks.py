"""The fenced blocks of the manual's pages."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
FENCED = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL)
_FILE_NAME = re.compile(r"^# ([\w/]+\.(?:py|yaml))$", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    output: slice | None  # the span of the code's output in the page: a `text` block that directly follows it

    @property
    def file_name(self) -> str | None:
        """The file name in a comment like `# mine.py`, which marks a block that the reader saves."""
        match = _FILE_NAME.search(self.code)
        return match[1] if match else None

    def save_file(self, directory: Path) -> None:
        assert self.file_name
        path = directory / self.file_name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.code, encoding="utf-8")


def list_pages() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def parse_blocks(text: str) -> list[Block]:
    """Return the code blocks of `text`, without the output blocks."""
    fences = list(FENCED.finditer(text))
    blocks = []
    for fence, following in zip(fences, [*fences[1:], None], strict=False):
        if fence["language"] == "text":
            continue
        output = None
        if following and following["language"] == "text" and text[fence.end() : following.start()].isspace():
            output = slice(*following.span("code"))
        blocks.append(Block(fence["language"], fence["code"], output))
    return blocks
