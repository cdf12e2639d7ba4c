"""Carries tkernels' dependencies to a GPU machine that has no network.

`make wheels` runs `fetch` on a machine with a network, and `make gpu` runs `unpack` on the GPU machine.

This file runs as a script and imports only the standard library, because tkernels' dependencies may be what is missing.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Collection
from pathlib import Path

_PYPROJECT = Path(__file__).resolve().parents[2] / "pyproject.toml"
_REQUIREMENTS = "requirements.txt"
# These are part of what is measured, so they must be the GPU machine's own.
_NEVER_FETCHED = ("torch", "triton", "numpy")
# Only the dashboard and the demo use these.
_NOT_NEEDED = ("plotly", "jinja2", "networkx")
# The minor versions of glibc 2 whose wheels are accepted.
_OLDEST_GLIBC = 17
_NEWEST_GLIBC = 28


def _name_of(requirement_or_wheel: str) -> str:
    """Return the normalized package name in a requirement or in a wheel's file name."""
    if requirement_or_wheel.endswith(".whl"):
        name = requirement_or_wheel.partition("-")[0]
    else:
        name = re.split(r"[^\w.-]", requirement_or_wheel)[0]
    return re.sub(r"[-_.]+", "-", name).lower()


def requirements(left_out: Collection[str]) -> list[str]:
    """List tkernels' dependencies and its `test-runner` extra, except the packages in `left_out`."""
    project = tomllib.loads(_PYPROJECT.read_text(encoding="utf-8"))["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["test-runner"]
    return [each for each in declared if _name_of(each) not in (*left_out, *_NOT_NEEDED)]


def fetch(folder: Path, python_version: str, machine: str, have: list[str]) -> None:
    """Replace the wheels in `folder`, leaving out the packages in `have`. pip is included, in case it is missing."""
    left_out = [*_NEVER_FETCHED, *map(_name_of, have)]
    wanted = requirements(left_out)

    # Download into a temporary folder, so that a failure leaves `folder` as it was.
    with tempfile.TemporaryDirectory() as fetched:
        _download(["pip", *wanted], fetched, python_version, machine)
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / _REQUIREMENTS).exists():  # Delete wheels only from a folder that looks like an earlier fetch.
            for earlier in folder.glob("*.whl"):
                earlier.unlink()
        for wheel in Path(fetched).glob("*.whl"):
            if _name_of(wheel.name) not in left_out:
                shutil.copy(wheel, folder)
    (folder / _REQUIREMENTS).write_text("\n".join([f"# For Python {python_version} on {machine}", *wanted, ""]))

    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB, are in {folder}.")
    print(f"The GPU machine must have its own {', '.join(left_out)}.")


def _download(wanted: list[str], destination: str, python_version: str, machine: str) -> None:
    tags = ["manylinux2014"]
    tags += [f"manylinux_2_{minor}" for minor in range(_OLDEST_GLIBC, _NEWEST_GLIBC + 1)]
    command = [sys.executable, "-m", "pip", "download", "--quiet", f"--dest={destination}"]
    command += ["--only-binary=:all:", f"--python-version={python_version}"]
    command += [f"--platform={tag}_{machine}" for tag in tags]
    subprocess.run([*command, *wanted], check=True)


def unpack(folder: Path, site: Path) -> None:
    """Install into `site` the wheels of the packages that this Python lacks, or has in too old a version."""
    if not (folder / _REQUIREMENTS).exists():
        return

    pip_wheel = max(folder.glob("pip-*.whl"))  # Python can run pip straight from its wheel.
    pip = [sys.executable, f"{pip_wheel}/pip", "install", "--quiet", "--no-index"]
    # A machine's own pip settings could add other sources of packages.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    environment |= {"PIP_CONFIG_FILE": os.devnull, "PIP_ROOT_USER_ACTION": "ignore"}

    # A dry run tells which packages are missing. Only those are installed, so none shadows the machine's own.
    resolve = [*pip, "--dry-run", "--report=-", f"--find-links={folder}", f"--requirement={folder / _REQUIREMENTS}"]
    report = subprocess.run(resolve, env=environment, stdout=subprocess.PIPE, check=True).stdout
    missing = {each["metadata"]["name"]: each["download_info"]["url"] for each in json.loads(report)["install"]}
    if missing:
        install = [*pip, "--no-deps", "--no-compile", f"--target={site}", *missing.values()]
        subprocess.run(install, env=environment, check=True)
    print(f"Taken from {folder} for this run: {', '.join(sorted(missing, key=str.lower)) or 'nothing'}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    fetching = commands.add_parser("fetch")
    fetching.add_argument("folder", type=Path)
    fetching.add_argument("--python-version", required=True)
    fetching.add_argument("--machine", required=True)
    fetching.add_argument("--have", nargs="*", default=[])

    unpacking = commands.add_parser("unpack")
    unpacking.add_argument("folder", type=Path)
    unpacking.add_argument("site", type=Path)

    options = parser.parse_args()
    try:
        if options.command == "fetch":
            fetch(options.folder, options.python_version, options.machine, options.have)
        else:
            unpack(options.folder, options.site)
    except subprocess.CalledProcessError:
        if options.command == "fetch":
            sys.exit(f"tkernels: pip could not fetch the wheels, so {options.folder} is unchanged")
        version = ".".join(map(str, sys.version_info[:2]))
        sys.exit(
            f"tkernels: the wheels in {options.folder} do not supply all that this Python lacks. Fetch them again with "
            f"`make wheels PYTHON_VERSION={version}`, with HAVE naming only packages that this machine has."
        )


if __name__ == "__main__":
    main()
