/* The real NVRTC, which needs neither a GPU nor a driver. An argument is the driver's version to
 * suppose, such as 12040, and so picks an older NVRTC if one is installed. */
#include <tests/faults/scratch.h>
#include <tests/support.h>

#include <runtime/backend/cuda/nvrtc_library.h>
#include <runtime/base/options.h>
#include <runtime/stage/custom/custom.h>

#include <elf.h>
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

/* ---- debug and object= ---- */

#define CALLS_FOREIGN                                                                              \
    "extern \"C\" __device__ int foreign(int);\n"                                                  \
    "#define VALUE (mr_set_word(call, foreign(mr_word(call))), 1)"

/* Returns the stage, or NULL if it is refused. */
static struct mr_custom *try_open(const char *text, uint32_t architecture)
{
    static const struct mr_settings settings;
    struct mr_spec spec;
    struct mr_custom *custom = NULL;
    assert_int_equal(mr_spec_parse(text, &spec), 0);
    int rc = mr_custom_open(&spec, architecture, &settings, &custom);
    assert_true(rc == 0 || rc == MR_EINVAL);
    mr_spec_free(&spec);
    return custom;
}

static struct mr_custom *open_stage(const char *text, uint32_t architecture)
{
    struct mr_custom *custom = try_open(text, architecture);
    if (!custom && strstr(mr_last_error(), "object= needs"))
        skip();
    if (!custom)
        fail_msg("%s", mr_last_error());
    return custom;
}

/* A function that is not inlined has a section of its own, named for it. */
static bool has_section(const struct mr_custom *custom, const char *start, const char *part)
{
    const char *image = (const char *)custom->image.data;
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)image;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(image + header->e_shoff);
    for (unsigned i = 0; i < header->e_shnum; i++) {
        const char *name = image + sections[header->e_shstrndx].sh_offset + sections[i].sh_name;
        if (strncmp(name, start, strlen(start)) == 0 && strstr(name, part))
            return true;
    }
    return false;
}

static void save_foreign(const char *path, int factor)
{
    struct mr_nvrtc nvrtc;
    assert_int_equal(mr_nvrtc_open(75, &nvrtc), 0);
    char source[128], code[16384];
    snprintf(source, sizeof source, "extern \"C\" __device__ int foreign(int x) { return x * %d; }",
             factor);
    bool is_ptx = mr_ends_with(path, ".ptx");
    const char *const words[] = {"-arch=compute_75", is_ptx ? "-rdc=true" : "-dlto"};
    nvrtcProgram program;
    size_t size;
    assert_int_equal(nvrtc.nvrtcCreateProgram(&program, source, "other", 0, NULL, NULL), 0);
    assert_int_equal(nvrtc.nvrtcCompileProgram(program, 2, words), 0);
    assert_int_equal((is_ptx ? nvrtc.nvrtcGetPTXSize : nvrtc.get_ir_size)(program, &size), 0);
    assert_in_range(size, 1, sizeof code);
    assert_int_equal((is_ptx ? nvrtc.nvrtcGetPTX : nvrtc.get_ir)(program, code), 0);
    nvrtc.nvrtcDestroyProgram(&program);
    FILE *file = fopen(path, "w");
    assert_int_equal(fwrite(code, size - is_ptx, 1, file), 1);
    assert_int_equal(fclose(file), 0);
}

static void debug_gives_the_stage_a_frame_and_source_lines(void **state)
{
    (void)state;
    save_stage("#define VALUE 1");
    struct mr_custom *custom = open_stage("custom:stage.c,debug", 75);
    assert_true(has_section(custom, ".text.", "mr_stage_run"));
    assert_true(has_section(custom, ".debug_info", "") && has_section(custom, ".debug_line", ""));
    struct mr_spec spec;
    assert_int_equal(mr_spec_parse("custom:stage.c,debug", &spec), 0);
    assert_int_equal(mr_custom_check_unchanged(custom, &spec, &spec), 0);
    save_stage("#define VALUE 1\n"); /* the same code, on other lines */
    assert_int_equal(mr_custom_check_unchanged(custom, &spec, &spec), MR_EINVAL);
    mr_spec_free(&spec);
    mr_custom_close(custom);
}

static void lto_ir_is_inlined_and_is_part_of_the_key(void **state)
{
    (void)state;
    static const char text[] = "custom:stage.c,object=other.ltoir";
    save_stage(CALLS_FOREIGN "\n#define MR_STAGE_HELP \"linked\"");
    save_foreign("other.ltoir", 12345);
    struct mr_custom *custom = open_stage(text, UNKNOWN_GPU);
    assert_string_equal(custom->stage.info->help, "linked");
    assert_says(custom->stage.kernel.image, "12345");
    assert_null(strstr(custom->stage.kernel.image, "foreign"));
    struct mr_spec spec;
    assert_int_equal(mr_spec_parse(text, &spec), 0);
    assert_int_equal(mr_custom_check_unchanged(custom, &spec, &spec), 0);
    save_foreign("other.ltoir", 54321);
    assert_int_equal(mr_custom_check_unchanged(custom, &spec, &spec), MR_EINVAL);
    mr_spec_free(&spec);
    mr_custom_close(custom);
}

static void ptx_is_called_and_what_cannot_be_linked_is_named(void **state)
{
    (void)state;
    save_stage(CALLS_FOREIGN);
    save_foreign("other.ptx", 3);
    struct mr_custom *custom = open_stage("custom:stage.c,debug,object=other.ptx", 75);
    assert_true(has_section(custom, ".text.", "foreign"));
    mr_custom_close(custom);

    save_text("bad.ltoir", "This is no IR, and nothing in the stage needs it.");
    assert_null(try_open("custom:stage.c,object=other.ptx,object=bad.ltoir", 75));
    assert_says(mr_last_error(), "bad.ltoir");
    assert_null(try_open("custom:stage.c,debug,object=other.ptx,define=foreign=absent", 75));
    assert_says(mr_last_error(), "absent");
}

/* ---- The process's exit ---- */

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
        cmocka_unit_test(debug_gives_the_stage_a_frame_and_source_lines),
        cmocka_unit_test(lto_ir_is_inlined_and_is_part_of_the_key),
        cmocka_unit_test(ptx_is_called_and_what_cannot_be_linked_is_named),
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
