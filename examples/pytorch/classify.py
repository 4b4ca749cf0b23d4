"""Takes RGB frames from ZeroMQ through a stage into a PyTorch model, and prints each one's class.

The frames stay on the GPU from the stage to the model. Only the classes come back.
"""

import argparse
import contextlib
import sys
from pathlib import Path

import torch

import millrace

STAGE = Path(__file__).with_name("normalise.c")


def make_model() -> torch.nn.Module:
    """Put your own here. This one is untrained, so its ten classes mean nothing."""
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Conv2d(3, 16, kernel_size=3, stride=2, bias=False),
        torch.nn.AdaptiveAvgPool2d(4),
        torch.nn.Flatten(),
        torch.nn.Linear(16 * 4 * 4, 10, bias=False),
    )


def classify(pipeline: millrace.Pipeline, source: str, side: int) -> None:
    model = make_model().to(pipeline.backend).eval()
    pipeline.add_source(source)
    pipeline.add_stage(millrace.spec("custom", STAGE, pixels=side * side))
    batches = pipeline.open_device_reader(torch.float32, (3, side, side), max_messages=32)
    pipeline.start()
    print(f"ready on {pipeline.backend}", file=sys.stderr)
    with torch.inference_mode():
        for batch in batches:
            classes = model(torch.from_dlpack(batch)).argmax(dim=1).tolist()
            for frame, label in zip(batch.sequences, classes, strict=True):
                print(frame, label, flush=True)
            del batch  # or a long run of wrong frames would fill the ring behind it


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="pull:tcp://127.0.0.1:5555,bind")
    parser.add_argument("--side", type=int, default=224, help="of a square frame, in pixels")
    arguments = parser.parse_args()
    try:
        with (
            contextlib.suppress(KeyboardInterrupt),
            millrace.Pipeline(
                backend="cuda" if torch.cuda.is_available() else "cpu",
                errors="skip",  # go on past a wrong frame
            ) as pipeline,
        ):
            classify(pipeline, arguments.source, arguments.side)
    except millrace.Error as error:
        sys.exit(f"classify: {error}")


if __name__ == "__main__":
    main()
