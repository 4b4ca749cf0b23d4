/* Reads what a stage tells the host besides its results: its metrics and its log. */
#ifndef MILLRACE_RUNTIME_STAGE_REPORT_H
#define MILLRACE_RUNTIME_STAGE_REPORT_H

#include <runtime/backend/arena.h>
#include <runtime/backend/choice.h>

struct mr_reports {
    struct mr_report *of_devices; /* in mapped memory */
    _Atomic uint32_t count;       /* 0 before the start */
    uint64_t lines_read[MR_MAX_DEVICES];
    uint64_t seen_losses[MR_MAX_METRICS]; /* the control thread's */
};

int mr_reports_make(struct mr_reports *reports, const struct mr_devices *devices,
                    struct mr_arena *arena);

/* Any thread. */
uint64_t mr_reports_count(const struct mr_reports *reports, uint32_t metric);
double mr_reports_gauge(const struct mr_reports *reports, uint32_t metric);

/* Makes a note of each new line, and the last time of how many were left out. One thread. */
void mr_reports_relay_log(struct mr_reports *reports, const char *name,
                          const struct mr_settings *settings, bool is_last_time);

#endif
