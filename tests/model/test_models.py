"""Has Spin search each model whole: it must be sound as written, and fail for each planted bug."""

import functools
import re
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
DEADLOCK, LIVELOCK = "invalid end state", "acceptance cycle"

SETTINGS = {
    "lane": ["ECHOES", "ONWARD"],
    "handover": ["ANY_ORDER", "ONE_BLOCK"],
    "residency": ["ANY_ORDER", "ONE_KERNEL", "BLOCKING", "HALT"],
    "parking": ["STREAM", "HALT"],
    "sleeping": ["STREAM", "DRAIN", "ABORT"],
}

# What the search finds first: a broken promise, a deadlock or a livelock.
BUGS = {
    "lane": {
        "LAP_WRAPS_TO_ZERO": "right_content",
        "BELL_KEEPS_STALE_WORD": "right_content",
        "ECHO_KEEPS_STALE_WORD": "right_content",
        "ECHO_BEFORE_BELL": "taken_once",
        "ECHO_SOMETIMES_SKIPPED": "right_content",
        "VIGIL_TAKES_ANY_OTHER_LAP": "taken_once",
        "VIGIL_TRUSTS_HEAD": "right_content",
        "LAP_READ_BEFORE_TURN": "taken_once",
        "LOOK_BEGINS_IN_VIGIL": "taken_once",
        "PRODUCER_TRUSTS_HEAD": "right_content",
        "TAKE_COUNTS_ALL_OF_HEAD": "right_content",
        "RING_OVERFILLED": "right_content",
        "EXPRESS_BEFORE_RELEASE": "right_content",
        "FORWARD_SKIPS_UNUSED_WORD": "right_content",
        "CONSUMER_TRUSTS_HEAD": "right_content",
        "LISTENER_TRUSTS_HEAD": "right_content",
        "READER_TRUSTS_HEAD": "right_content",
        "CUT_PASSES_TORN_EXPRESS": "right_content",
        "SPILL_COUNTS_A_LAP": DEADLOCK,
        "ANNOUNCE_FORGETS_LAP": DEADLOCK,
    },
    "handover": {
        "BATON_NOT_AWAITED": "one_leader",
        "LEDGER_NOT_SAVED": DEADLOCK,
        "TAKE_NOT_EXCLUSIVE": "run_once",
        "PROGRESS_NOT_SAVED": "run_once",
        "RETIRED_WHEN_TAKEN": "announced_in_order",
        "SLOT_REUSED_EARLY": DEADLOCK,
        "TICKETS_NOT_RESET": DEADLOCK,
        "TICKET_DROPPED_ON_YIELD": DEADLOCK,
        "WORKERS_NOT_DISMISSED": DEADLOCK,
        "LEADER_NEVER_HELPS": DEADLOCK,
    },
    "residency": {
        "NEVER_GIVES_WAY": DEADLOCK,
        "LEAVES_WITH_NOTHING_DONE": LIVELOCK,
        "RECALL_COVERS_NEXT_LAUNCH": LIVELOCK,
    },
    "parking": {
        "PARKS_WITHOUT_FENCE": DEADLOCK,
        "PARKS_WITHOUT_LAST_LOOK": DEADLOCK,
        "KEEPER_ARMS_AFTER_LOOKING": DEADLOCK,
        "ROUSE_BEFORE_ACCEPT": DEADLOCK,
    },
    "sleeping": {
        "READER_ARMS_WITHOUT_FENCE": DEADLOCK,
        "WRITER_ARMS_WITHOUT_FENCE": DEADLOCK,
        "STEWARD_ARMS_WITHOUT_FENCE": DEADLOCK,
        "RELEASE_WITHOUT_FENCE": DEADLOCK,
        "READER_TELLS_NO_STEWARD": DEADLOCK,
        "COMMIT_IGNORES_SLEEPERS": DEADLOCK,
        "COMMIT_IGNORES_CLOSE": "all_accounted",
        "DRAIN_ENDS_EARLY": "drain_drops_none",
        "CLOSE_WAKES_NO_WRITER": DEADLOCK,
        "SEAL_WITHOUT_FENCE": DEADLOCK,
    },
}


def source(model):
    return (HERE / f"{model}.pml").read_text()


def variants(model):
    """The first names that the model defines, which count up from 1."""
    numbers = {}
    for name, number in re.findall(r"^#define (\w+) +(\d+)", source(model), re.M):
        if int(number) != len(numbers) + 1:
            break
        numbers[name] = number
    return numbers


def has_livelock_label(model):
    return bool(re.search(r"^accept:", source(model), re.M))


@pytest.fixture(scope="session")
def search(tmp_path_factory):
    @functools.cache
    def verifier(model):
        folder = tmp_path_factory.mktemp(model)
        for path in [HERE / f"{model}.pml", *HERE.glob("*.inc")]:
            shutil.copy(path, folder)
        subprocess.run(["spin", "-a", f"{model}.pml"], cwd=folder, check=True)
        kind = "-DNOFAIR" if has_livelock_label(model) else "-DSAFETY"
        words = ["cc", "-O1", "-w", "-DNOREDUCE", kind, "-o", "pan", "pan.c"]
        subprocess.run(words, cwd=folder, check=True)
        return folder / "pan"

    def search(model, variant, for_livelocks):
        """Gives the first fault, or None. A search for livelocks is blind to deadlocks."""
        pan = verifier(model)
        table = "-w22" if variant in SETTINGS[model] else "-w18"  # a bug's search ends early
        words = [pan, "-n", "-m100000", table, *(["-a"] if for_livelocks else [])]
        environment = {"VARIANT": variants(model)[variant]}
        report = subprocess.check_output(words, cwd=pan.parent, env=environment, text=True)
        if fault := re.search(r"^pan:1: (.*)", report, re.M):
            return fault[1]
        assert "errors: 0" in report, report
        assert "too small" not in report and "not completed" not in report, report
        return None

    return search


@pytest.mark.parametrize(("model", "setting"), [(m, s) for m in SETTINGS for s in SETTINGS[m]])
def test_the_protocol_is_sound(search, model, setting):
    assert search(model, setting, for_livelocks=False) is None
    if has_livelock_label(model):
        assert search(model, setting, for_livelocks=True) is None


@pytest.mark.parametrize(("model", "bug"), [(m, b) for m in BUGS for b in BUGS[m]])
def test_a_planted_bug_is_caught(search, model, bug):
    expected = BUGS[model][bug]
    assert expected in (search(model, bug, for_livelocks=expected == LIVELOCK) or "no fault")


def test_every_variant_of_every_model_is_searched():
    defined = {path.stem: list(variants(path.stem)) for path in HERE.glob("*.pml")}
    assert defined == {model: [*SETTINGS[model], *BUGS[model]] for model in SETTINGS}
