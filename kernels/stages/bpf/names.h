/* Replaces the host names in an expression by their addresses, so that each is looked up once and
 * not once for each link type. Whether a word is such a name depends on what comes before it, so
 * this asks libpcap's own parser. A name that it misses still works, only more slowly. */
#ifndef MILLRACE_STAGES_BPF_NAMES_H
#define MILLRACE_STAGES_BPF_NAMES_H

#include "compile.h"

#include <ctype.h>
#include <netdb.h>

struct names_rewriter {
    struct mr_setup *setup;
    FILE *out;
    bool lacked_memory; /* from then on, no answer of libpcap's can be believed */
};

/* A stream in memory need not remember that a write has failed. */
static void names_put(struct names_rewriter *rewriter, const char *text)
{
    rewriter->lacked_memory |= fputs(text, rewriter->out) == EOF;
}

/* What libpcap says of `before` and `word`, with the open parentheses closed: "" if it compiles. */
static struct filter_outcome names_try(struct names_rewriter *rewriter, const char *before,
                                       const char *word)
{
    struct filter_outcome outcome = {.error = "no memory", .lacked_memory = true};
    size_t depth = 0;
    for (const char *c = before; *c; c++)
        depth += (*c == '(') - (*c == ')' && depth);
    size_t length = strlen(before) + 1 + strlen(word);
    char *text = calloc(length + depth + 1, 1);
    if (text) {
        snprintf(text, length + 1, "%s %s", before, word);
        memset(text + length, ')', depth);
        outcome = filter_compile(text, MR_LINK_ETHERNET, false, false);
        pcap_freecode(&outcome.program);
    }
    free(text);
    rewriter->lacked_memory |= outcome.lacked_memory;
    return outcome;
}

static bool names_fits(struct names_rewriter *rewriter, const char *before, const char *word)
{
    return !*names_try(rewriter, before, word).error;
}

/* Only a name can be an unknown protocol, and only a host is refused a mask in just these words. */
static bool names_is_host(struct names_rewriter *rewriter, const char *before, const char *word)
{
    return strstr(names_try(rewriter, "ether proto", word).error, "unknown") &&
           strcmp(names_try(rewriter, before, "::/64").error,
                  names_try(rewriter, "host", "::/64").error) == 0 &&
           (names_fits(rewriter, before, "0.0.0.1") || names_fits(rewriter, before, "::1"));
}

/* As pcap_nametoaddrinfo() does, but that keeps the reason for a failure to itself. */
static int names_look_up(struct mr_setup *setup, const char *name, struct addrinfo **out)
{
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_protocol = IPPROTO_TCP};
    errno = 0;
    int rc = getaddrinfo(name, NULL, &hints, out);
    if (rc == 0)
        return 0;
    if (rc == EAI_MEMORY || errno == ENOMEM)
        return setup->fail(setup, "no memory to look up the host '%s'", name);
    return setup->fail(setup, "unknown host '%s'", name);
}

/* Writes those of the host's addresses that suit `before`, which may ask for one version of IP. */
static int names_write(struct names_rewriter *rewriter, const char *before, const char *name)
{
    struct mr_setup *setup = rewriter->setup;
    struct addrinfo *addresses = NULL;
    int rc = names_look_up(setup, name, &addresses);
    if (rc != 0)
        return rc;
    size_t count = 0;
    for (const struct addrinfo *each = addresses; each; each = each->ai_next) {
        char address[NI_MAXHOST];
        int failure = getnameinfo(each->ai_addr, each->ai_addrlen, address, sizeof address, NULL, 0,
                                  NI_NUMERICHOST);
        rewriter->lacked_memory |= failure == EAI_MEMORY;
        if (failure)
            continue;
        address[strcspn(address, "%")] = '\0';
        if (!names_fits(rewriter, before, address))
            continue;
        names_put(rewriter, count++ ? " or " : "(");
        names_put(rewriter, address);
    }
    names_put(rewriter, ")");
    freeaddrinfo(addresses);
    return count ? 0 : setup->fail(setup, "unknown host '%s' for that version of IP", name);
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

/* `text` is what has been written so far. */
static int names_copy_word(struct names_rewriter *rewriter, char *const *text,
                           struct mr_bytes bytes)
{
    char *word = strndup((const char *)bytes.data, bytes.size);
    char *before = word && fflush(rewriter->out) == 0 ? strdup(*text) : NULL;
    int rc = 0;
    if (!before)
        rewriter->lacked_memory = true;
    else if (names_is_host(rewriter, before, word) && !rewriter->lacked_memory)
        rc = names_write(rewriter, before, word + (*word == '\\'));
    else
        names_put(rewriter, word);
    free(before);
    free(word);
    return rc;
}

/* The caller frees `text`, even after a failure. */
static int names_resolve(struct mr_setup *setup, struct mr_bytes expression, char **text)
{
    size_t size;
    struct names_rewriter rewriter = {setup, open_memstream(text, &size), false};
    if (!rewriter.out)
        return setup->fail(setup, "no memory for the expression");
    int rc = 0;
    while (rc == 0 && !rewriter.lacked_memory && expression.size) {
        struct mr_bytes word = {expression.data, names_word_length(expression)};
        rc = names_copy_word(&rewriter, text, word);
        expression = (struct mr_bytes){word.data + word.size, expression.size - word.size};
    }
    bool is_whole = fclose(rewriter.out) == 0 && *text && !rewriter.lacked_memory;
    return is_whole ? rc : setup->fail(setup, "no memory for the expression");
}

#endif
