#include "cli.h"
#include "progress.h"
#include "status.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define SHOWN_BYTES sizeof "\\x00"

/* Spells the character at `c` in `out`, and returns the next one. */
static const char *spell(const char *c, char out[SHOWN_BYTES])
{
    const unsigned char *byte = (const unsigned char *)c;
    bool is_upper = byte[0] == 0xc2 && byte[1] >= 0x80 && byte[1] < 0xa0; /* C1, in UTF-8 */
    byte += is_upper;
    if (is_upper || (*byte < ' ' && *byte != '\t') || *byte == 0x7f) {
        snprintf(out, SHOWN_BYTES, "\\x%02x", *byte);
    } else {
        out[0] = *c;
        out[1] = '\0';
    }
    return (const char *)byte + 1;
}

void write_safely(FILE *to, const char *text, size_t size)
{
    for (const char *end = text + strnlen(text, size); text < end;) {
        char shown[SHOWN_BYTES];
        text = spell(text, shown);
        fputs(shown, to);
    }
}

/* It allocates nothing, since the note may be that there is no memory. */
void say(const char *format, ...)
{
    char text[8192], line[SHOWN_BYTES * sizeof text], *end = line;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    *line = '\0';
    for (const char *c = text; *c; end += strlen(end)) {
        if (*c == '\n') {
            memcpy(end, "\n  ", sizeof "\n  ");
            c++;
        } else {
            c = spell(c, end);
        }
    }
    flockfile(stderr);
    progress_erase();
    fprintf(stderr, "millrace: %s\n", line);
    funlockfile(stderr);
}

enum status flush_output(void)
{
    if (fflush(stdout) == 0 && !ferror(stdout))
        return CLEAN;
    say("cannot write to standard output: %s", strerror(errno));
    return FAILED;
}

double clock_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* A closed standard stream's number would go to the next descriptor that is opened. */
static void fill_standard_streams(void)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && errno == EBADF && open("/dev/null", O_RDONLY) < 0) {
            say("a standard stream is closed, and /dev/null cannot be opened: %s", strerror(errno));
            _exit(WRONG_CALL);
        }
}

static enum status run_command(int argc, char **argv)
{
    struct request request;
    enum status status = WRONG_CALL;
    if (parse_request(argc, argv, &request)) {
        if (request.wants_help)
            print_help(stdout);
        status = request.wants_help ? flush_output() : run(&request);
    }
    free(request.specs);
    return status;
}

static enum status print_and_free(char *text)
{
    if (!text) {
        say("no memory");
        return FAILED;
    }
    fputs(text, stdout);
    free(text);
    return flush_output();
}

int main(int argc, char **argv)
{
    fill_standard_streams();
    watch_json_memory();
    if (argc < 2) {
        print_help(stderr);
        return WRONG_CALL;
    }
    const char *command = argv[1];
    if (strcmp(command, "run") == 0)
        return run_command(argc - 1, argv + 1);
    if (strcmp(command, "top") == 0)
        return top(argc - 1, argv + 1);
    if (strcmp(command, "list") == 0)
        return print_and_free(mr_describe_kinds());
    if (strcmp(command, "devices") == 0)
        return print_and_free(mr_describe_devices());
    if (strcmp(command, "--version") == 0) {
        printf("millrace %s\n", mr_version());
    } else if (!strcmp(command, "--help") || !strcmp(command, "-h") || !strcmp(command, "help")) {
        print_help(stdout);
    } else {
        say("unknown command '%s'; the choices are run, top, list, devices, --help, --version",
            command);
        return WRONG_CALL;
    }
    return flush_output();
}
