"""Describes the library's ABI, and compares it with the baseline. As a program, it writes that.

abidiff reads debug information, which a release build lacks. So it is shown a stand-in: the public
headers' functions with empty bodies, exported exactly as the real library exports them. The real
ones are compiled against the same declarations, and no private type can get into the baseline.
"""

import re
import subprocess
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from tools import (
    BUILD,
    CHECKOUT,
    HERE,
    declarations,
    dynamic,
    exports,
    host_headers,
    host_text,
    output,
)

BASELINE = HERE / "libmillrace.abi"
PORTABLE = ["--no-architecture", "--no-corpus-path", "--no-comp-dir-path", "--no-elf-needed"]
STEADY = ["--no-show-locs", "--no-parameter-names", "--type-id-style", "hash"]


def stand_in_source(include):
    """Enums and constants travel as plain integers, so each gets a function that mentions it."""
    text = host_text(include)
    lines = [f"#include <millrace/{header.name}>" for header in host_headers(include)]
    lines += [f"{each} {{ __builtin_trap(); }}" for each in declarations(include).values()]
    enums = re.findall(r"^enum (mr_\w+) {", text, re.M)
    for name in re.findall(r"^#define (?!MR_API\b)(MR_\w+) +\S", text, re.M):
        halves = [f"{name}_{shift} = (int)((uint64_t){name} >> {shift})" for shift in (0, 32)]
        lines.append(f"enum value_of_{name} {{ {', '.join(halves)} }};")
        enums.append(f"value_of_{name}")
    lines += [f"void uses_{name}(enum {name} value) {{}}" for name in enums]
    return "\n".join(lines) + "\n"


def version_script(symbols):
    nodes = {}
    for name, node in symbols.items():
        nodes.setdefault(node, []).append(f"{name};")
    script = "".join(f"{node} {{ {' '.join(names)} }};\n" for node, names in nodes.items())
    return script + "TYPES { global: uses_*; local: *; };\n"


def describe(include, symbols, soname, scratch):
    """Returns abidw's XML for the headers in `include`, and the exports in `symbols`."""
    (scratch / "api.c").write_text(stand_in_source(include))
    (scratch / "api.map").write_text(version_script(symbols))
    linking = ["-shared", "-fPIC", f"-Wl,--version-script=api.map,-soname={soname}"]
    output("cc", "-g", f"-I{include}", *linking, "api.c", "-o", "api.so", cwd=scratch)
    return output("abidw", *PORTABLE, *STEADY, "api.so", cwd=scratch)


def size_prefixed(tree):
    for struct in tree.iter("class-decl"):
        if (
            struct.find("data-member[@layout-offset-in-bits='0']/*[@name='struct_size']")
            is not None
        ):
            yield struct


def field_name(member):
    return member.find("var-decl").get("name")


def as_old_callers_see(description):
    """Takes from each size-prefixed struct the new fields that lie past its end in the baseline.

    A suppression for fields added at the end would also hide other changes to the same struct.
    """
    tree = ElementTree.fromstring(description)
    baseline = {each.get("name"): each for each in size_prefixed(ElementTree.parse(BASELINE))}
    for struct in size_prefixed(tree):
        old = baseline.get(struct.get("name"), struct)
        old_bits = int(old.get("size-in-bits"))
        old_names = {field_name(member) for member in old.findall("data-member")}
        struct.set("size-in-bits", str(min(old_bits, int(struct.get("size-in-bits")))))
        for member in struct.findall("data-member"):
            is_past = int(member.get("layout-offset-in-bits")) >= old_bits
            if is_past and field_name(member) not in old_names:
                struct.remove(member)
    # abidiff knows its format only by this exact start.
    return ElementTree.tostring(tree, encoding="unicode").replace('"', "'")


def breaks(description, scratch):
    """abidiff's report of what would break a program built against the baseline, or ""."""
    (scratch / "new.abi").write_text(as_old_callers_see(description))
    command = ["abidiff", "--no-default-suppression", "--no-added-syms", BASELINE, "new.abi"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=scratch)
    assert done.returncode in (0, 4, 12) and not done.stderr, done.stderr
    return done.stdout if done.returncode else ""


def refresh():
    library = BUILD / "lib/libmillrace.so"
    [soname] = dynamic(library, "SONAME")
    with tempfile.TemporaryDirectory() as scratch:
        BASELINE.write_text(describe(CHECKOUT / "include", exports(library), soname, Path(scratch)))


if __name__ == "__main__":
    refresh()
