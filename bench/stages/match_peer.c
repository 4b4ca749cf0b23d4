/* match beside Hyperscan, in the quicker of two forms. */
#include "match_logs.h"

#include <hs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct cursor {
    const uint32_t *starts;
    bool *kept;
    uint32_t line;
};

static hs_database_t *compile(const struct logs *logs)
{
    static const char *literals[LITERAL_COUNT];
    static size_t sizes[LITERAL_COUNT];
    static unsigned ids[LITERAL_COUNT];
    for (unsigned i = 0; i < LITERAL_COUNT; i++) {
        literals[i] = logs->literals[i];
        sizes[i] = strlen(literals[i]);
        ids[i] = i;
    }
    hs_platform_info_t host;
    hs_database_t *database;
    hs_compile_error_t *error;
    if (hs_populate_platform(&host) != HS_SUCCESS)
        die("Hyperscan does not know this processor");
    if (hs_compile_lit_multi(literals, NULL, ids, sizes, LITERAL_COUNT, HS_MODE_BLOCK, &host,
                             &database, &error) != HS_SUCCESS)
        die("Hyperscan: %s", error->message);
    return database;
}

static void *scratch_make(const struct peer *peer)
{
    hs_scratch_t *scratch = NULL;
    if (hs_alloc_scratch(peer->tables, &scratch) != HS_SUCCESS)
        die("Hyperscan cannot make its scratch space");
    return scratch;
}

static void scratch_free(void *scratch)
{
    hs_free_scratch(scratch);
}

static int keep_and_stop(unsigned id, unsigned long long from, unsigned long long to,
                         unsigned flags, void *kept)
{
    (void)id, (void)from, (void)to, (void)flags;
    *(bool *)kept = true;
    return 1;
}

static void lap_by_line(const struct peer *peer, void *scratch, bool *kept)
{
    const struct corpus *lines = peer->corpus;
    for (uint32_t i = 0; i < LAP; i++)
        hs_scan(peer->tables, lines->bytes + lines->starts[i], corpus_size(lines, i), 0, scratch,
                keep_and_stop, &kept[i]);
}

/* Matches come in the order of their ends. */
static int keep_its_line(unsigned id, unsigned long long from, unsigned long long to,
                         unsigned flags, void *context)
{
    (void)id, (void)from, (void)flags;
    struct cursor *cursor = context;
    while (cursor->starts[cursor->line + 1] < to)
        cursor->line++;
    cursor->kept[cursor->line] = true;
    return 0;
}

static void lap_at_once(const struct peer *peer, void *scratch, bool *kept)
{
    const struct corpus *lines = peer->corpus;
    struct cursor cursor = {lines->starts, kept, 0};
    hs_scan(peer->tables, lines->bytes, lines->starts[LAP], 0, scratch, keep_its_line, &cursor);
}

static struct peer quicker_form(const struct logs *logs, const hs_database_t *database)
{
    struct peer by_line = {&logs->lines, database, scratch_make, scratch_free, lap_by_line};
    struct peer at_once = {&logs->lines, database, scratch_make, scratch_free, lap_at_once};
    double by_line_rate = record("hyperscan_by_line_mmsg_per_s", 1e3 * peer_rate(&by_line, 1));
    double at_once_rate = record("hyperscan_at_once_mmsg_per_s", 1e3 * peer_rate(&at_once, 1));
    return by_line_rate > at_once_rate ? by_line : at_once;
}

static FILE *literals_file(const struct logs *logs)
{
    FILE *file = tmpfile();
    for (size_t i = 0; file && i < LITERAL_COUNT; i++)
        fprintf(file, "%s\n", logs->literals[i]);
    if (!file || fflush(file) != 0)
        die("cannot write the literals to a temporary file");
    return file;
}

void contest_match(void)
{
    char spec[64];
    struct logs *logs = logs_make();
    FILE *file = literals_file(logs);
    snprintf(spec, sizeof spec, "match:/proc/self/fd/%d", fileno(file));
    hs_database_t *database = compile(logs);
    struct peer peer = quicker_form(logs, database);
    struct contest_rates rates = contest_run(&(struct contest){"match", spec, &peer, NULL});
    double line_bytes = record("match_line_bytes", (double)logs->lines.starts[LAP] / LAP - 1);
    record("match_millrace_gb_per_s", line_bytes * rates.millrace);
    headline("match_over_hyperscan_core", rates.millrace / rates.one_core);
    headline("match_over_all_cores", rates.millrace / rates.all_cores);
    hs_free_database(database);
    fclose(file);
    logs_free(logs);
}
