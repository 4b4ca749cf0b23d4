/* The real NVRTC, which needs neither a GPU nor a driver. An argument is the driver's version to
 * suppose, such as 12040, and so picks an older NVRTC if one is installed. */
#include <tests/faults/scratch.h>
#include <tests/support.h>

#include <runtime/backend/cuda/nvrtc_library.h>
#include <runtime/base/options.h>
#include <runtime/stage/custom/custom.h>

#include <stdio.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define MARK "\xef\xbb\xbf"
#define UNKNOWN_GPU 990

static char notes[8192];

static void on_note(void *context, const char *note)
{
    (void)context;
    snprintf(notes + strlen(notes), sizeof notes - strlen(notes), "%s\n", note);
}

static void save_stage(const char *head)
{
    char text[1024];
    snprintf(text, sizeof text,
             "%s\n#include <millrace/stage.h>\n"
             "MR_FN int mr_stage_run(struct mr_call *call)\n"
             "{ mr_rewrite(call, 1).data[0] = VALUE; return MR_PASS; }\n",
             head);
    save_text("stage.c", text);
}

static int read_stage(struct mr_digest *digest)
{
    struct mr_spec spec;
    struct mr_build build;
    struct mr_compiler *compiler;
    assert_int_equal(mr_spec_parse("custom:stage.c,include=far", &spec), 0);
    assert_int_equal(mr_build_init(&build, &spec), 0);
    assert_int_equal(mr_build_enter(&build), 0);
    assert_int_equal(mr_gpu_compiler_open(75, &compiler), 0);
    *digest = (struct mr_digest){0};
    int rc = compiler->read(compiler, &build, digest);
    compiler->close(compiler);
    mr_build_leave(&build);
    mr_build_free(&build);
    mr_spec_free(&spec);
    return rc;
}

static uint64_t digest_now(void)
{
    struct mr_digest digest;
    if (read_stage(&digest) < 0)
        fail_msg("%s", mr_last_error());
    return digest.low;
}

static void assert_says(const char *text, const char *words)
{
    if (!strstr(text, words))
        fail_msg("'%s' is not in: %s", words, text);
}

static void assert_refused(const char *words)
{
    struct mr_digest digest;
    assert_int_equal(read_stage(&digest), MR_EINVAL);
    assert_says(mr_last_error(), words);
}

static void the_key_follows_code_settings_and_tables_through_any_include(void **state)
{
    static const char *const headers[] = {
        "#define VALUE 1\n",
        "#define VALUE 2\n",
        "#define VALUE 1\n#define MR_STAGE_OPTIONS(X) X(int, unused, \"1\", \"\")\n",
        "#define VALUE 1\n#define MR_STAGE_OPTIONS(X) X(int, unused, \"2\", \"\")\n",
        "static __device__ const char table[] = {1, 2};\n#define VALUE table[mr_source(call)]\n",
        "static __device__ const char table[] = {1, 3};\n#define VALUE table[mr_source(call)]\n",
    };
    uint64_t digests[COUNT_OF(headers)];
    (void)state;
    save_stage("#define Q(x) #x\n/**/ #include \\\n Q(value.h)");
    for (size_t i = 0; i < COUNT_OF(headers); i++) {
        save_text("far/value.h", headers[i]);
        digests[i] = digest_now();
        for (size_t j = 0; j < i; j++)
            assert_int_not_equal(digests[i], digests[j]);
    }
    save_text("far/value.h", headers[0]);
    assert_int_equal(digest_now(), digests[0]);
}

static void byte_order_marks_make_no_difference(void **state)
{
    (void)state;
    save_stage("#include \"outer.h\"");
    save_text("outer.h", "#include <deep/inner.h>\n");
    save_text("far/deep/inner.h", "#include \"last.h\"\n");
    save_text("far/deep/last.h", "#define VALUE 1\n");
    uint64_t clean = digest_now();
    save_stage(MARK "#include \"outer.h\"\r");
    save_text("far/deep/inner.h", MARK "#include \"last.h\"\r\n");
    assert_int_equal(digest_now(), clean);
    save_text("far/deep/last.h", MARK "#define VALUE 1\r\n");
    assert_int_equal(digest_now(), clean);
    save_text("far/deep/last.h", MARK "#define VALUE 2\r\n");
    assert_int_not_equal(digest_now(), clean);
    save_text("last.h", "");
    assert_refused("save it with no byte order mark");
}

static void undeclared_memory_does_not_compile(void **state)
{
    (void)state;
    save_stage("#define VALUE *(char *)mr_scratch(call)");
    assert_refused("mr_scratch() needs MR_STAGE_SCRATCH_BYTES");
    save_stage("#define VALUE *(char *)mr_scratch(call)\n#define MR_STAGE_SCRATCH_BYTES sizeof 1");
    digest_now();
}

static void an_unknown_gpu_gets_ptx_and_warnings_come_from_the_cache_too(void **state)
{
    struct mr_log_budget budget = {0};
    const struct mr_settings settings = {.log = {on_note, NULL, &budget}};
    struct mr_spec spec;
    (void)state;
    assert_int_equal(mr_spec_parse("custom:stage.c", &spec), 0);
    for (int round = 0; round < 2; round++) {
        save_stage("#define VALUE 305\n#define MR_STAGE_HELP \"a test\"");
        *notes = '\0';
        struct mr_custom *custom;
        if (mr_custom_open(&spec, UNKNOWN_GPU, &settings, &custom) < 0)
            fail_msg("%s", mr_last_error());
        assert_says(custom->stage.kernel.image, ".entry mr_kernel_main");
        assert_string_equal(custom->stage.info->help, "a test");
        assert_says(notes, "stage.c(5): warning");
        assert_null(strstr(notes, "/source-")); /* Millrace's own headers give none */
        assert_int_equal(mr_custom_check_unchanged(custom, &spec, &spec), 0);
        save_stage("#define VALUE 306\n#define MR_STAGE_HELP \"a test\"");
        assert_int_equal(mr_custom_check_unchanged(custom, &spec, &spec), MR_EINVAL);
        mr_custom_close(custom);
    }
    mr_spec_free(&spec);
}

static struct mr_custom *open_unchanged(struct mr_spec *spec)
{
    static const struct mr_settings settings;
    struct mr_custom *custom;
    save_stage("#define VALUE 1");
    assert_int_equal(mr_spec_parse("custom:stage.c", spec), 0);
    assert_int_equal(mr_custom_open(spec, 75, &settings, &custom), 0);
    assert_int_equal(mr_custom_check_unchanged(custom, spec, spec), 0);
    return custom;
}

static void an_update_needs_no_lasting_cache(void **state)
{
    (void)state;
    struct mr_spec spec;
    setenv("MILLRACE_CACHE", "", true);
    setenv("XDG_CACHE_HOME", "", true);
    setenv("HOME", "", true);
    mr_custom_close(open_unchanged(&spec));
    mr_spec_free(&spec);
    setenv("MILLRACE_CACHE", "cache", true);
}

static atomic_uint readings;

static void *read_until_refused(void *argument)
{
    (void)argument;
    struct mr_spec spec;
    struct mr_custom *custom = open_unchanged(&spec);
    while (mr_custom_check_unchanged(custom, &spec, &spec) == 0)
        readings++;
    readings = UINT_MAX;
    return NULL;
}

/* It stands for a driver's slow clean-up, and runs after NVRTC's. */
static void await_refusal(void)
{
    for (uint32_t spins = 0; readings != UINT_MAX; spins++)
        mr_pause(spins);
}

static int exit_while_compiling(void)
{
    pthread_t thread;
    if (atexit(await_refusal) != 0 || pthread_create(&thread, NULL, read_until_refused, NULL) != 0)
        return 1;
    for (uint32_t spins = 0; readings == 0; spins++)
        mr_pause(spins);
    return 0;
}

static void a_process_may_exit_while_a_thread_compiles(void **state)
{
    (void)state;
    int status;
    save_stage("#define VALUE 1");
    pid_t child = fork();
    if (child == 0)
        _exit(execl("/proc/self/exe", "millrace-nvrtc", "exit", NULL));
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_key_follows_code_settings_and_tables_through_any_include),
        cmocka_unit_test(byte_order_marks_make_no_difference),
        cmocka_unit_test(undeclared_memory_does_not_compile),
        cmocka_unit_test(an_unknown_gpu_gets_ptx_and_warnings_come_from_the_cache_too),
        cmocka_unit_test(an_update_needs_no_lasting_cache),
        cmocka_unit_test(a_process_may_exit_while_a_thread_compiles),
    };
    mr_driver.version = CUDA_VERSION;
    if (argc > 1 && strcmp(argv[1], "exit") == 0)
        return exit_while_compiling();
    if (argc > 1)
        mr_driver.version = (int)strtol(argv[1], NULL, 10);
    struct mr_nvrtc nvrtc;
    if (mr_nvrtc_open(UNKNOWN_GPU, &nvrtc) < 0) {
        printf("SKIPPED: %s\n", mr_last_error());
        return 77;
    }
    printf("NVRTC %d, up to sm_%u\n", nvrtc.version, nvrtc.architecture);
    enter_scratch("nvrtc.scratch");
    setenv("MILLRACE_CACHE", "cache", true);
    if (mkdir("far", 0700) < 0 || mkdir("far/deep", 0700) < 0)
        return 1;
    return cmocka_run_group_tests(tests, NULL, NULL);
}
