"""The .deb, unpacked rather than installed, so that the tests leave the machine as it was."""

import random
import re
import signal
import socket
import subprocess
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest
import zmq
from tools import BUILD, PATIENCE_S, dynamic, output


@pytest.fixture(scope="module")
def deb(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deb")
    output("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder, cwd=folder)
    [package] = folder.glob("millrace_*.deb")
    return package


@pytest.fixture(scope="module")
def root(deb):
    output("dpkg-deb", "--raw-extract", deb, deb.parent / "root")
    return deb.parent / "root"


def test_it_holds_what_an_install_gives(root, prefix):
    def files(folder):
        return {str(path.relative_to(folder)).removesuffix(".gz") for path in folder.rglob("*")}

    assert files(root / "usr") == files(prefix)
    assert (root / "usr/share/man/man1/millrace.1.gz").exists()
    assert (root / "DEBIAN/triggers").read_text() == "activate-noawait ldconfig\n"


def test_it_depends_on_its_libraries_and_a_compiler_and_apt_can_satisfy_that(deb, root):
    field = output("dpkg-deb", "--field", deb, "Depends")
    depends = {each.split()[0] for each in field.split(",")}
    binaries = [root / "usr/bin/millrace", *root.rglob("libmillrace.so.0")]
    needed = {name for each in binaries for name in dynamic(each, "NEEDED")} - {"libmillrace.so.0"}
    owners = output("dpkg-query", "--search", *(f"*/{name}" for name in needed))
    for name in needed:
        assert depends & set(re.findall(rf"^([^:\s]+):.*/{re.escape(name)}$", owners, re.M)), name
    assert {"gcc", "libc6-dev"} <= depends
    # What built the package satisfies it, so apt is spared the seconds that its lists take to read.
    no_lists = ["-oDir::Etc::SourceList=/dev/null", "-oDir::Etc::SourceParts=/dev/null"]
    no_caches = ["-oDir::Cache::pkgcache=", "-oDir::Cache::srcpkgcache="]
    plan = output("apt-get", "--simulate", *no_lists, *no_caches, "--reinstall", "install", deb)
    assert "Inst millrace " in plan


def free_endpoints():
    """Below those that the kernel hands out, and those of the command's tests."""
    for port in range(11000, 12000):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield f"tcp://127.0.0.1:{port}"


@pytest.fixture
def job(root):
    """The README's first job, with a PUSH socket before it and a PULL socket after."""
    Path("patterns.txt").write_text("ERROR\nWARN\n")
    inlet, outlet = islice(free_endpoints(), 2)
    command = [root / "usr/bin/millrace", "run", "--in", f"pull:{inlet},bind"]
    command += ["--stage", "match:patterns.txt", "--out", f"push:{outlet},bind"]
    context = zmq.Context()
    context.rcvtimeo = context.sndtimeo = PATIENCE_S * 1000
    context.sndhwm = 0
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env={}) as process:
        try:
            assert any(note.startswith("millrace: ready") for note in process.stderr)
            sender, receiver = context.socket(zmq.PUSH), context.socket(zmq.PULL)
            sender.connect(inlet)
            receiver.connect(outlet)
            yield process, sender, receiver
        finally:
            process.kill()
            context.destroy(linger=0)


def test_the_main_job_keeps_what_grep_keeps(job, root):
    process, sender, receiver = job
    assert f"{root}/usr/lib" in Path(f"/proc/{process.pid}/maps").read_text()
    rng = random.Random(1)
    words = [b"INFO", b"ERROR", b"WARN", b"ERR", b"OR", b"warn", b" ", b"\0", b"\xff"]
    lines = [b"%d " % i + b"".join(rng.choices(words, k=rng.randrange(9))) for i in range(3000)]
    lines.append(b"ERROR at the end, so that all before it has been seen")
    grep = ["grep", "-aF", "-f", "patterns.txt"]
    kept = subprocess.check_output(grep, input=b"\n".join(lines), env={"LC_ALL": "C"}).splitlines()
    assert 0 < len(kept) < len(lines)
    for line in lines:
        sender.send(line)
    assert [receiver.recv() for _ in kept] == kept
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE_S) == 0
