"""The last release's code, from git's history."""

import os
import subprocess

from tests.support.pages import ROOT

RELEASE = "5360f0d"


def export_release(folder, commit=RELEASE):
    """Returns the folders that hold its core, its plugins and its backends."""
    command = ["git", "archive", commit, "gateway", "plugins", "backends"]
    archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return [folder, folder / "plugins", folder / "backends"]


def environment_for(packages):
    """For a process in which these folders come before the installed packages."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, packages)), "PYTHONSAFEPATH": "1"}
