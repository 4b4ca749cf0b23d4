/* The help. What it says of each kind of source, stage and sink is the text of millrace-spec(7). */
#include "cli.h"

#include <ctype.h>
#include <string.h>

#define SCREEN_COLUMNS 80

__attribute__((visibility("hidden"))) extern const char mr_spec_page[];
__asm__(".pushsection .rodata\n"
        "mr_spec_page:\n"
        ".incbin \"" MR_SPEC_PAGE "\"\n"
        ".byte 0\n"
        ".popsection");

static const struct group {
    const char *heading, *title, *flag;
} groups[] = {
    {"\n# SOURCES\n", "Sources", "--in"},
    {"\n# STAGES\n", "Stages", "--stage"},
    {"\n# SINKS\n", "Sinks", "--out"},
    {"\n# SERVERS\n", "Servers", "--serve"},
};

#define GROUPS_END (groups + sizeof groups / sizeof *groups)

/* ---- The page ---- */

struct passage {
    const char *start, *end;
};

static struct passage section(const char *heading)
{
    const char *start = strstr(mr_spec_page, heading) + strlen(heading);
    return (struct passage){start, strstr(start, "\n# ")};
}

/* An entry runs from a line that begins with a name in bold, to the next such line. This takes the
 * first from `rest`, or returns false. */
static bool take_entry(struct passage *rest, struct passage *entry)
{
    const char *start = strstr(rest->start, "\n*");
    if (!start || start >= rest->end)
        return false;
    const char *next = strstr(start + 1, "\n*");
    *entry = (struct passage){start + 1, next && next < rest->end ? next : rest->end};
    rest->start = entry->end;
    return true;
}

static int name_bytes(struct passage entry)
{
    return (int)strcspn(entry.start + 1, "*");
}

static bool has_argument(struct passage entry, const char *argument)
{
    return strncmp(entry.start + name_bytes(entry) + 2, argument, strlen(argument)) == 0;
}

/* Leaves out scdoc's marks for bold and italics. An underscore within a word is no mark. */
static void print_passage(struct passage passage)
{
    for (const char *at = passage.start; at < passage.end; at++) {
        if (*at == '\\')
            putchar(*++at);
        else if (*at == '\t')
            fputs("  ", stdout);
        else if (*at != '*' && (*at != '_' || (isalnum(at[-1]) && isalnum(at[1]))))
            putchar(*at);
    }
}

/* ---- Printing ---- */

static void print_kinds(FILE *to, const struct group *group)
{
    int indent = fprintf(to, "  %-8s", group->title), column = indent;
    for (struct passage rest = section(group->heading), entry; take_entry(&rest, &entry);) {
        if (column + name_bytes(entry) + 2 > SCREEN_COLUMNS)
            column = fprintf(to, "\n%*s", indent, "") - 1;
        column += fprintf(to, " %.*s%s", name_bytes(entry), entry.start + 1,
                          has_argument(entry, ":") ? ":" : "");
    }
    fputc('\n', to);
}

void print_help(FILE *to)
{
    fputs("Usage: millrace run [--in SPEC]... [--stage SPEC]... [--out SPEC]... [OPTION]...\n"
          "       millrace check [--in SPEC]... --stage SPEC...   is it fit for a GPU?\n"
          "       millrace top HOST:PORT [--once]     watch a run that has --metrics\n"
          "       millrace help KIND                  one kind's options, and an example\n"
          "       millrace list | devices | --help | --version\n"
          "\n"
          "Streams messages from the sources, through the stages on the GPU, to every sink.\n"
          "A SPEC is KIND[:ARGUMENT][,option[=value]]..., and these are the kinds:\n"
          "\n",
          to);
    for (const struct group *group = groups; group < GROUPS_END; group++)
        print_kinds(to, group);
    fputs("\n"
          "The pipeline; each may be repeated\n"
          "  --in SPEC                a source; by default, standard input\n"
          "  --stage SPEC             a stage; they run in the order given\n"
          "  --out SPEC               a sink; by default, standard output\n"
          "  --serve SPEC             a server, which is a source and a sink in one\n"
          "  --branch STAGE           begin a branch for the messages that STAGE passes\n"
          "  --tee                    begin a branch that gets every message\n"
          "  --dead-letter SINK       for the messages that fail or are cut off\n"
          "\n"
          "Options\n"
          "  --backend auto|cuda|cpu  auto takes the GPU if there is one\n"
          "  --device WHICH           an index, a UUID, auto, a list, or all\n"
          "  --attach shm:SOCKET_PATH use the stages and the GPU of the run that serves\n"
          "  --summary FILE           write the final counts as JSON\n"
          "  --metrics HOST:PORT      serve /metrics, /healthz and /status over HTTP\n"
          "  --lease TIME|off         the longest life of one launch (off)\n"
          "  --idle TIME|off          quiet time before the kernels leave the GPU (100ms)\n"
          "  --stop-timeout TIME      the deadline of a stop (5s)\n"
          "  --max-message SIZE       refuse larger messages (128MiB)\n"
          "  --memory SIZE            the pool for large messages (512MiB)\n"
          "  --ring SIZE              each source's ring, a power of two (16MiB)\n"
          "  --blocks N|all           blocks for each stage; by default a small share\n"
          "  --cpus LIST              the CPUs for host threads, such as 2,4-7\n"
          "  --cpu-width N            threads in a block of the cpu back end (1)\n"
          "\n"
          "The run ends when every source has. SIGINT or SIGTERM drains it, and a second\n"
          "one aborts. SIGHUP rereads the stages' files, and reopens the output files.\n"
          "Exit status: 0 nothing was lost, 1 a failure or a loss, 2 a wrong call.\n"
          "\n"
          "Examples\n"
          "  millrace run --stage match:patterns.txt < app.log\n"
          "  millrace run --in pcap:day.pcap --stage 'bpf:udp port 53' --out pcap:dns.pcap\n"
          "  millrace run --in pull:tcp://127.0.0.1:5555,bind --stage model:fraud.onnx \\\n"
          "               --out push:tcp://127.0.0.1:5556,bind\n"
          "  millrace check --stage custom:mine.c < sample.log\n",
          to);
}

enum status print_help_on(const char *kind)
{
    size_t size = strcspn(kind, ":,");
    bool is_known = false, is_zeromq = false, is_output_file = false;
    for (const struct group *group = groups; group < GROUPS_END; group++) {
        for (struct passage rest = section(group->heading), entry; take_entry(&rest, &entry);) {
            if ((size_t)name_bytes(entry) != size || strncmp(entry.start + 1, kind, size) != 0)
                continue;
            printf("%s%s ", is_known ? "\n" : "", group->flag);
            print_passage(entry);
            is_known = true;
            is_zeromq |= has_argument(entry, ":_ENDPOINT_");
            is_output_file |= has_argument(entry, ":_PATH_") && strcmp(group->flag, "--out") == 0;
        }
    }
    if (!is_known) {
        say("there is no kind '%.*s'; millrace --help lists them", (int)size, kind);
        return WRONG_CALL;
    }
    if (is_zeromq)
        print_passage(section("\n# ZEROMQ\n"));
    if (is_output_file)
        print_passage(section("\n# OUTPUT FILES\n"));
    print_passage(section("\n# COMMON OPTIONS\n"));
    return flush_output();
}
