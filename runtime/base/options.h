/* A pipeline's options, checked and with the defaults filled in. */
#ifndef MILLRACE_RUNTIME_BASE_OPTIONS_H
#define MILLRACE_RUNTIME_BASE_OPTIONS_H

#include "device_option.h"
#include "log.h"
#include "thread.h"

#define MR_DEFAULT_LEASE_NS (10 * MR_MS)
#define MR_LEAST_RING_BYTES 4096

struct mr_settings {
    enum mr_backend backend;
    struct mr_choice choice;
    uint64_t lease_ns; /* 0: off */
    uint64_t idle_ns;  /* MR_NEVER: off */
    uint64_t stop_timeout_ns;
    uint32_t blocks; /* 0 and MR_ALL are left for the device to settle */
    uint32_t ring_bytes, cpu_width;
    uint64_t max_message_bytes; /* 0 is left for a server to settle */
    const char *attach;         /* the caller's, so valid only while the pipeline is being made */
    uint64_t memory_bytes;      /* 0 is left for the stages' bounds to settle */
    cpu_set_t cpus;
    struct mr_log log;
    void *zmq_context; /* the application's, or NULL */
};

int mr_settings_from(const struct mr_options *options, struct mr_settings *out);

/* Fills a caller's struct that starts with its size, whichever release it was compiled for. */
int mr_fill_sized(void *out, const void *whole, size_t whole_size);

#endif
