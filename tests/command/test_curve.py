"""CURVE and allow-lists, against pyzmq and the certificates that it writes."""

from pathlib import Path
from signal import SIGINT
from types import SimpleNamespace

import pytest
import zmq
import zmq.auth
from zmq.auth.thread import ThreadAuthenticator

from harness import PATIENCE_S, free_endpoints, run

pytestmark = pytest.mark.skipif(not zmq.has("curve"), reason="pyzmq was built without CURVE")

SERVER = "curve_key=server.key_secret,curve_allow=allowed"
CLIENT = "curve_key=allowed/friend.key_secret,curve_server=server.key"
PEERS = {
    "--in pull": zmq.PUSH,
    "--in sub": zmq.XPUB,
    "--out push": zmq.PULL,
    "--out pub": zmq.SUB,
    "--serve router": zmq.REQ,
}


@pytest.fixture
def keys():
    def make(folder, name):
        files = zmq.auth.create_certificates(folder, name, metadata={"name": name})
        public, secret = zmq.auth.load_certificate(files[1])
        return SimpleNamespace(public=public, secret=secret)

    Path("allowed").mkdir()
    make("allowed", "another")
    return SimpleNamespace(
        server=make(".", "server"), friend=make("allowed", "friend"), stranger=make(".", "stranger")
    )


def as_client(keys, own):
    return {
        "curve_serverkey": keys.server.public,
        "curve_publickey": own.public,
        "curve_secretkey": own.secret,
    }


def as_server(keys):
    return {"curve_secretkey": keys.server.secret, "curve_server": True}


def assert_no_key_in(text, keys):
    for pair in vars(keys).values():
        for key in (pair.public.decode(), pair.secret.decode()):
            assert not any(key[at : at + 8] in text for at in range(len(key) - 7))


@pytest.mark.parametrize(
    ("options", "mode"), [(SERVER, ",bind"), (CLIENT, ""), (SERVER, ""), (CLIENT, ",bind")]
)
def test_every_kind_of_socket_is_encrypted(start, peer, keys, options, mode):
    theirs = as_client(keys, keys.friend) if options == SERVER else as_server(keys)
    arguments, sockets = "", []
    for number, (flag, kind) in enumerate(PEERS.items()):
        arguments += f" {flag}:ipc://{number}{mode},{options}"
        arguments += ",subscribers=1" if kind == zmq.SUB else ""
        sockets.append(peer(kind, **{"connect" if mode else "bind": f"ipc://{number}"}, **theirs))
    push, pub, pull, sub, req = sockets
    sub.subscribe(b"")
    millrace = start(arguments)
    assert pub.recv() == b"\1"
    for number, sender in enumerate((push, pub, req)):
        sender.send(b"%d" % number)
        assert sub.recv() == pull.recv() == b"%d" % number
    assert req.recv() == b"2"
    millrace.process.send_signal(SIGINT)
    assert millrace.process.wait(PATIENCE_S) == 0
    assert_no_key_in(millrace.notes + Path("summary.json").read_text(), keys)


def test_an_unlisted_key_is_refused_and_so_is_a_client_with_none(start, peer, keys):
    (inlet,) = free_endpoints(1)
    millrace = start(f"--in pull:{inlet},bind,{SERVER} --out push:ipc://out")
    receiver = peer(zmq.PULL, bind="ipc://out")
    for options in ({}, as_client(keys, keys.stranger)):
        intruder = peer(zmq.PUSH, bind=f"inproc://unused{len(options)}", **options)
        with intruder.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            intruder.connect(inlet)
            intruder.send(b"intruder")
            assert monitor.poll(PATIENCE_S * 1000)
            intruder.disable_monitor()
    millrace.expect("refused a client at 127.0.0.1")
    peer(zmq.PUSH, connect=inlet, **as_client(keys, keys.friend)).send(b"friend")
    assert receiver.recv() == b"friend"
    assert millrace.finish(signal=SIGINT)["accepted"] == 1
    assert_no_key_in(millrace.notes, keys)


def test_an_idle_sink_refuses_an_unlisted_key_too(start, peer, keys):
    millrace = start(f"--out pub:ipc://out,bind,subscribers=1,{SERVER}")
    intruder = peer(zmq.SUB, connect="ipc://out", subscribe=b"", **as_client(keys, keys.stranger))
    millrace.expect("refused a client")
    friend = peer(zmq.SUB, connect="ipc://out", subscribe=b"", **as_client(keys, keys.friend))
    millrace.finish(b"secret\n")
    assert friend.recv() == b"secret" and not intruder.poll(0)


def test_a_client_that_is_refused_says_so_and_counts_nothing_as_sent(start, keys):
    with zmq.Context() as context, context.socket(zmq.PULL) as server:
        guard = ThreadAuthenticator(context)
        guard.start()
        try:
            guard.configure_curve(location="allowed")
            server.curve_secretkey, server.curve_server = keys.server.secret, True
            server.bind("ipc://out")
            start(f"--out push:ipc://out,{CLIENT}").finish(b"friend\n")
            assert server.poll(PATIENCE_S * 1000) and server.recv() == b"friend"
            millrace = start("--out push:ipc://out,curve_server=server.key")
            millrace.feed(b"a made-up key\n")
            millrace.expect("the server has refused this client's key")
            millrace.process.send_signal(SIGINT)
            millrace.expect("draining")
            millrace.process.terminate()
            assert millrace.wait(status=1)["sinks"][0]["sent"] == 0
        finally:
            guard.stop()


def test_a_server_admits_any_key_only_if_told_to_and_says_so(start, peer, keys):
    millrace = start("--serve router:ipc://server,bind,curve_key=server.key_secret,curve_allow=any")
    client = peer(zmq.REQ, connect="ipc://server", **as_client(keys, keys.stranger))
    client.send(b"hello")
    assert client.recv() == b"hello" and "any client" in millrace.notes


@pytest.mark.parametrize(
    ("own", "allowed", "encoding"),
    [
        ("{secret}", "{other}\n{public}", "ascii"),
        ("{secret}\r\n\r\n", "# Staff\r\n  {public}  # Åsa\r\n\r\n", "utf-8-sig"),
        ('"{secret}"\n', "'{public}'\n", "utf-16"),
        (
            '#   ****  By CZMQ  ****\n\nmetadata\n    email = "a@b"\ncurve\n'
            '    public-key = "{other}"\n    secret-key = "{secret}"\n',
            'metadata\ncurve\n    public-key = "{other}"\n' * 2 + 'curve\n\tpublic-key="{public}"',
            "ascii",
        ),
    ],
)
def test_keys_are_read_however_they_were_saved(start, peer, keys, own, allowed, encoding):
    values = {"secret": keys.server.secret, "public": keys.friend.public}
    values = {name: key.decode() for name, key in values.items()}
    for name, text in (("own", own), ("list", allowed)):
        text = text.format(other=keys.server.public.decode(), **values)
        Path(name).write_bytes(text.encode(encoding))
    start("--serve router:ipc://server,bind,curve_key=own,curve_allow=list")
    client = peer(zmq.REQ, connect="ipc://server", **as_client(keys, keys.friend))
    client.send(b"hello")
    assert client.recv() == b"hello"


def test_wrong_keys_are_explained_and_never_shown(keys):
    secret = keys.server.secret.decode()
    Path("short").write_text(f"# A comment\n{secret[:-1]}\n")
    Path("two").write_text(f"{secret}\n{secret}\n")
    Path("empty").mkdir()
    Path("kept").write_text("as it was")
    cases = {
        f"curve_key={secret}": "never the key itself",
        f'curve_key="{secret[:-2]}",curve_key=server.key_secret': "never the key itself",
        f"curve_server={secret},hwm=x": "'x' is not a whole number",
        f"curve_key=server.key_secret,curve_allow={secret}": "curve_allow= names no file",
        f"secretkey={secret}": "unknown option 'secretkey'",
        f"A{secret}": "unknown option '(hidden)'",
        "curve_key=a/long/way/down/to/where/there/is/no/server.key": "server.key': No such file",
        "curve_key": "write curve_key=FILE",
        "curve_key=server.key": "holds no secret key",
        "curve_key=short": "line 2 of 'short'",
        "curve_key=two": "holds 2 keys",
        "curve_key=server.key_secret": "needs curve_allow=",
        "curve_allow=allowed": "needs the server's own curve_key=",
        f"{CLIENT},curve_allow=allowed": "is for a server",
        "curve_key=server.key_secret,curve_allow=empty": "holds no public key",
    }
    for options, words in cases.items():
        source = f"pull:ipc://in,bind,{options}"
        done = run("run", "--backend", "cpu", "--in", source, "--out", "lines:kept")
        assert done.returncode == 2 and words in done.stderr.decode()
        assert_no_key_in(done.stderr.decode(), keys)
    assert Path("kept").read_text() == "as it was" and not Path("in").exists()
