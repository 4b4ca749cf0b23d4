/* The private side of a stage's metrics and log: what it tells the host besides its results. */
#ifndef MILLRACE_DETAIL_REPORT_H
#define MILLRACE_DETAIL_REPORT_H

#include "../device.h"

#define MR_MAX_METRICS 32
#define MR_UNSET_GAUGE 0x7ff8a5a5a5a5a5a5ULL /* a NaN; gauges are stored XOR this */

#define MR_LOG_BURST 32U
#define MR_LOG_COST_NS 250000000ULL
#define MR_LOG_LINES (2 * MR_LOG_BURST) /* so the host has 8 s to read one */
#define MR_LOG_NUMBERS 4
#define MR_LOG_TEXT_WORDS 25

enum mr_log_type { MR_LOG_SIGNED, MR_LOG_UNSIGNED, MR_LOG_FLOATING };

struct mr_log_number {
    uint64_t bits;
    uint32_t type;
};

/* In device memory. */
struct MR_ALIGNED(128) mr_report_state {
    uint64_t values[MR_MAX_METRICS];
    uint64_t lines, lines_left_out;
    uint64_t log_paid_ns; /* each line moves it on by its cost, and it may be a burst ahead */
};

struct mr_log_line {
    uint64_t number; /* from 1 */
    uint64_t origin; /* 256 * the message's sequence + its source + 1; or 0 */
    uint64_t types;  /* a byte for each number */
    uint64_t numbers[MR_LOG_NUMBERS];
    uint64_t format[MR_LOG_TEXT_WORDS];
};

struct MR_ALIGNED(128) mr_metrics_copy {
    uint64_t values[MR_MAX_METRICS];
    uint64_t lines_left_out, time_ns;
};

/* In mapped memory. */
struct mr_report {
    struct mr_metrics_copy copies[2]; /* one for each side */
    struct mr_log_line lines[MR_LOG_LINES];
};

struct mr_reporter {
    struct mr_report_state *state;
    struct mr_report *report;
};

MR_FN void mr_report_count(struct mr_reporter reporter, uint32_t lane, uint32_t metric,
                           uint64_t amount)
{
    if (lane == 0 && amount)
        mr_fetch_add(&reporter.state->values[metric], amount);
}

MR_FN void mr_report_gauge(struct mr_reporter reporter, uint32_t lane, uint32_t metric,
                           double value)
{
    if (lane == 0)
        mr_store_relaxed(&reporter.state->values[metric], mr_double_bits(value) ^ MR_UNSET_GAUGE);
}

/* ---- The log ---- */

MR_FN struct mr_log_number mr_log_bits(uint64_t bits, uint32_t type)
{
    const struct mr_log_number number = {bits, type};
    return number;
}

/* The last operand of each ?: is never evaluated, and only lends its type. */
#define MR_IS_FLOATING(number) ((1 ? 1 : (number)) / 2 > 0)
#define MR_IS_SIGNED(number) ((1 ? 0 : (number)) - 1 < 1)
#define mr_log_number(number)                                                                      \
    (MR_IS_FLOATING(number) ? mr_log_bits(mr_double_bits((double)(number)), MR_LOG_FLOATING)       \
                            : mr_log_bits((uint64_t)(number),                                      \
                                          MR_IS_SIGNED(number) ? MR_LOG_SIGNED : MR_LOG_UNSIGNED))

MR_FN bool mr_log_can_afford(struct mr_report_state *state)
{
    for (uint64_t now = mr_clock_ns();;) {
        uint64_t paid_ns = mr_load_relaxed(&state->log_paid_ns);
        uint64_t next_ns = mr_max(paid_ns, now) + MR_LOG_COST_NS;
        if (next_ns > now + MR_LOG_BURST * MR_LOG_COST_NS)
            return false;
        if (mr_atomic_swap_if(&state->log_paid_ns, paid_ns, next_ns))
            return true;
    }
}

MR_FN void mr_log_put_format(struct mr_log_line *line, const char *format)
{
    MR_ROLLED
    for (uint32_t i = 0; i < MR_LOG_TEXT_WORDS; i++) {
        uint64_t word = 0;
        for (uint32_t shift = 0; shift < 64 && *format; shift += 8)
            word |= (uint64_t)(uint8_t)*format++ << shift;
        mr_store_relaxed_sys(&line->format[i], word);
    }
}

MR_FN void mr_report_line(struct mr_reporter reporter, uint32_t lane, uint64_t origin,
                          const char *format, struct mr_log_number a, struct mr_log_number b,
                          struct mr_log_number c, struct mr_log_number d)
{
    if (lane != 0)
        return;
    if (!mr_log_can_afford(reporter.state)) {
        mr_fetch_add(&reporter.state->lines_left_out, 1);
        return;
    }
    uint64_t number = mr_fetch_add(&reporter.state->lines, 1);
    struct mr_log_line *line = &reporter.report->lines[number % MR_LOG_LINES];
    mr_store_relaxed_sys(&line->origin, origin);
    mr_store_relaxed_sys(&line->types, a.type | b.type << 8 | c.type << 16 | d.type << 24);
    mr_store_relaxed_sys(&line->numbers[0], a.bits);
    mr_store_relaxed_sys(&line->numbers[1], b.bits);
    mr_store_relaxed_sys(&line->numbers[2], c.bits);
    mr_store_relaxed_sys(&line->numbers[3], d.bits);
    mr_log_put_format(line, format);
    /* [log] Publishes the line. */
    mr_store_release_sys(&line->number, number + 1);
}

#endif
