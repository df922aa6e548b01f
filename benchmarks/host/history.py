"""An earlier commit's code, from git's history."""

import os
import subprocess
import tomllib

from tests.support.pages import ROOT


def export_commit(folder, commit):
    """Returns the folders that hold its core, its plugins and its backends."""
    command = ["git", "archive", commit, "gateway", "plugins", "backends", "pyproject.toml"]
    archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    _declare_plugins(folder)
    return [folder, folder / "plugins", folder / "backends"]


def _declare_plugins(folder):
    """Its own entry points hide those of the installed package, which has the same name."""
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    name, version = project["name"], project["version"]
    (info := folder / "plugins" / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    lines = (f"{key} = {target}\n" for key, target in project["entry-points"]["gateway"].items())
    (info / "entry_points.txt").write_text("[gateway]\n" + "".join(lines))


def environment_for(packages):
    """For a process in which these folders come before the installed packages."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, packages)), "PYTHONSAFEPATH": "1"}
