"""Credentials for NATS come from files, and never show."""

import base64
import binascii
import json
import shutil
import ssl
import subprocess
from pathlib import Path

import pytest

import nats_kit
from harness import PORTS, run
from watching import METRICS, get

has_nats, serve = nats_kit.has_nats, nats_kit.serve

SECRET = 'hunter2"\\é'
QUOTED = '"hunter2\\"\\\\é"'


def refusal(*arguments):
    done = run("run", "--backend", "cpu", *arguments)
    assert done.returncode == 2
    assert b"hunter2" not in done.stderr
    return done.stderr.decode()


def openssl(arguments):
    if not shutil.which("openssl"):
        pytest.skip("there is no openssl")
    return subprocess.run(["openssl", *arguments.split()], capture_output=True, check=True).stdout


def check_login(start, server, options):
    server.client.add_stream("scores")
    millrace = start(f"--out {server.sink},{options} {METRICS}")
    pages = get(millrace, "/metrics")[1] + get(millrace, "/status")[1]
    summary = millrace.finish(b"in\n")
    assert "hunter2" not in pages + millrace.notes + json.dumps(summary)
    assert server.client.payloads("scores") == [b"in"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_token_is_read_however_it_was_saved(start, serve, encoding):
    server = serve(f"authorization {{ timeout: 60, token: {QUOTED} }}", auth_token=SECRET)
    Path("token").write_text(f"\r\n{SECRET} \r\n\t\r\n", encoding)
    check_login(start, server, "token_file=token")


def test_a_password_must_be_right_and_bring_the_permissions(start, serve):
    users = f"""authorization {{ timeout: 60, users: [
        {{ user: ann, password: {QUOTED} }}
        {{ user: bob, password: {QUOTED}, permissions: {{ publish: {{ deny: scores }} }} }}
    ] }}"""
    server = serve(users, **{"user": "ann", "pass": SECRET})
    Path("right@1").write_text(SECRET)
    Path("wrong").write_text("hunter2")
    check_login(start, server, "user=ann,password_file=right@1")
    for options in "", ",user=ann,password_file=wrong":
        assert "wants other credentials" in refusal("--out", server.sink + options)
    millrace = start(f"--out {server.sink},user=bob,password_file=right@1")
    assert "Permissions Violation" in millrace.finish(b"in\n", status=1)["error"]


def test_tls_checks_both_sides(start, serve):
    for name in "ours", "other":
        openssl(
            f"req -x509 -newkey ed25519 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem "
            "-addext subjectAltName=IP:127.0.0.1,DNS:localhost"
        )
    context = ssl.create_default_context(cafile="ours.pem")
    context.load_cert_chain("ours.pem", "ours.key")
    files = "cert_file: ours.pem, key_file: ours.key, ca_file: ours.pem"
    server = serve(f"tls {{ {files}, verify: true, timeout: 60 }}", tls=context)
    server.sink = server.sink.replace("127.0.0.1", "localhost")
    identity = "tls_cert=ours.pem,tls_key=ours.key"
    check_login(start, server, f"tls_ca=ours.pem,{identity}")
    assert "TLS failed" in refusal("--out", f"{server.sink},tls_ca=other.pem,{identity}")
    assert "TLS failed" in refusal("--out", f"{server.sink},{identity}")
    assert "the TLS files" in refusal("--out", f"{server.sink},tls_ca=ours.key")


class Key:
    """An NKey: Ed25519, in base 32 with a letter for its role and a checksum."""

    def __init__(self, name, letter):
        self.name, seed, role = name, name.encode().ljust(32, b"."), (ord(letter) - ord("A")) << 3
        Path(name).write_bytes(bytes.fromhex("302e020100300506032b657004220420") + seed)
        public = openssl(f"pkey -inform DER -in {name} -pubout -outform DER")[-32:]
        self.public = self.encode(bytes([role]) + public)
        self.seed = self.encode(bytes([18 << 3 | role >> 5, (role & 31) << 3]) + seed)

    @staticmethod
    def encode(raw):
        checksum = binascii.crc_hqx(raw, 0).to_bytes(2, "little")
        return base64.b32encode(raw + checksum).decode().rstrip("=")

    def issue(self, subject, **claims):
        def encode(raw):
            return base64.urlsafe_b64encode(raw).rstrip(b"=").decode()

        header = {"typ": "JWT", "alg": "ed25519-nkey"}
        body = {"iss": self.public, "sub": subject.public, "nats": {"version": 2, **claims}}
        text = ".".join(encode(json.dumps(each).encode()) for each in (header, body))
        Path("text").write_text(text)
        signature = openssl(f"pkeyutl -sign -rawin -keyform DER -inkey {self.name} -in text")
        return f"{text}.{encode(signature)}"


def test_a_creds_file_proves_its_user(start, serve):
    operator, system = Key("operator", "O"), Key("system", "A")
    account, user = Key("account", "A"), Key("user", "U")
    free = {"subs": -1, "data": -1, "payload": -1}
    limits = {**free, "conn": -1, "mem_storage": -1, "disk_storage": -1, "wildcards": True}
    settings = f"""
        operator: {operator.issue(operator, type="operator")}
        system_account: {system.public}
        authorization {{ timeout: 60 }}
        resolver: MEMORY
        resolver_preload {{
            {system.public}: {operator.issue(system, type="account")}
            {account.public}: {operator.issue(account, type="account", limits=limits)}
        }}"""
    server = serve(settings, jwt=account.issue(user, type="user", bearer_token=True, **free))
    lines = [
        "-----BEGIN NATS USER JWT-----",
        account.issue(user, type="user", **free),
        "------END NATS USER JWT------",
        "-----BEGIN USER NKEY SEED-----",
        user.seed,
        "------END USER NKEY SEED------",
    ]
    Path("user.creds").write_text("\r\n".join(lines) + "\r\n", "utf-8-sig")
    check_login(start, server, "creds=user.creds")
    Path("other.creds").write_text("\n".join(lines).replace(user.seed, account.seed) + "\n")
    assert "wants other credentials" in refusal("--out", f"{server.sink},creds=other.creds")
    Path("broken.creds").write_text("\n".join(lines).replace(user.seed, "hunter2") + "\n")
    assert "cannot connect" in refusal("--out", f"{server.sink},creds=broken.creds")


@pytest.mark.parametrize(
    ("flag", "spec", "words"),
    [
        ("--out", "jetstream:nats://ann:hunter2@HOST", "must not hold credentials"),
        ("--in", "jetstream:nats://ann:hunter2,a=b@HOST", "needs stream="),
        ("--out", "jetstream:nats://ann:hunter2,a=b@HOST", "must not hold credentials"),
        ("--out", "jetstream:hunter2@HOST", "must not hold credentials"),
        ("--out", "jetstream:nats://HOST?token=hunter2", "must not hold credentials"),
        ("--stage", "nats://hunter2@HOST", "must not hold credentials"),
        ("--out", "jetstream:nats://HOST,token=hunter2", "unknown option 'token'"),
        ("--out", "jetstream:nats://HOST,token_file=hunter2", "must name a file"),
        ("--out", "jetstream:nats://HOST,creds=hunter2", "must name a file"),
    ],
)
def test_a_secret_in_a_spec_is_refused_and_not_shown(has_nats, flag, spec, words):
    assert words in refusal(flag, spec.replace("HOST", f"127.0.0.1:{next(PORTS)}") + ",subject=s")
