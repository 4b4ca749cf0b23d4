libmillrace(3)

# NAME

libmillrace - the C API of Millrace

# SYNOPSIS

```
#include <millrace/millrace.h>

cc program.c $(pkg-config --cflags --libs millrace)
```

# DESCRIPTION

A pipeline streams messages from its sources and writers, through stages that
run in resident GPU kernels, to its sinks and readers. This page is a guide to
the calls. The header has their declarations, and says who owns what, which
calls block, and which threads may make them.

Set a pipeline up from one thread. Once it has started, each writer and each
reader belongs to one thread at a time. Time-outs are in milliseconds: 0 does
not wait, and *MR_FOREVER* waits without limit. The library never prints, exits
or installs a signal handler.

## Setting up

*mr_options_set*()
	Sets a field of struct mr_options from text, as a flag of *millrace*(1) does.

*mr_pipeline_create*(), *mr_pipeline_destroy*()
	Make an empty pipeline, and free one with its writers and readers.

*mr_source_open*(), *mr_stage_add*(), *mr_sink_open*(), *mr_serve_open*()
	Add what a spec names; see *millrace-spec*(7).

*mr_dead_letter_open*()
	Adds a sink for the messages that fail or are dropped, as they were written.

*mr_branch_add*()
	Begins a branch, for the messages that its test passes.

*mr_tee_add*()
	Begins a branch that gets every message.

*mr_stage_register*()
	Lets specs name a stage that is linked into the program.

*mr_writer_open*(), *mr_reader_open*()
	Add a source that the program feeds, or a sink that it drains.

*mr_writer_set_format*()
	Says what a writer's messages hold: their element type and sample rate, or
	that their tags describe packets. See <millrace/format.h>.

## Running

*mr_pipeline_start*()
	Launches the kernels, and blocks until they have answered.

*mr_stage_update*()
	Gives a stage new options and tables while it streams.

*mr_pipeline_reopen*()
	Has the file sinks open their paths again, after log rotation.

*mr_pipeline_pause*(), *mr_pipeline_resume*()
	Take the kernels off the device and put them back. Nothing is lost.

*mr_pipeline_cancel*()
	Abandons the messages that a stage has not finished, and goes on.

*mr_pipeline_stop*(), *mr_pipeline_wait*()
	Ask for a drain or an abort, and wait until the pipeline has ended. The wait
	returns 0 only if nothing failed and nothing was lost.

*mr_catch_crash*()
	For the program's handler of SIGSEGV and the like. It turns the crash of a stage
	on the cpu back end into a failure of its pipeline.

## Writing

*mr_writer_send*(), *mr_writer_write*()
	Copy in one message, or a burst.

*mr_writer_reserve*(), *mr_writer_commit*(), *mr_writer_commit_filled*()
	Lend space to be filled in place, and accept it.

*mr_writer_register*()
	Has the writer take messages by their addresses in the program's own memory.

*mr_writer_fd*()
	Gives a descriptor to poll for space.

*mr_writer_close*()
	Ends this source.

## Reading

*mr_reader_borrow*(), *mr_reader_release*()
	Lend results in place, and give them all back.

*mr_reader_borrow_batch*()
	Lends outputs of one size as one array.

*mr_reader_release_after*()
	Gives back results on the device once a CUDA stream has done its work.

*mr_reader_format*()
	Tells what the outputs hold, after the start.

*mr_reader_fd*()
	Gives a descriptor to poll for results.

## Clients

The application's own kernel can send requests, with <millrace/client.h>.

*mr_client_open*()
	Adds a mailbox for a kernel's requests.

*mr_client_attach_layout*(), *mr_client_detach*()
	Give the mailbox's device pointer, and say that no kernel uses it now. Call
	the first through the macro mr_client_attach.

## Counters and names

*mr_pipeline_counters*(), *mr_source_counters*(), *mr_stage_counters*(), *mr_stage_metric*(), *mr_sink_counters*()
	Fill a struct whose _struct_size_ the caller has set.

*mr_pipeline_latency*(), *mr_pipeline_health*()
	Do the same with a histogram, and with the state, the bottleneck and the
	cause of a stall.

*mr_pipeline_loss*()
	Does the same with one cause of loss.

*mr_pipeline_backend*(), *mr_pipeline_backend_detail*()
	Name the back end, and the device or the reason.

*mr_pipeline_device*(), *mr_describe_devices*()
	Give the index of one of a pipeline's devices, and describe the visible GPUs.

*mr_describe_kinds*(), *mr_version*()
	Describe the built-in kinds, and give the library's version.

# RETURN VALUE

A call returns zero or a count on success, and a negative error on failure.
*mr_last_error*() then describes the calling thread's failure.

# ERRORS

*MR_EINVAL*
	A wrong argument, spec or file.

*MR_ENOMEM*
	Out of host or GPU memory.

*MR_EAGAIN*
	The time-out passed with nothing done.

*MR_ECLOSED*
	The writer takes no more, or the reader has seen the end of the stream.

*MR_ETOOBIG*
	The message is past a limit. It was refused and counted.

*MR_ESTATE*
	The call is out of order, or was made in a forked child.

*MR_EIO*
	A file, a socket or a system call failed.

*MR_EDEVICE*
	The GPU is missing or has failed, or a stage has crashed.

*MR_EDEADLINE*
	A stop or a pause did not finish by its deadline.

*MR_ELOST*
	The run went to its end, but lost something or cut it short.

# SEE ALSO

*millrace*(1), *millrace-spec*(7)

docs/reference/c-api.md in share/doc/millrace, under the installation's prefix,
has an example.
