/* Replaces the host names in an expression by their addresses, so that each is looked up once and
 * not once for each link type. Whether a word is such a name depends on what comes before it, so
 * this asks libpcap's own parser. A name that it misses still works, only more slowly. */
#ifndef MILLRACE_STAGES_BPF_NAMES_H
#define MILLRACE_STAGES_BPF_NAMES_H

#include "compile.h"

#include <ctype.h>
#include <netdb.h>
#include <pcap/namedb.h>

/* What libpcap says of `before` and `word`, with the open parentheses closed: "" if it compiles. */
static struct filter_outcome names_try(const char *before, const char *word)
{
    struct filter_outcome outcome = {.error = "no memory"};
    size_t depth = 0;
    for (const char *c = before; *c; c++)
        depth += (*c == '(') - (*c == ')' && depth);
    size_t length = strlen(before) + 1 + strlen(word);
    char *text = calloc(length + depth + 1, 1);
    if (!text)
        return outcome;
    snprintf(text, length + 1, "%s %s", before, word);
    memset(text + length, ')', depth);
    outcome = filter_compile(text, MR_LINK_ETHERNET, false, false);
    pcap_freecode(&outcome.program);
    free(text);
    return outcome;
}

static bool names_fits(const char *before, const char *word)
{
    return !*names_try(before, word).error;
}

/* Only a name can be an unknown protocol, and only a host is refused a mask in just these words. */
static bool names_is_host(const char *before, const char *word)
{
    return strstr(names_try("ether proto", word).error, "unknown") &&
           strcmp(names_try(before, "::/64").error, names_try("host", "::/64").error) == 0 &&
           (names_fits(before, "0.0.0.1") || names_fits(before, "::1"));
}

/* Writes those of the host's addresses that suit `before`, which may ask for one version of IP. */
static int names_write(struct mr_setup *setup, FILE *out, const char *before, const char *name)
{
    struct addrinfo *addresses = pcap_nametoaddrinfo(name);
    size_t count = 0;
    for (const struct addrinfo *each = addresses; each; each = each->ai_next) {
        char address[NI_MAXHOST];
        if (getnameinfo(each->ai_addr, each->ai_addrlen, address, sizeof address, NULL, 0,
                        NI_NUMERICHOST) != 0)
            continue;
        address[strcspn(address, "%")] = '\0';
        if (names_fits(before, address))
            fprintf(out, "%s%s", count++ ? " or " : "(", address);
    }
    fputc(')', out);
    if (addresses)
        freeaddrinfo(addresses);
    return count ? 0
                 : setup->fail(setup, "unknown host '%s'%s", name,
                               addresses ? " for that version of IP" : "");
}

/* The length of the word or number at the start of `text`; otherwise 1. */
static size_t names_word_length(struct mr_bytes text)
{
    size_t length = 0;
    while (length < text.size &&
           (isalnum(text.data[length]) || strchr("-_.:\\", text.data[length])))
        length++;
    return mr_max(length, 1);
}

/* `text` is what has been written to `out`. */
static int names_copy_word(struct mr_setup *setup, FILE *out, char *const *text,
                           struct mr_bytes bytes)
{
    char *word = strndup((const char *)bytes.data, bytes.size);
    char *before = word && fflush(out) == 0 ? strdup(*text) : NULL;
    int rc = before ? 0 : setup->fail(setup, "no memory for the expression");
    if (before && names_is_host(before, word))
        rc = names_write(setup, out, before, word + (*word == '\\'));
    else if (before)
        fputs(word, out);
    free(before);
    free(word);
    return rc;
}

/* The caller frees `text`, even after a failure. */
static int names_resolve(struct mr_setup *setup, struct mr_bytes expression, char **text)
{
    size_t size;
    FILE *out = open_memstream(text, &size);
    if (!out)
        return setup->fail(setup, "no memory for the expression");
    int rc = 0;
    while (rc == 0 && expression.size) {
        struct mr_bytes word = {expression.data, names_word_length(expression)};
        rc = names_copy_word(setup, out, text, word);
        expression = (struct mr_bytes){word.data + word.size, expression.size - word.size};
    }
    return fclose(out) == 0 || rc ? rc : setup->fail(setup, "no memory for the expression");
}

#endif
