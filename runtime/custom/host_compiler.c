/* Compiles a stage with the system's C compiler: $CC, or cc. */
#include "build.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_COMPILER_WORDS 16

static const char *const flags[] = {
    "-std=gnu11",
#if defined __SANITIZE_ADDRESS__ || defined __SANITIZE_THREAD__
    "-O0", /* such a build is for tests, whose stages take far longer to compile than to run */
#else
    "-O2",
#endif
    "-fPIC",
    "-shared",
    "-D_GNU_SOURCE",
    "-Werror=implicit-function-declaration",
    "-Werror=return-type",
    "-DMR_STAGE_NAME=\"custom\"",
    "-DMR_STAGE_SYMBOL=mr_stage_module",
#ifdef __SANITIZE_THREAD__ /* or it would not see the order that the stage's loop gives */
    "-fsanitize=thread",
#endif
    "-lm",
};

static int spawn(const char *const *words, int output_fd, pid_t *child)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    int error = posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    error = error ? error : posix_spawn_file_actions_adddup2(&actions, output_fd, STDOUT_FILENO);
    error = error ? error : posix_spawn_file_actions_adddup2(&actions, output_fd, STDERR_FILENO);
    error = error ? error
                  : posix_spawnp(child, words[0], &actions, NULL, (char *const *)words, environ);
    posix_spawn_file_actions_destroy(&actions);
    return error ? mr_fail(MR_EINVAL,
                           "cannot run the C compiler '%s': %s; install one, or compile "
                           "the stage ahead of time",
                           words[0], mr_strerror(error))
                 : 0;
}

/* Keeps the start of what the compiler says, which is where the first error is. */
static void read_log(int fd, char *log, size_t capacity)
{
    size_t size = 0;
    for (ssize_t got = 1; got > 0 || (got < 0 && errno == EINTR);) {
        char rest[512];
        bool is_full = size + 1 == capacity;
        got = read(fd, is_full ? rest : log + size, is_full ? sizeof rest : capacity - 1 - size);
        size += got > 0 && !is_full ? (size_t)got : 0;
    }
    log[size] = '\0';
}

static int run(const char *const *words, const char *output)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return mr_fail(MR_EIO, "cannot make a pipe: %s", mr_strerror(errno));
    char log[MR_ERROR_BYTES / 2];
    pid_t child;
    int rc = spawn(words, ends[1], &child), status = 0;
    close(ends[1]);
    read_log(ends[0], log, sizeof log);
    close(ends[0]);
    /* An application that ignores SIGCHLD leaves no status, so the output has the last word. */
    while (rc == 0 && waitpid(child, &status, 0) < 0 && errno == EINTR)
        continue;
    if (rc < 0 || (status == 0 && access(output, R_OK) == 0))
        return rc;
    return status == 0 && errno != ENOENT
               ? mr_fail(MR_EIO, "cannot read '%s': %s", output, mr_strerror(errno))
               : mr_fail(MR_EINVAL, "it does not compile:\n%s", log);
}

static int compile(const struct mr_build *build, const char *compiler, const char *output)
{
    const char *words[MAX_COMPILER_WORDS + MR_BUILD_MAX_WORDS + sizeof flags / sizeof *flags + 4];
    char command[PATH_MAX], unit[PATH_MAX], *rest = NULL;
    size_t count = 0;
    snprintf(command, sizeof command, "%s", compiler);
    snprintf(unit, sizeof unit, "%s/kernels/consumer.c", build->root);
    for (char *word = strtok_r(command, " ", &rest); word && count < MAX_COMPILER_WORDS;
         word = strtok_r(NULL, " ", &rest))
        words[count++] = word;
    words[count++] = unit;
    words[count++] = "-o";
    words[count++] = output;
    for (size_t i = 0; i < build->word_count; i++)
        words[count++] = build->words[i];
    for (size_t i = 0; i < sizeof flags / sizeof *flags; i++)
        words[count++] = flags[i];
    words[count] = NULL;
    return run(words, output);
}

int mr_build_for_host(struct mr_build *build, char path[PATH_MAX])
{
    const char *compiler = secure_getenv("CC");
    compiler = compiler && compiler[strspn(compiler, " ")] ? compiler : "cc";
    return mr_build_cached(build, compiler, "so", compile, path);
}
