"""Writes docs/live.svg: the screen of a real `buildbeat demo` during its last check."""

import io
import os
import pty
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

COLUMNS = 88
IMAGE_PATH = Path(__file__).parents[1] / "docs/live.svg"


def emulate_terminal(output: str) -> list[str]:
    """Return the visible lines. The live view only clears lines and moves the cursor up."""
    lines = [""]
    for token in re.split(r"(\r\n|\x1b\[2K|\x1b\[1A|\x1b\[\?25[lh]|\r)", output):
        if token == "\r\n":
            lines.append("")
        elif token == "\x1b[2K":
            lines[-1] = ""
        elif token == "\x1b[1A":
            lines.pop()
        elif not token.startswith(("\r", "\x1b[?")):
            lines[-1] += token
    return lines


def record_demo() -> list[str]:
    primary, secondary = pty.openpty()
    with tempfile.TemporaryDirectory() as directory:
        env = {
            **os.environ,
            "TERM": "xterm",
            "COLUMNS": str(COLUMNS),
            "LINES": "24",
            "TMPDIR": directory,
            "NO_COLOR": "",
        }
        with subprocess.Popen(
            [sys.executable, "-m", "buildbeat", "demo"], stdout=secondary, stderr=secondary, env=env
        ) as demo:
            os.close(secondary)
            output, lines = b"", []
            while not re.search(r"verify #3.*(\n.*│.*){4}[\s\S]*continues", "\n".join(lines)):
                output += os.read(primary, 65536) or sys.exit("the demo ended before its last verify")
                lines = emulate_terminal(output.decode(errors="replace"))
            demo.terminate()
    return [line for line in lines if not line.startswith("The project:")]


if __name__ == "__main__":
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    console.print(Text.from_ansi("\n".join(record_demo()).rstrip()))
    svg = console.export_svg(title="buildbeat demo", theme=MONOKAI, unique_id="live")
    IMAGE_PATH.write_text(re.sub(r"\s*@font-face \{.*?\}", "", svg, flags=re.DOTALL), "utf-8")
