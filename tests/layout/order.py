"""The order of the project's folders, and the search for code that breaks it."""

import json
import re
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# Each of these may use those before it.
CORE = [
    "include",
    "kernels",
    "runtime/base",
    "runtime/backend",
    "runtime/stage",
    "runtime/queue",
    "runtime/launch",
    "runtime/endpoint",
    "runtime/shm",
]
FRONT_ENDS = ["cli", "python", "examples", "bench"]
UNDER_TRANSPORT = ["include", "runtime/base", "runtime/endpoint"]

MAY_USE = {
    **{folder: CORE[:place] for place, folder in enumerate(CORE)},
    "kernels/stages": ["include"],
    "transport": UNDER_TRANSPORT,
    "ingress": [*UNDER_TRANSPORT, "transport"],
    "egress": [*UNDER_TRANSPORT, "transport"],
    "runtime/pipeline": [*CORE, "transport", "ingress", "egress"],
    **{folder: ["include"] for folder in FRONT_ENDS},
}
ORDER = list(MAY_USE)

SOURCE_SUFFIXES = {".c", ".h", ".cu"}
INCLUDE = re.compile(r'^\s*#\s*include\s*([<"])([^>"]+)', re.M)
COMMENT = re.compile(r"/\*.*?\*/", re.S)


class Violation(NamedTuple):
    user: str  # a file, from the root
    used: str  # a header, a symbol or a type
    owner: str  # the folder that has it

    def __str__(self) -> str:
        return f"{self.user} uses {self.used}, of {self.owner}/"


def folder_of(path: Path) -> str:
    """The innermost folder of the order that holds a path from the root, or else its parent."""
    known = (str(parent) for parent in path.parents if str(parent) in MAY_USE)
    return next(known, str(path.parent))


def may_use(user: str, owner: str) -> bool:
    return user == owner or owner in MAY_USE.get(user, [])


def sources(root: Path) -> Iterator[tuple[Path, str]]:
    """Each source's path from the root, with its text less comments."""
    for top in sorted({folder.split("/")[0] for folder in ORDER}):
        for path in sorted((root / top).rglob("*")):
            if path.suffix in SOURCE_SUFFIXES:
                yield path.relative_to(root), COMMENT.sub("", path.read_text())


def unplaced_folders(root: Path) -> set[str]:
    return {folder_of(path) for path, _ in sources(root)} - set(ORDER)


# ---- Text ----


def included(root: Path, path: Path, text: str) -> Iterator[Path]:
    """The project's own headers among those that a source includes."""
    for bracket, name in INCLUDE.findall(text):
        starts = [root, root / "include"]
        if bracket == '"':
            starts.insert(0, root / path.parent)
        found = [(start / name).resolve() for start in starts if (start / name).is_file()]
        if found and found[0].is_relative_to(root):
            yield found[0].relative_to(root)


def bad_includes(root: Path) -> set[Violation]:
    return {
        Violation(str(path), str(header), folder_of(header))
        for path, text in sources(root)
        for header in included(root, path, text)
        if not may_use(folder_of(path), folder_of(header))
    }


def bad_pipeline_uses(root: Path) -> set[Violation]:
    """Front ends hold the opaque handle. The folders under runtime/pipeline have not even that."""
    found = set()
    for path, text in sources(root):
        folder = folder_of(path)
        if folder == "runtime/pipeline":
            continue
        has_handle = folder in ["include", *FRONT_ENDS]
        if re.search(r"\bstruct\s+mr_pipeline\s*{" if has_handle else r"\bmr_pipeline\b", text):
            found.add(Violation(str(path), "struct mr_pipeline", "runtime/pipeline"))
    return found


# ---- Symbols ----


def objects(root: Path, build: Path) -> Iterator[tuple[Path, Path]]:
    """Each source of the library and of the front ends, with its object.

    The compilation database has no object that is left over from a source that has moved.
    """
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        made = Path(entry["directory"], words[words.index("-o") + 1]).resolve()
        source = Path(entry["file"]).resolve()
        if not source.is_relative_to(root):
            continue
        source = source.relative_to(root)
        if folder_of(source) in FRONT_ENDS:
            if made.exists():  # a build of some targets lacks the others
                yield source, made
        elif folder_of(source) in MAY_USE and made.is_relative_to(build / "CMakeFiles"):
            yield source, made  # and not a consumer that holds a stage of some test or program


def symbols(made: list[Path], which: str) -> Iterator[tuple[Path, str]]:
    command = ["nm", "--print-file-name", "--extern-only", "--format=posix", which, *map(str, made)]
    for line in subprocess.check_output(command, text=True).splitlines():
        path, _, rest = line.rpartition(": ")
        yield Path(path), rest.split()[0]


def public_functions(root: Path) -> set[str]:
    text = "".join(header.read_text() for header in root.glob("include/millrace/*.h"))
    return set(re.findall(r"^MR_API [^(]*?(\w+)\(", text, re.M))


def may_call(user: str, owner: str, is_public: bool) -> bool:
    """A public function counts as part of include/, but only for the folders after its own."""
    return may_use(user, owner) or (is_public and ORDER.index(owner) < ORDER.index(user))


def bad_symbols(root: Path, build: Path) -> set[Violation]:
    source_of = {made: source for source, made in objects(root, build)}
    public = public_functions(root)
    owners: dict[str, set[str]] = {}  # several programs may each define a name
    for made, name in symbols(list(source_of), "--defined-only"):
        owners.setdefault(name, set()).add(folder_of(source_of[made]))
    found = set()
    for made, name in symbols(list(source_of), "--undefined-only"):
        user = source_of[made]
        folders = owners.get(name, set())
        if user == Path("kernels/consumer.c"):  # it holds a stage, which may call its own host code
            folders = folders - {"kernels/stages"}
        if not any(may_call(folder_of(user), owner, name in public) for owner in folders):
            found |= {Violation(str(user), name, owner) for owner in folders}
    return found
