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
run in resident GPU kernels, to its sinks and readers. This page lists the calls
by their purpose. The header describes each one: who owns what, whether it
blocks, and which threads may call it.

Making and freeing a pipeline
	*mr_options_set*(), *mr_pipeline_create*(), *mr_pipeline_destroy*()

Adding sources, stages and sinks, as *millrace-spec*(7) names them
	*mr_source_open*(), *mr_stage_add*(), *mr_sink_open*(), *mr_serve_open*(),
	*mr_dead_letter_open*(), *mr_branch_add*(), *mr_tee_add*(),
	*mr_stage_register*()

Starting and stopping
	*mr_pipeline_start*(), *mr_pipeline_stop*(), *mr_pipeline_wait*(),
	*mr_pipeline_pause*(), *mr_pipeline_resume*(), *mr_pipeline_cancel*(),
	*mr_catch_crash*()

Rereading a stage's files, and reopening the output files
	*mr_stage_update*(), *mr_pipeline_reopen*()

Writing messages
	*mr_writer_open*(), *mr_writer_set_format*(), *mr_writer_element*(),
	*mr_writer_element_is_guess*(), *mr_writer_check_shape*(),
	*mr_writer_register*(),
	*mr_writer_send*(), *mr_writer_write*(), *mr_writer_reserve*(),
	*mr_writer_commit*(), *mr_writer_commit_filled*(), *mr_writer_fd*(),
	*mr_writer_close*()

Reading results
	*mr_reader_open*(), *mr_reader_format*(), *mr_reader_borrow*(),
	*mr_reader_borrow_batch*(), *mr_reader_release*(),
	*mr_reader_release_after*(), *mr_reader_fd*()

Taking requests from the program's own kernels
	*mr_client_open*(), *mr_client_attach_layout*() through the macro
	mr_client_attach, *mr_client_detach*()

Reading the counters
	*mr_pipeline_counters*(), *mr_source_counters*(), *mr_stage_counters*(),
	*mr_stage_metric*(), *mr_sink_counters*(), *mr_pipeline_latency*(),
	*mr_pipeline_health*(), *mr_pipeline_loss*()

Describing the devices and the library
	*mr_pipeline_backend*(), *mr_pipeline_backend_detail*(),
	*mr_pipeline_device*(), *mr_describe_devices*(), *mr_describe_kinds*(),
	*mr_version*()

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
