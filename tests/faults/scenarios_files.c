/* Files and pipes, the built-in stages, and users' own. */
#include "scenario.h"
#include "scratch.h"

#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#define LOG "INFO aa\nWARN b\n\n"
#define KEPT "WARN b\n"

/* A long filter is compiled for a few link types, not for hundreds. */
#define TIMES_8(text) text text text text text text text text
#define LONG(hex) "0x" TIMES_8(TIMES_8("00000000")) hex

/* The stop finds a read under way, and a sink that nothing reads yet, which is a loss. */
static int pipes(mr_pipeline *pipeline, const struct scenario *scenario)
{
    is_spared = true;
    int fd = open("inlet", O_RDWR | O_CLOEXEC);
    assert_int_equal(write(fd, KEPT, strlen(KEPT)), strlen(KEPT));
    is_spared = false;
    int rc = start(pipeline, scenario);
    struct mr_counters counts = {.struct_size = sizeof counts};
    AWAIT_OR_STRIKE(rc < 0 || (mr_pipeline_counters(pipeline, &counts) == 0 && counts.passed));
    rc = stop(pipeline, MR_ABORT, rc);
    is_spared = true;
    close(fd);
    is_spared = false;
    return rc == MR_ELOST ? 0 : rc;
}

static char torn_recording[256];
static size_t torn_recording_bytes;
static const char capture[26] = "\xd4\xc3\xb2\xa1\2\0\4\0\0\0\0\0\0\0\0\0\xff\xff\0\0\1\0\0\0\1";

static int appending(mr_pipeline *pipeline, const struct scenario *scenario)
{
    is_spared = true;
    save_text("out", "torn");
    save("torn.gz", torn_recording, torn_recording_bytes);
    save("torn.pcap", capture, sizeof capture);
    is_spared = false;
    return run_to_end(pipeline, scenario);
}

/* The message makes the sink look up, and so see the request. */
static int rotating(mr_pipeline *pipeline, const struct scenario *scenario)
{
    is_spared = true;
    int fd = open("inlet", O_RDWR | O_CLOEXEC);
    remove_tree("rotated");
    is_spared = false;
    int rc = start(pipeline, scenario);
    is_spared = true;
    rename("rotated", "rotated.1");
    mr_pipeline_reopen(pipeline);
    assert_int_equal(write(fd, KEPT, strlen(KEPT)), strlen(KEPT));
    close(fd);
    is_spared = false;
    return rc < 0 ? rc : mr_pipeline_wait(pipeline, WAIT_MS);
}

static void remove_matches(const char *pattern)
{
    glob_t found = {0};
    glob(pattern, 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++)
        remove_tree(found.gl_pathv[i]);
    globfree(&found);
}

/* The cache lacks the stage, and one of the sources that it is compiled with. */
static int compiling(mr_pipeline *pipeline, const struct scenario *scenario)
{
    remove_matches("cache/stages/*.*");
    remove_matches("cache/stages/source-*/kernels/consumer.c");
    return run_to_end(pipeline, scenario);
}

static int with_no_cache(mr_pipeline *pipeline, const struct scenario *scenario)
{
    unsetenv("MILLRACE_CACHE");
    int rc = add_specs(pipeline, scenario);
    setenv("MILLRACE_CACHE", "cache", true);
    return rc;
}

/* No failure may lead to another key, which could then stand for other code. */
static int keyed(mr_pipeline *pipeline, const struct scenario *scenario)
{
    int rc = run_to_end(pipeline, scenario);
    glob_t found = {0};
    glob("cache/stages/*.so", 0, NULL, &found);
    size_t count = found.gl_pathc;
    globfree(&found);
    return count > 1 ? WRONG : rc;
}

#define CUSTOM "|custom:stage.c,include=.,define=UNUSED"

const struct scenario file_scenarios[] = {
    {"text files",
     run_to_end,
     {"<lines:log", "|match:patterns", ">lines:out", ">record:new"},
     .output = KEPT},
    {"text files with no io_uring",
     run_to_end,
     {"<lines:log", ">lines:out"},
     .output = LOG,
     .only = " read write ",
     .lacks_uring = true},
    {"chunks",
     run_to_end,
     {"<lines:long,threads=2,chunk=2KiB", "|match:patterns", ">lines:out"},
     .output = KEPT KEPT KEPT,
     .only = " malloc calloc pread lseek pthread_create "},
    {"gzip", run_to_end, {"<record:recording.gz", ">lines:out"}, .output = LOG},
    {"zstd", run_to_end, {"<lines:log.zst", ">lines:out", ">lines:new.zst"}, .output = LOG},
    {"UTF-16", run_to_end, {"<lines:wide", ">lines:out"}, .output = KEPT},
    {"torn outputs",
     appending,
     {"<lines:log", ">lines:out,append", ">record:torn.gz,append", ">pcap:torn.pcap,append"},
     .output = "torn\n" LOG},
    {"rotation", rotating, .specs = {"<lines:inlet", ">record:rotated"}},
    {"arrays", run_to_end, {"<npy:array", ">raw:out", ">npy:new.npy"}, .output = "acbd"},
    {"pixels",
     run_to_end,
     {"<npy:image", "|hits", "|profile:image", ">npy:new.npy"},
     .only = " calloc "},
    {"SigMF", run_to_end, {"<sigmf:pair", ">raw:out"}, .output = "badc"},
#ifdef MR_HAS_SNDFILE
    {"WAV", run_to_end, .specs = {"<wav:sound", ">raw:out"}},
#else
    {"WAV", run_to_end, {"<wav:sound"}, .refusal = "libsndfile", .only = " calloc "},
#endif
#ifdef MR_HAS_ONNX
    {"a model", run_to_end, {"<raw:negative", "|model:abs.onnx", ">raw:out"}, .output = "abcd"},
#else
    {"a model", run_to_end, {"|model:abs.onnx"}, .refusal = "protobuf-c", .only = " calloc "},
#endif
    {"pipes", pipes, .specs = {"<lines:inlet", ">lines:outlet"}},
    {"dead letters",
     run_to_end,
     {"!lines:out", "/match:patterns", "|pass,part=1", ">lines:new", "<lines:log"},
     .output = KEPT},
    {"flows", run_to_end, .specs = {"<pcap:capture", "|flows,max=64", ">lines:out"}},
    {"captures", run_to_end,
     .specs = {"<pcap:capture", "|bpf:port " LONG("35") " or vlan 7", ">pcap:out.pcapng"}},
    {"a filter with a host's name",
     run_to_end,
     {"<lines:log", "|bpf:len = " LONG("6") " or host localhost", ">lines:out"},
     .output = KEPT,
     .only = " calloc fmemopen getaddrinfo getnameinfo pcap_compile pcap_fopen_offline "},
    {"shaping", run_to_end,
     .specs = {"<raw:log,size=16", "|reorder,size=16", "|chunk:4,last=pad", ">raw:out"},
     .only = " malloc calloc realloc "},
    {"channels", run_to_end, .specs = {"<raw:log", "|channelise:4,format=cu8", ">raw:out"},
     .only = " malloc calloc realloc "},
    {"a waterfall", run_to_end,
     .specs = {"<raw:log,size=4", ">waterfall:out.png,format=u8,width=16,height=16"},
#ifndef MR_HAS_PNG
     .refusal = "libpng",
#endif
     .only = " malloc calloc realloc fopen fclose rename "},
    {"samples", run_to_end,
     .specs = {"<raw:log,size=8", "|fir:taps,format=cu8", "|spectrum:64", ">raw:out"}},
    {"a stage to compile", compiling, {"<lines:log", CUSTOM, ">lines:out"}, .output = KEPT},
    {"a stage in the cache", keyed, {"<lines:log", CUSTOM, ">lines:out"}, .output = KEPT},
    {"a stage with no cache", with_no_cache, {CUSTOM}, .only = " mkdtemp nftw "},
#ifdef HAS_MOCK
    {"a stage to compile for a GPU",
     compiling,
     {"<lines:log", CUSTOM, ">lines:out"},
     .output = LOG,
     .options.backend = MR_BACKEND_CUDA},
#endif
    {0},
};

static void run_once(const struct scenario *scenario)
{
    const struct mr_options options = {sizeof options, MR_BACKEND_CPU, .ring_bytes = 4096};
    mr_pipeline *pipeline;
    assert_int_equal(mr_pipeline_create(&pipeline, &options), 0);
    if (run_to_end(pipeline, scenario) < 0)
        fail_msg("%s", mr_last_error());
    mr_pipeline_destroy(pipeline);
}

static void prepare_recording(void)
{
    struct stat file;
    run_once(&(struct scenario){.specs = {"<lines:log", ">record:recording"}});
    assert_int_equal(stat("recording", &file), 0);
    gzFile packed = gzopen("recording.gz", "w");
    assert_int_equal(gzwrite(packed, text_of("recording"), (unsigned)file.st_size), file.st_size);
    assert_int_equal(gzclose(packed), Z_OK);
    assert_int_equal(stat("recording.gz", &file), 0);
    torn_recording_bytes = (size_t)file.st_size - 16;
    assert_in_range(torn_recording_bytes, 1, sizeof torn_recording);
    memcpy(torn_recording, text_of("recording.gz"), torn_recording_bytes);
    run_once(&(struct scenario){.specs = {"<lines:log", ">lines:log.zst"}});
}

static void prepare_samples(void)
{
    static const char array[] = "\x93NUMPY\1\0\x32\0"
                                "{'descr':'|u1','fortran_order':True,'shape':(2,2)}abcd";
    static const char image[] =
        "\x93NUMPY\1\0\x33\0{'descr':'|u1','fortran_order':False,'shape':(1,4)}"
        "\0\1\1\2";
    static const char sound[] = "RIFF\x28\0\0\0WAVEfmt \x10\0\0\0\1\0\1\0\1\0\0\0\1\0\0\0\1\0\x08\0"
                                "data\4\0\0\0abcd";
    save("image", image, sizeof image - 1);
    save("array", array, sizeof array - 1);
    save("sound", sound, sizeof sound - 1);
    save_text("pair.sigmf-meta", "{\"global\": {\"core:datatype\": \"ri16_be\"}}");
    save_text("pair.sigmf-data", "abcd");
}

/* The stage is compiled once. From then on, the compiler is a script that copies the result. */
static void prepare_stage(void)
{
    save_text("stage.c", "#include <millrace/stage.h>\n#include \"size.h\"\n"
                         "MR_FN int mr_stage_run(struct mr_call *call)\n"
                         "{ return mr_input(call).size == SIZE ? MR_PASS : MR_FILTER; }\n");
    save_text("size.h", "#define SIZE 6\n");
    setenv("MILLRACE_CACHE", "cache", true);
    setenv("TMPDIR", ".", true);
    unsetenv("XDG_CACHE_HOME");
    unsetenv("HOME");
    run_once(&(struct scenario){.specs = {"<lines:log", CUSTOM, ">lines:out"}});
    glob_t found;
    assert_int_equal(glob("cache/stages/*.so", 0, NULL, &found), 0);
    assert_int_equal(rename(found.gl_pathv[0], "stage.so"), 0);
    globfree(&found);
    save_text("compiler", "case $* in\n"
                          "--version) echo 1 ;;\n"
                          "*' -E '*) echo source >\"$2\" ;;\n"
                          "*) exec cp stage.so \"$2\" ;;\n"
                          "esac\n");
    setenv("CC", "sh compiler", true);
}

/* An ONNX graph of one operator, Abs, on rows of one float. */
static void prepare_model(void)
{
    static const char model[] =
        "\10\10\72\74\12\13\12\1x\22\1y\42\3Abs\22\1g"
        "\132\24\12\1x\22\17\12\15\10\1\22\11\12\3\22\1n\12\2\10\1"
        "\142\24\12\1y\22\17\12\15\10\1\22\11\12\3\22\1n\12\2\10\1\102\4\12\0\20\15";
    save("abs.onnx", model, sizeof model - 1);
    save_text("negative", "abc\xe4");
}

void prepare_files(void)
{
    static const char patterns[] = "\xff\xfeW\0A\0R\0N\0";
    static const char wide[] = "\xff\xfeW\0A\0R\0N\0 \0b\0";
    save("patterns", patterns, sizeof patterns - 1);
    save("capture", capture, 24);
    save("wide", wide, sizeof wide - 1);
    save_text("log", LOG);
    char long_log[12000];
    snprintf(long_log, sizeof long_log, "%5000s%3000s%3000s", "\n" KEPT, "\n" KEPT, "\n" KEPT);
    save_text("long", long_log);
    save_text("empty", "");
    save_text("taps", "0.5 0.5");
    assert_int_equal(mkfifo("inlet", 0600), 0);
    assert_int_equal(mkfifo("outlet", 0600), 0);
    prepare_recording();
    prepare_samples();
    prepare_stage();
    prepare_model();
}
