"""Runs the code whose output a page shows, in an empty directory, and writes that output into the page.

    python -m scripts.manual.outputs docs/tutorials/find-my-width.md
    scripts/slurm_sandbox python -m scripts.manual.outputs docs/tutorials/run-on-my-cluster.md

It runs the `fracbp` that is on the PATH, and each block of Python in its own process.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from scripts.manual.blocks import Block, parse_blocks

DISPLAYED_DIRECTORY = "/home/me/work"  # replaces the temporary directory in the output


def capture_output(block: Block, directory: Path) -> str:
    """Run `block` and return only its stdout, since the progress bars go to stderr."""
    interpreter = [sys.executable] if block.language == "python" else ["bash", "-e", "-o", "pipefail"]
    command = [*interpreter, "-c", block.code]
    process = subprocess.run(command, cwd=directory, stdout=subprocess.PIPE, encoding="utf-8", check=True)
    return process.stdout.replace(str(directory), DISPLAYED_DIRECTORY)


def refresh_outputs(page: Path) -> None:
    text = page.read_text(encoding="utf-8")
    outputs = []
    with TemporaryDirectory() as temporary:
        directory = Path(temporary).resolve()
        for block in parse_blocks(text):
            if block.file_name:
                block.save_file(directory)
            elif block.output:
                outputs.append((block.output, capture_output(block, directory)))
    for span, output in reversed(outputs):  # in reverse, so that the earlier spans stay valid
        text = text[: span.start] + output + text[span.stop :]
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pages", nargs="+", type=Path)
    for page_path in parser.parse_args().pages:
        refresh_outputs(page_path)
