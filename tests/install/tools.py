"""The build under test, and readers of what it makes."""

import os
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]
BUILD = Path(os.environ["MILLRACE_BUILD"])
PATIENCE_S = 120  # only a failing test waits this long


def output(*command, text="", env=None, cwd=None):
    """Runs a command that must succeed, with nothing that could lead it back to the build."""
    clean = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    done = subprocess.run(
        command,
        input=text,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
        cwd=cwd,
        env={**clean, "LC_ALL": "C", **(env or {})},
    )
    assert done.returncode == 0, f"{command}:\n{done.stdout}{done.stderr}"
    return done.stdout


def cached(name):
    """A variable of the build's CMake cache."""
    found = re.search(rf"^{name}:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.M)
    return found[1] if found else ""


def dynamic(binary, tag):
    """The values of one tag of the dynamic section, such as NEEDED."""
    return re.findall(rf"^ +{tag} +(.*)", output("objdump", "-p", binary), re.M)


def exports(library):
    """Each symbol's name, with its version node or ""."""
    rows = [line.split() for line in output("nm", "-D", "--defined-only", library).splitlines()]
    symbols = [name.partition("@@") for _, kind, name in rows if kind != "A"]
    return {name: node for name, _, node in symbols}


def host_headers(include):
    headers = sorted(include.glob("millrace/*.h"))
    return [header for header in headers if "MR_API" in header.read_text()]


def host_text(include):
    """The host headers, without their comments."""
    text = "".join(header.read_text() for header in host_headers(include))
    return re.sub(r"/\*.*?\*/", "", text, flags=re.S)


def declarations(include):
    """Each MR_API function's name, with its declaration."""
    found = re.findall(r"^MR_API ([^(]*?(\w+)\([^;]*);", host_text(include), re.M)
    return {name: declaration for declaration, name in found}
