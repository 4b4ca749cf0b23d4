#include "cli.h"

#include <getopt.h>
#include <stdlib.h>
#include <string.h>

enum { SETTING = DEAD_LETTERS + 1, SUMMARY, METRICS, HELP };

static const struct option run_flags[] = {
    {"in", required_argument, NULL, SOURCE},
    {"stage", required_argument, NULL, STAGE},
    {"branch", required_argument, NULL, BRANCH},
    {"tee", no_argument, NULL, TEE},
    {"out", required_argument, NULL, SINK},
    {"serve", required_argument, NULL, SERVER},
    {"dead-letter", required_argument, NULL, DEAD_LETTERS},
    {"backend", required_argument, NULL, SETTING},
    {"device", required_argument, NULL, SETTING},
    {"attach", required_argument, NULL, SETTING},
    {"summary", required_argument, NULL, SUMMARY},
    {"metrics", required_argument, NULL, METRICS},
    {"lease", required_argument, NULL, SETTING},
    {"idle", required_argument, NULL, SETTING},
    {"stop-timeout", required_argument, NULL, SETTING},
    {"max-message", required_argument, NULL, SETTING},
    {"memory", required_argument, NULL, SETTING},
    {"ring", required_argument, NULL, SETTING},
    {"blocks", required_argument, NULL, SETTING},
    {"cpus", required_argument, NULL, SETTING},
    {"cpu-width", required_argument, NULL, SETTING},
    {"help", no_argument, NULL, HELP},
    {NULL, 0, NULL, 0},
};

static const struct option check_flags[] = {
    {"in", required_argument, NULL, SOURCE},
    {"stage", required_argument, NULL, STAGE},
    {"branch", required_argument, NULL, BRANCH},
    {"tee", no_argument, NULL, TEE},
    {"cpu-width", required_argument, NULL, SETTING},
    {"blocks", required_argument, NULL, SETTING},
    {"stop-timeout", required_argument, NULL, SETTING},
    {"max-message", required_argument, NULL, SETTING},
    {"help", no_argument, NULL, HELP},
    {NULL, 0, NULL, 0},
};

static void name_unknown_flag(const struct option *flags, const char *word)
{
    char choices[512] = "";
    for (const struct option *flag = flags; flag->name; flag++) {
        size_t used = strlen(choices);
        snprintf(choices + used, sizeof choices - used, "%s--%s", used ? ", " : "", flag->name);
    }
    say("unknown flag '%s'; the flags are %s", word, choices);
}

static bool take_flag(struct request *request, const struct option *flags, int code,
                      const char *name, const char *word)
{
    switch (code) {
    case SOURCE:
    case STAGE:
    case BRANCH:
    case SERVER:
    case DEAD_LETTERS:
    case SINK: request->specs[request->spec_count++] = (struct spec){code, optarg}; return true;
    case TEE: request->specs[request->spec_count++] = (struct spec){TEE, ""}; return true;
    case SUMMARY: request->summary_path = optarg; return true;
    case METRICS: request->metrics_address = optarg; return true;
    case 'h':
    case HELP: request->wants_help = true; return true;
    case SETTING:
        if (mr_options_set(&request->options, name, optarg) == 0)
            return true;
        say("--%s", mr_last_error());
        return false;
    case ':': say("%s needs a value", word); return false;
    default: name_unknown_flag(flags, word); return false;
    }
}

/* The library hides a pasted key in an endpoint's spec. Anywhere else, an error would show it. */
static bool has_stray_key(int argc, char **argv)
{
    for (int i = 1; i < argc; i++) {
        const char *key = strstr(argv[i], "curve_key=");
        const char *flag = strncmp(argv[i], "--", 2) == 0 ? argv[i] : argv[i - 1];
        bool is_endpoint = !strncmp(flag, "--in", 4) || !strncmp(flag, "--out", 5) ||
                           !strncmp(flag, "--serve", 7) || !strncmp(flag, "--dead-letter", 13);
        if (key && (!is_endpoint || key == argv[i] || key[-1] != ','))
            return true;
    }
    return false;
}

/* Likewise a password or a token in a NATS URL. An @ in an option's value is part of a path. */
static bool has_credentials_in_url(int argc, char **argv)
{
    for (int i = 1; i < argc; i++) {
        const char *url = strstr(argv[i], "nats://");
        if (!url)
            url = strstr(argv[i], "tls://");
        if (url && url[strcspn(url, "@,")] == '@')
            return true;
        for (const char *comma = url; comma && (comma = strchr(comma + 1, ','));)
            if (comma[1 + strcspn(comma + 1, "@,=")] == '@')
                return true;
    }
    return false;
}

static void default_to_standard_stream(struct request *request, enum role role)
{
    for (size_t i = 0; i < request->spec_count; i++)
        if (request->specs[i].role == role || request->specs[i].role == SERVER)
            return;
    /* First, so that it belongs to no branch. */
    memmove(request->specs + 1, request->specs, request->spec_count++ * sizeof *request->specs);
    request->specs[0] = (struct spec){role, "-"};
}

bool parse_request(int argc, char **argv, struct request *request)
{
    /* The command owns its process, so no other CUDA code waits for its kernels. */
    *request = (struct request){
        .options = {.struct_size = sizeof request->options, .lease_us = MR_OFF},
        .specs = calloc((size_t)argc + 2, sizeof *request->specs),
    };
    if (!request->specs) {
        say("no memory");
        return false;
    }
    if (has_stray_key(argc, argv)) {
        say("curve_key= must follow a comma, in the spec of an --in, --out or --serve");
        return false;
    }
    if (has_credentials_in_url(argc, argv)) {
        say("a URL must not hold credentials; put them in a file, and name it with creds=, "
            "token_file=, or user= and password_file=");
        return false;
    }
    const struct option *flags = strcmp(argv[0], "check") == 0 ? check_flags : run_flags;
    for (;;) {
        int index = 0, word = optind, code = getopt_long(argc, argv, "+:h", flags, &index);
        if (code == -1)
            break;
        if (!take_flag(request, flags, code, flags[index].name, argv[word]))
            return false;
    }
    if (optind < argc) {
        say("'%s' is not a flag; put --in, --stage or --out before a spec", argv[optind]);
        return false;
    }
    default_to_standard_stream(request, SOURCE);
    default_to_standard_stream(request, SINK);
    return true;
}
