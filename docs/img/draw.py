"""Run a walk-through as its page prints it, and renew its picture: ``python docs/img/draw.py plant``."""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
#: For each page: the file that its code writes, and the name under which the page shows it.
PICTURES = {
    "from-sac-or-ppo": ("pendulum.png", "pendulum.png"),
    "plant": ("tanks.png", "tanks.png"),
    "comparing": ("logs/benchmark/Pendulum-v1.png", "comparison.png"),
}


def command(text: str) -> list[str]:
    """The arguments of ``python`` that run a page's code or, if it has none, its first command."""
    if blocks := re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        return ["-c", "\n".join(blocks)]
    return [*shlex.split(re.findall(r"^python (.*)", text, re.MULTILINE)[0]), "--jobs", "1"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", choices=PICTURES)
    page = parser.parse_args().page
    written, shown = PICTURES[page]
    with tempfile.TemporaryDirectory() as folder:
        text = (HERE.parent / f"{page}.md").read_text(encoding="utf-8")
        subprocess.run([sys.executable, *command(text)], cwd=folder, check=True)
        shutil.copy(Path(folder, written), HERE / shown)
