#include "options.h"

#include <inttypes.h>
#include <stdio.h>

#define BURST 100
#define COST_NS (100 * MR_MS)

static bool can_afford(struct mr_log_budget *budget)
{
    uint64_t now = mr_clock_ns(), paid_ns = budget->paid_ns;
    while (paid_ns < now + BURST * COST_NS)
        if (atomic_compare_exchange_weak(&budget->paid_ns, &paid_ns,
                                         mr_max(paid_ns, now) + COST_NS))
            return true;
    budget->left_out++;
    return false;
}

static void write_note(const struct mr_log *log, const char *format, va_list arguments)
{
    char note[MR_ERROR_BYTES];
    vsnprintf(note, sizeof note, format, arguments);
    log->write(log->context, note);
}

void mr_note(const struct mr_settings *settings, const char *format, ...)
{
    if (!settings->log.write || !can_afford(settings->log.budget))
        return;
    va_list arguments;
    va_start(arguments, format);
    write_note(&settings->log, format, arguments);
    va_end(arguments);
}

void mr_note_always(const struct mr_settings *settings, const char *format, ...)
{
    if (!settings->log.write)
        return;
    va_list arguments;
    va_start(arguments, format);
    write_note(&settings->log, format, arguments);
    va_end(arguments);
}

void mr_log_catch_up(const struct mr_settings *settings)
{
    uint64_t count = atomic_exchange(&settings->log.budget->left_out, 0);
    if (count)
        mr_note_always(settings, "left out %" PRIu64 " notes, which came too fast", count);
}
