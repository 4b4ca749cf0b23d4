/* The listed values and those in the lines come from the same forms, so they share their alphabet,
 * prefixes and suffixes, and most lines nearly match. */
#include "match_logs.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_LINE_BYTES 512
#define PLANTED_IN 160 /* one value in this many is taken from the list */

#define COUNT(array) ((uint32_t)(sizeof(array) / sizeof *(array)))
#define PICK(seed, array) ((array)[draw(seed, COUNT(array))])

/* In a form, %d is a digit, %n a number, %o an octet, %x four hex digits and %w a made-up word.
 * Literal i is of kind i % 10. */
#define FORMS_PER_KIND 4
static const char kinds[] = "AAAHHIIPPU";
static const char *const value_forms[][FORMS_PER_KIND] = {
    ['A'] = {"10.24%d.%o.%o", "1%d%d.%o.%o.%o", "%o.%o.%o.%o", "%o.%o.%o.%o"},
    ['H'] = {"%w%w.com", "www.%w%w.net", "cdn%d.%w-%w.org", "api.%w.%w.io"},
    ['I'] = {"blk_%d%d%d%d%d%d%d%d%d%d%d%d%d%d%d%d%d%d", "%x%x-%x-%x-%x-%x%x%x", "%x%x%x%x%x%x%x%x",
             "req-%x%x"},
    ['P'] = {"/var/www/%w/%w.php", "/home/%w/.cache/%w%n", "/api/v2/%w/%w/%n", "/tmp/%w_%x.sh"},
    ['U'] = {"%w%d%d%d", "%w.%w", "%w_%w", "svc-%w%n"},
};

/* A capital stands for a value: an address, a host, an id, a path or a user. */
static const char *const line_forms[] = {
    "INFO  storage.BlockReceiver: stored %I of %n%d%d bytes from %A:%n on volume %d",
    "INFO  storage.Replicator: asked %A:50010 to copy %I, as it has %d of 3 replicas",
    "WARN  storage.Scanner: the checksum of %I took %n ms, which is over the threshold",
    "INFO  scheduler.TaskRunner: finished task %n.0 in stage %d%d.0 after %n ms (%n/%n)",
    "INFO  scheduler.Memory: released %n.%d KB, and %n.%d MB of the pool are now free",
    "DEBUG http.Pool: connection %n is idle and goes back to the pool; %d%d are open",
    "INFO  http.Access: %A \"GET %P HTTP/1.1\" 200 %n \"https://%H/\" \"Mozilla/5.0 (X11; Linux)\"",
    "INFO  http.Access: %A \"POST %P HTTP/2.0\" 201 %n trace=%I upstream_time=0.%d%d%d",
    "INFO  proxy.Tunnel: CONNECT %H:443 for user %U, sent %n and received %n%d bytes",
    "INFO  dns.Resolver: query %n from %A#%n: %H IN A, answered from the cache",
    "INFO  auth.Session: accepted public key for %U from %A port %n%d",
    "WARN  auth.Session: wrong password for %U; %d attempts are left",
    "INFO  audit.Exec: pid=%n uid=%n exe=\"%P\" result=success session=%n",
    "ERROR app.Worker: job %I gave up after %d tries: timed out while waiting for the lock on %P",
    "INFO  app.Health: all checks passed",
    "INFO  update.Installer: package %w-%w %d.%d%d.%n for amd64 is up to date, so nothing is done",
};

static char *put_word(char *at, uint64_t *seed)
{
    static const char *const onsets[] = {"b", "c", "d", "f", "g", "h", "k",  "l",  "m",  "n",
                                         "p", "r", "s", "t", "v", "w", "st", "tr", "ch", "pl"};
    static const char *const rhymes[] = {"a",  "e",  "i",  "o",  "u",  "a",  "e",  "o",
                                         "an", "er", "in", "or", "el", "us", "et", "ay"};
    for (uint32_t syllables = 2 + (draw(seed, 4) == 0); syllables; syllables--) {
        at = stpcpy(at, PICK(seed, onsets));
        at = stpcpy(at, PICK(seed, rhymes));
    }
    return at;
}

static char *put_field(char *at, uint64_t *seed, char field)
{
    switch (field) {
    case 'd': return at + sprintf(at, "%u", draw(seed, 10));
    case 'n': return at + sprintf(at, "%u", draw(seed, 10000));
    case 'o': return at + sprintf(at, "%u", 1 + draw(seed, 254));
    case 'x': return at + sprintf(at, "%04x", draw(seed, 65536));
    default: return put_word(at, seed);
    }
}

static char *put_value(char *at, uint64_t *seed, char kind)
{
    for (const char *form = PICK(seed, value_forms[(int)kind]); *form; form++)
        if (*form == '%')
            at = put_field(at, seed, *++form);
        else
            *at++ = *form;
    return at;
}

static const char *listed_value(const struct logs *logs, uint64_t *seed, char kind)
{
    for (;;) {
        uint32_t index = draw(seed, LITERAL_COUNT);
        if (kinds[index % (COUNT(kinds) - 1)] == kind)
            return logs->literals[index];
    }
}

static char *put_line(char *at, uint64_t *seed, const struct logs *logs, uint32_t time_ms)
{
    at += sprintf(at, "2024-03-18 14:%02u:%02u.%03u node%02u ", time_ms / 60000 % 60,
                  time_ms / 1000 % 60, time_ms % 1000, draw(seed, 64));
    for (const char *form = PICK(seed, line_forms); *form; form++)
        if (*form != '%')
            *at++ = *form;
        else if (!strchr(kinds, *++form))
            at = put_field(at, seed, *form);
        else if (draw(seed, PLANTED_IN) == 0)
            at = stpcpy(at, listed_value(logs, seed, *form));
        else
            at = put_value(at, seed, *form);
    *at++ = '\n';
    return at;
}

struct logs *logs_make(void)
{
    struct logs *logs = peers_allocate(sizeof *logs);
    struct corpus *lines = &logs->lines;
    uint64_t seed = 1;
    for (uint32_t i = 0; i < LITERAL_COUNT; i++)
        put_value(logs->literals[i], &seed, kinds[i % (COUNT(kinds) - 1)]);
    char *at = lines->bytes = peers_allocate((size_t)LAP * MOST_LINE_BYTES);
    lines->gap = 1;
    for (uint32_t i = 0; i < LAP; i++) {
        at = put_line(at, &seed, logs, 7 * i);
        lines->starts[i + 1] = (uint32_t)(at - lines->bytes);
    }
    return logs;
}

void logs_free(struct logs *logs)
{
    free(logs->lines.bytes);
    free(logs);
}
