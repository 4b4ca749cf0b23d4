/* Compiles a stage with the system's C compiler: $CC, or cc. */
#include "cache.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_COMPILER_WORDS 64
#define LOG_BYTES 65536

static const char *const flags[] = {
    "-std=gnu11",
#if defined __SANITIZE_ADDRESS__ || defined __SANITIZE_THREAD__
    "-O0", /* such a build is for tests, whose stages take far longer to compile than to run */
#else
    "-O2",
#endif
    "-fPIC",
    "-D_GNU_SOURCE",
    "-Wall",
    "-Wno-unknown-pragmas", /* such as unroll, which is for the GPU */
    "-Werror=implicit-function-declaration",
    "-Werror=return-type",
    "-DMR_STAGE_NAME=\"custom\"",
    "-DMR_STAGE_SYMBOL=mr_stage_module",
#ifdef __SANITIZE_THREAD__ /* or it would not see the order that the stage's loop gives */
    "-fsanitize=thread",
#endif
};

#define FLAG_COUNT (sizeof flags / sizeof *flags)

/* -dD keeps the macros, whose built-in ones tell what a flag such as -march=native means here. */
static const char *const to_preprocess[2] = {"-E", "-dD"};
static const char *const to_link[2] = {"-shared", "-lm"};

struct host_compiler {
    struct mr_compiler compiler;
    char command[PATH_MAX]; /* cut into the first words */
    const char
        *words[MAX_COMPILER_WORDS + MR_BUILD_MAX_WORDS + MR_BUILD_MAX_OBJECTS + FLAG_COUNT + 9];
    size_t command_count;
    bool is_for_setup;
    char log[LOG_BYTES]; /* of its latest run */
};

static int spawn(const char *const *words, int output_fd, pid_t *child)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    int error = posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    if (!error)
        error = posix_spawn_file_actions_adddup2(&actions, output_fd, STDOUT_FILENO);
    if (!error)
        error = posix_spawn_file_actions_adddup2(&actions, output_fd, STDERR_FILENO);
    if (!error)
        error = posix_spawnp(child, words[0], &actions, NULL, (char *const *)words, environ);
    posix_spawn_file_actions_destroy(&actions);
    if (!error)
        return 0;
    return mr_fail(MR_EINVAL,
                   "cannot run the C compiler '%s': %s; install one, or compile the stage ahead "
                   "of time",
                   words[0], mr_strerror(error));
}

/* Keeps the start of what the compiler says, which is where the first error is. */
static int read_log(int fd, char log[LOG_BYTES])
{
    *log = '\0';
    for (size_t size = 0;;) {
        char piece[4096];
        ssize_t got = read(fd, piece, sizeof piece);
        if (got == 0)
            return 0;
        if (got < 0 && errno == EINTR)
            continue;
        if (got < 0)
            return mr_fail(MR_EIO, "cannot read from the C compiler: %s", mr_strerror(errno));
        size_t room = LOG_BYTES - 1 - size, kept = (size_t)got < room ? (size_t)got : room;
        memcpy(log + size, piece, kept);
        size += kept;
        log[size] = '\0';
    }
}

/* An application that ignores SIGCHLD leaves no status, and *status is then 0. */
static int run(struct host_compiler *host, int *status)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return mr_fail(MR_EIO, "cannot make a pipe: %s", mr_strerror(errno));
    pid_t child;
    int rc = spawn(host->words, ends[1], &child);
    close(ends[1]);
    if (rc < 0) {
        close(ends[0]);
        return rc;
    }
    rc = read_log(ends[0], host->log);
    close(ends[0]);
    *status = 0;
    while (waitpid(child, status, 0) < 0 && errno == EINTR)
        continue;
    return rc;
}

/* Runs the compiler on the consumer, and reads the file that it makes. */
static int make(struct host_compiler *host, const struct mr_build *build, const char *const mode[2],
                struct mr_contents *out)
{
    char unit[PATH_MAX], draft[MR_DRAFT_BYTES];
    snprintf(unit, sizeof unit, "%s/kernels/consumer.c", build->root);
    mr_build_name_draft(build, draft);
    const char **word = host->words + host->command_count;
    *word++ = unit;
    *word++ = "-o";
    *word++ = draft;
    for (size_t i = 0; i < build->word_count; i++)
        *word++ = build->words[i];
    for (size_t i = 0; i < FLAG_COUNT; i++)
        *word++ = flags[i];
    if (host->is_for_setup)
        *word++ = "-DMR_SETUP_ONLY";
    if (build->is_debug)
        *word++ = "-O0";
    if (build->is_debug && mode == to_link) /* or the key would hold the working directory */
        *word++ = "-g";
    for (size_t i = 0; mode == to_link && i < build->host_objects.count; i++)
        *word++ = build->host_objects.paths[i];
    *word++ = mode[0];
    *word++ = mode[1];
    *word = NULL;

    int status, rc = run(host, &status);
    if (rc == 0 && (status != 0 || (access(draft, F_OK) < 0 && errno == ENOENT)))
        rc = mr_build_reject(build, host->log);
    if (rc == 0)
        rc = mr_file_read(draft, out);
    unlink(draft);
    return rc;
}

static int host_read(struct mr_compiler *self, const struct mr_build *build,
                     struct mr_digest *digest)
{
    struct host_compiler *host = (struct host_compiler *)self;
    struct mr_contents made;
    mr_digest_add(digest, &build->is_debug, sizeof build->is_debug);
    int rc = mr_digest_add_objects(digest, &build->host_objects);
    if (rc < 0)
        return rc;
    rc = make(host, build, to_preprocess, &made);
    if (rc < 0)
        return rc;
    mr_digest_add_text(digest, build, (const char *)made.data, made.size);
    bool embeds_a_file = memmem(made.data, made.size, ".incbin", strlen(".incbin"));
    free(made.data);
    if (!embeds_a_file)
        return 0;

    /* The assembler reads that file, so only the finished code shows what was in it. */
    rc = make(host, build, to_link, &made);
    if (rc < 0)
        return rc;
    mr_digest_add(digest, made.data, made.size);
    free(made.data);
    return 0;
}

static int host_compile(struct mr_compiler *self, const struct mr_build *build,
                        struct mr_compiled *out)
{
    struct host_compiler *host = (struct host_compiler *)self;
    int rc = make(host, build, to_link, &out->sections[MR_SECTION_CODE]);
    if (rc < 0)
        return rc;
    char *log = strdup(host->log);
    if (!log)
        return mr_fail(MR_ENOMEM, "no memory");
    out->sections[MR_SECTION_LOG] = (struct mr_contents){(uint8_t *)log, strlen(log)};
    return 0;
}

static void host_close(struct mr_compiler *self)
{
    free(self);
}

static int split_command(struct host_compiler *host)
{
    const char *command = secure_getenv("CC");
    if (!command || !command[strspn(command, " \t")])
        command = "cc";
    if (snprintf(host->command, sizeof host->command, "%s", command) >= (int)sizeof host->command)
        return mr_fail(MR_EINVAL, "CC is over %zu bytes long", sizeof host->command - 1);
    char *rest = NULL;
    for (char *word = strtok_r(host->command, " \t", &rest); word;
         word = strtok_r(NULL, " \t", &rest)) {
        if (host->command_count == MAX_COMPILER_WORDS)
            return mr_fail(MR_EINVAL, "CC has over %d words", MAX_COMPILER_WORDS);
        host->words[host->command_count++] = word;
    }
    return 0;
}

static int learn_version(struct host_compiler *host)
{
    struct mr_digest *version = &host->compiler.version;
    host->words[host->command_count] = "--version";
    int status, rc = run(host, &status);
    if (rc < 0)
        return rc;
    mr_digest_add(version, host->log, strlen(host->log));
    for (size_t i = 0; i < host->command_count; i++)
        mr_digest_add(version, host->words[i], strlen(host->words[i]));
    for (size_t i = 0; i < FLAG_COUNT; i++)
        mr_digest_add(version, flags[i], strlen(flags[i]));
    return 0;
}

int mr_host_compiler_open(bool is_for_setup, struct mr_compiler **out)
{
    struct host_compiler *host = calloc(1, sizeof *host);
    if (!host)
        return mr_fail(MR_ENOMEM, "no memory");
    host->compiler = (struct mr_compiler){
        .extension = "so", .read = host_read, .compile = host_compile, .close = host_close};
    host->is_for_setup = is_for_setup;
    int rc = split_command(host);
    if (rc == 0)
        rc = learn_version(host);
    if (rc < 0) {
        free(host);
        return rc;
    }
    *out = &host->compiler;
    return 0;
}
