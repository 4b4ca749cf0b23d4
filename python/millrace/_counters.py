"""Snapshots of a pipeline's counters."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ._native import Handle


@dataclass(frozen=True, slots=True)
class SourceCounters:
    name: str  # its spec, or "writer"
    accepted: int
    refused: int  # too big, malformed or cut off
    dropped: int  # never accepted, for want of space
    lost: int  # those of the dropped that its full= policy did not allow
    read_bytes: int  # of a file as stored; both are 0 where unknown
    total_bytes: int
    overflowed: int = 0  # those of the dropped that the kernel's socket buffer had no space for
    in_stages: int = 0  # messages in its ring now that have no verdict
    in_sinks: int = 0  # and those that have one, but that some sink has not released
    fill: float = 0  # of its ring, from 0 to 1
    losses: int = 0  # times that it lost something, whether or not that could be counted
    peers: int = 0  # connected now
    is_finite: bool = False  # it reads regular files, and so ends by itself
    has_ended: bool = False  # a source from a spec reads no more


@dataclass(frozen=True, slots=True)
class StageCounters:
    name: str  # its first spec
    passed: int
    filtered: int
    failed: int
    resident: bool
    heartbeat_age_ns: int
    updates: int = 0
    refused_updates: int = 0
    left_over: int = 0  # at the end: samples that it took in, and that are in no output
    # Its own, by name. A counter is an int, and a gauge a float.
    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, slots=True)
class SinkCounters:
    name: str  # its spec, or "reader"
    sent: int
    dropped: int
    lost: int  # those of the dropped that its full= policy did not allow
    backlog: int = 0  # finished inputs that it has not released
    takes_dead_letters: bool = False
    losses: int = 0  # times that it lost something, whether or not that could be counted
    peers: int = 0  # connected now


@dataclass(frozen=True, slots=True)
class Loss:
    """One cause of loss."""

    name: str  # a kind and argument, or "the stages"
    count: int  # messages, as far as they could be counted
    times: int  # that it has happened
    text: str  # what happened the first time

    def __str__(self) -> str:
        amount = f"lost {self.count}: " if self.count else ""
        return f"{self.name}: {amount}{self.text}"


@dataclass(frozen=True, slots=True)
class Counters:
    """Once the pipeline has ended, accepted = passed + filtered + dropped + failed."""

    sources: tuple[SourceCounters, ...]  # and writers, in the order opened
    sinks: tuple[SinkCounters, ...]  # and readers
    accepted: int
    passed: int
    filtered: int
    dropped: int
    failed: int
    refused: int  # taken from a source but never accepted
    launches: int
    pinned_bytes: int
    resident: bool  # whether kernels are on the device
    stages: tuple[StageCounters, ...] = ()
    latency_buckets: tuple[int, ...] = ()  # number i counts samples of up to 2**i microseconds
    attached: int = 0  # clients of its shm server now
    losses: tuple[Loss, ...] = ()


def take_losses(handle: Handle) -> tuple[Loss, ...]:
    return tuple(Loss(*row) for row in handle.losses())


def take_counters(handle: Handle) -> Counters:
    whole, sources, sinks, stages, buckets, attached = handle.counters()
    return Counters(
        tuple(SourceCounters(*row) for row in sources),
        tuple(SinkCounters(*row) for row in sinks),
        *(
            *whole,
            tuple(StageCounters(*row) for row in stages),
            buckets,
            attached,
            take_losses(handle),
        ),
    )


def count_decided(now: Counters) -> int:
    """How many inputs the furthest sink or reader has passed."""
    return now.passed + now.filtered + now.dropped + now.failed
