"""Signals, exits and forks, each in an interpreter of its own."""

from pathlib import Path

from kit import run_script

CHATTY = """\
#define MR_STAGE_SETUP
#include <millrace/stage.h>
MR_FN int mr_stage_run(struct mr_call *call) { return mr_input(call).size ? MR_PASS : MR_FILTER; }
#ifndef __CUDACC__
static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    (void)options;
    setup->note(setup, "set up");
    return 0;
}
#endif
"""


def test_ctrl_c_interrupts_every_wait():
    """Each wait is endless, so the signal finds it wherever it has come to."""
    done = run_script("""
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with millrace.Pipeline(backend=BACKEND, ring=4096) as pipeline:
            writer, reader = pipeline.open_writer(), pipeline.open_reader()
            batches = pipeline.open_device_reader()
            pipeline.start()
            pipeline.pause()
            writer.write([b"a"] * 16)
            for wait in [reader.read, batches.read, pipeline.wait, lambda: writer.send(b"b")]:
                timer = threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT])
                try:
                    timer.start()
                    wait()
                except KeyboardInterrupt:
                    print("interrupted")
            pipeline.resume()
            writer.close()
            assert [each.data for each in reader] == [b"a"] * 16
    """)
    assert done.stdout.count("interrupted") == 4


def test_an_exit_with_everything_open_logs_its_notes_and_nothing_else():
    Path("chatty.c").write_text(CHATTY)
    done = run_script("""
        import itertools, threading
        def make_notes():
            while True:
                busy.update_stage(0)

        busy = millrace.Pipeline(backend=BACKEND, ring=4096)
        busy.add_stage("custom:chatty.c")
        writer, reader = busy.open_writer(), busy.open_reader()
        threading.Thread(target=writer.write, args=[itertools.repeat(b"a")], daemon=True).start()
        reader.read()
        threading.Thread(target=all, args=[reader], daemon=True).start()
        threading.Thread(target=make_notes, daemon=True).start()

        idle = millrace.Pipeline(backend=BACKEND, ring=4096)
        batches = idle.open_device_reader()
        idle.open_writer().send(b"a")
        capsule = batches.read().__dlpack__()
    """)
    notes = [line for line in done.stderr.splitlines() if "which came too fast" not in line]
    assert {note.split(": ")[0] for note in notes} == {"custom:chatty.c"}


def test_a_forked_child_gets_an_error_and_harms_nothing():
    done = run_script("""
        import os, sys
        with millrace.Pipeline(backend=BACKEND, ring=4096) as pipeline:
            writer, reader = pipeline.open_writer(), pipeline.open_reader()
            batches = pipeline.open_device_reader()
            writer.write([b"a", b"b"])
            reader.read()
            batch = batches.read()
            if os.fork() == 0:
                calls = [reader.read, batches.read, batch.__dlpack__, pipeline.wait, pipeline.stop]
                for call in [*calls, pipeline.counters, lambda: writer.send(b"child")]:
                    try:
                        call()
                    except millrace.StateError as error:
                        print(error)
                sys.exit()
            assert os.wait()[1] == 0
            writer.send(b"c")
            assert [reader.read().data, reader.read().data] == [b"b", b"c"]
    """)
    assert done.stdout.count("this is a forked child") == 7


def test_a_lone_thread_is_told_why_it_would_wait_for_ever():
    done = run_script("""
        import logging, sys
        millrace._waiting.STALL_S = millrace._waiting.TICK_S = 0.01
        with millrace.Pipeline(backend=BACKEND, ring=4096) as pipeline:
            writer, reader = pipeline.open_writer(), pipeline.open_reader()
            try:
                writer.write([b"a"] * 100)
            except millrace.StateError as error:
                print(error)
            handler = logging.Handler()
            handler.emit = lambda record: (print(record.getMessage()), writer.close())
            logging.getLogger("millrace").addHandler(handler)
            assert len(list(reader)) == writer.accepted == 16
        assert "numpy" not in sys.modules
    """)
    assert "Use Pipeline.map()" in done.stdout and "Call Writer.close()" in done.stdout
