#include "cli.h"
#include "progress.h"

#include <ctype.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

void say(const char *format, ...)
{
    char text[8192], line[4 * sizeof text];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    char *end = line;
    for (const char *c = text; *c; c++) {
        if (iscntrl((unsigned char)*c) && *c != '\t')
            end += sprintf(end, *c == '\n' ? "\n  " : "\\x%02x", *c);
        else
            *end++ = *c;
    }
    *end = '\0';
    flockfile(stderr);
    progress_erase();
    fprintf(stderr, "millrace: %s\n", line);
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
