"""The docs' examples."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def page(name):
    return (ROOT / name).read_text()


def examples(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


def files_in(name):
    """The blocks whose first line is a comment with a file's name."""
    return dict(re.findall(r"```\w+\n# ([\w.]+)\n(.*?)```", page(name), re.DOTALL))


def install(package, target):
    options = ["--quiet", "--no-index", "--no-build-isolation", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, package], check=True)
    return target
