"""Images keep their width, and a detector's each come once."""

import numpy as np
import pytest

import test_dectris
from harness import run
from test_dectris import image, v2

receive = test_dectris.receive
IMAGES = np.arange(180, dtype="u2").reshape(3, 6, 10)


def refusal(arguments):
    done = run("run", "--backend", "cpu", *arguments.split())
    assert done.returncode == 2
    return done.stderr.decode()


def test_a_stack_keeps_its_shape_and_a_transposed_table_is_refused(start):
    np.save("in.npy", IMAGES)
    np.save("bins.npy", np.zeros((10, 6), int))
    sinks = "--out npy:out.npy --out npy:flat.npy,rows=off --out record:out.rec"
    start(f"--in npy:in.npy --stage hits:threshold=0,least=1 {sinks}").wait()
    assert np.array_equal(np.load("out.npy"), IMAGES)
    assert np.array_equal(np.load("flat.npy"), IMAGES.ravel())
    for source in ("npy:in.npy", "record:out.rec"):
        complaint = refusal(f"--in {source} --stage hits --stage profile:bins.npy")
        assert "10 pixels wide, and the table of bins 6" in complaint


def test_a_stack_is_appended_only_to_one_of_its_width(start):
    arguments = "--in npy:in.npy --out npy:out.npy,append"
    np.save("in.npy", IMAGES)
    for _ in range(2):
        start(arguments).wait()
    np.save("in.npy", IMAGES.reshape(3, 10, 6))
    assert "its shape does not suit" in refusal(arguments)
    assert np.array_equal(np.load("out.npy"), [*IMAGES, *IMAGES])


@pytest.mark.parametrize(
    ("numbers", "option", "is_reported"),
    [
        ([0, 1, 1, 2], "", True),
        ([0, 1, 1, 2], ",allow_gaps", False),
        ([3, 5, 5, 4], "", True),
        ([3, 2, 4], "", False),
    ],
)
def test_an_image_that_comes_twice_is_a_loss(receive, numbers, option, is_reported):
    messages = [*map(image, numbers), v2("end")]
    millrace, got = receive(messages, option, status=int(is_reported))
    assert len(got) == len(messages)
    assert (f"has image {numbers[1]} twice" in millrace.notes) == is_reported
