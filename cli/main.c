#include "cli.h"
#include "progress.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

void write_safely(FILE *to, const char *text, size_t size)
{
    const unsigned char *c = (const unsigned char *)text, *end = c + strnlen(text, size);
    for (; c < end; c++) {
        bool is_upper = c[0] == 0xc2 && c[1] >= 0x80 && c[1] < 0xa0; /* a C1 control, in UTF-8 */
        c += is_upper;
        if (is_upper || (*c < ' ' && *c != '\t') || *c == 0x7f)
            fprintf(to, "\\x%02x", *c);
        else
            fputc(*c, to);
    }
}

void say(const char *format, ...)
{
    char text[8192], line[4 * sizeof text] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    FILE *to = fmemopen(line, sizeof line, "w"); /* so that the line leaves in one write */
    for (const char *rest = text; to && *rest;) {
        size_t size = strcspn(rest, "\n");
        write_safely(to, rest, size);
        fputs(rest[size] ? "\n  " : "", to);
        rest += size + (rest[size] != '\0');
    }
    if (to)
        fclose(to);
    flockfile(stderr);
    progress_erase();
    fprintf(stderr, "millrace: %s\n", to ? line : "no memory for a note");
    funlockfile(stderr);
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
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDONLY) < 0)
            _exit(WRONG_CALL);
}

static enum status run_command(int argc, char **argv)
{
    struct request request;
    enum status status = WRONG_CALL;
    if (parse_request(argc, argv, &request)) {
        if (request.wants_help)
            print_help(stdout);
        status = request.wants_help ? CLEAN : run(&request);
    }
    free(request.specs);
    return status;
}

static enum status print_and_free(char *text)
{
    bool is_written = text && fputs(text, stdout) != EOF;
    free(text);
    return is_written ? CLEAN : FAILED;
}

int main(int argc, char **argv)
{
    fill_standard_streams();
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
    return CLEAN;
}
