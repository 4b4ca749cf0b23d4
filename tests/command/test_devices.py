"""--device, and the list of devices."""

import re

from harness import grep, join, numbered, run


def twice(backend):
    return ["run", "--backend", backend, "--device", "0,0" if backend == "cuda" else "0,1"]


def test_two_devices_give_what_grep_gives(backend, tmp_path):
    (tmp_path / "patterns").write_bytes(b"7\n")
    text = join(numbered(20000, 100))
    done = run(*twice(backend), "--stage", "match:patterns", text=text)
    assert done.returncode == 0, done.stderr
    assert b"(devices 0, " in done.stderr
    assert done.stdout == grep("patterns", text)


def test_a_stage_with_state_is_refused_before_any_output_is_touched(backend, tmp_path):
    (tmp_path / "out").write_bytes(b"kept")
    done = run(*twice(backend), "--stage", "spectrum:64", "--out", "raw:out")
    assert done.returncode == 2 and b"cannot be split among 2 devices, since" in done.stderr
    assert (tmp_path / "out").read_bytes() == b"kept"


def test_a_wrong_device_is_a_wrong_call():
    done = run("run", "--device", "fastest")
    assert done.returncode == 2 and b"--device: 'fastest' is neither" in done.stderr


def test_auto_all_and_each_listed_uuid_run(backend):
    listing = run("devices").stdout.decode()
    uuids = re.findall(r"uuid: +(\S+)", listing) if backend == "cuda" else []
    assert uuids or backend == "cpu", listing
    for device in ["auto", "all", *uuids[:1]]:
        done = run("run", "--backend", backend, "--device", device, text=b"a\nb\n")
        assert (done.returncode, done.stdout) == (0, b"a\nb\n"), done.stderr


def test_with_every_gpu_hidden_the_list_says_why(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = run("devices")
    assert done.returncode == 0
    assert re.match(rb"No GPU: \w.*\n.*\nCUDA_VISIBLE_DEVICES is ''", done.stdout), done.stdout
