/* Drivers and copies of NVRTC that are older or newer than the build. */
#include "driver.h"
#include "scratch.h"
#include "suites.h"

#include <runtime/backend/cuda/nvrtc_library.h>
#include <runtime/pipeline/pipeline.h>
#include <runtime/stage/instance.h>

#include <stdio.h>
#include <sys/stat.h>

static int one_gpu(void **state)
{
    (void)state;
    machine_reset(1);
    return 0;
}

static int create(enum mr_backend backend, mr_pipeline **out)
{
    const struct mr_options options = {sizeof options, backend, .ring_bytes = 4096};
    return mr_pipeline_create(out, &options);
}

static void assert_says(const char *text, const char *words)
{
    if (!strstr(text, words))
        fail_msg("'%s' is not in: %s", words, text);
}

static void assert_names_both_versions(const char *text)
{
    char both[96];
    snprintf(both, sizeof both, "driver is for CUDA %d.%d, and this build is for CUDA %d.%d",
             machine.driver_version / 1000, machine.driver_version % 1000 / 10, CUDA_VERSION / 1000,
             CUDA_VERSION % 1000 / 10);
    assert_says(text, both);
    assert_says(text, "rebuild with a toolkit no newer than the driver");
}

static void assert_refused_and_auto_falls_back(void)
{
    mr_pipeline *pipeline;
    assert_int_equal(create(MR_BACKEND_CUDA, &pipeline), MR_EDEVICE);
    assert_names_both_versions(mr_last_error());
    assert_int_equal(create(MR_BACKEND_AUTO, &pipeline), 0);
    assert_string_equal(mr_pipeline_backend(pipeline), "cpu");
    assert_names_both_versions(mr_pipeline_backend_detail(pipeline));
    mr_pipeline_destroy(pipeline);
    assert_int_equal(machine.gpus[0].retains, 0);
}

static void a_driver_of_an_older_major_version_is_refused(void **state)
{
    (void)state;
    machine.driver_version = CUDA_VERSION / 1000 * 1000 - 960;
    assert_refused_and_auto_falls_back();
    char *text = mr_describe_devices();
    assert_names_both_versions(text);
    free(text);
}

static void an_older_minor_version_will_not_do_for_ptx(void **state)
{
    (void)state;
    mr_driver.version = CUDA_VERSION;
    assert_int_equal(mr_driver_check_architecture(990), 0);
    mr_driver.version = machine.driver_version = CUDA_VERSION - 10;
    assert_int_equal(mr_driver_check_architecture(990), MR_EDEVICE);
    assert_names_both_versions(mr_last_error());
    assert_says(mr_last_error(), "add 990 to MILLRACE_ARCHITECTURES");
}

/* The version of the copy that is chosen, from the mocks that the test has installed. */
static int choose(int driver_version, uint32_t architecture, uint32_t expected_target)
{
    struct mr_nvrtc nvrtc;
    mr_driver.version = driver_version;
    int rc = mr_nvrtc_open(architecture, &nvrtc);
    if (rc < 0)
        return rc;
    assert_int_equal(nvrtc.architecture, expected_target);
    return nvrtc.version;
}

static void nvrtc_is_no_newer_than_the_driver_allows(void **state)
{
    (void)state;
    machine.compilers[0] = (struct nvrtc_copy){"libnvrtc.so.13", 13000, 120};
    machine.compilers[1] = (struct nvrtc_copy){"libnvrtc.so.12", 12080, 120};
    assert_int_equal(choose(13000, 90, 90), 13000);
    assert_int_equal(choose(14000, 90, 90), 13000);
    assert_int_equal(choose(12020, 90, 90), 12080);
    assert_int_equal(choose(11080, 90, 90), MR_EINVAL);
    assert_says(mr_last_error(), "sm_90 and a driver for CUDA 11.8");
    assert_says(mr_last_error(), "nvidia-cuda-nvrtc-cu11");
}

static void ptx_is_the_last_resort_and_must_suit_the_driver(void **state)
{
    (void)state;
    machine.compilers[0] = (struct nvrtc_copy){"libnvrtc.so.12", 12040, 90};
    assert_int_equal(choose(12080, 120, 90), 12040);
    assert_int_equal(choose(12080, 87, 80), 12040);
    assert_int_equal(choose(12020, 120, 90), MR_EINVAL);
    assert_says(mr_last_error(), "NVRTC 12.4 makes no code for this GPU");
}

static void a_wheel_that_knows_the_gpu_beats_a_system_copy_that_does_not(void **state)
{
    static const char path[] = "env [1]/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib/"
                               "libnvrtc.so.12";
    (void)state;
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
        char folder[sizeof path];
        snprintf(folder, sizeof folder, "%.*s", (int)(slash - path), path);
        assert_int_equal(mkdir(folder, 0700), 0);
    }
    save_text(path, "");
    setenv("VIRTUAL_ENV", "env [1]", true);
    machine.compilers[0] = (struct nvrtc_copy){"libnvrtc.so.12", 12040, 90};
    machine.compilers[1] = (struct nvrtc_copy){path, 12080, 120};
    assert_int_equal(choose(12080, 90, 90), 12040);
    assert_int_equal(choose(12080, 120, 120), 12080);
    unsetenv("VIRTUAL_ENV");
}

static void a_gpu_that_nvrtc_does_not_know_is_given_ptx(void **state)
{
    (void)state;
    for (int major = 9; major <= 99; major += 90) {
        machine.gpus[0].major = major;
        mr_pipeline *pipeline;
        assert_int_equal(create(MR_BACKEND_CUDA, &pipeline), 0);
        assert_int_equal(mr_stage_add(pipeline, "custom:stage.c"), 0);
        assert_int_equal(mr_stage_add(pipeline, "custom:stage.c"), 0); /* from the cache */
        for (int i = 0; i < 2; i++) {
            const struct mr_stage *stage = pipeline->stages.instances[i]->stage;
            assert_int_equal(stage->info->layout_version, MR_LAYOUT_VERSION);
            assert_int_equal(strcmp(stage->kernel.image, MOCK_PTX) == 0, major == 99);
        }
        mr_pipeline_destroy(pipeline);
    }
}

int test_versions(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_driver_of_an_older_major_version_is_refused, one_gpu),
        cmocka_unit_test_setup(an_older_minor_version_will_not_do_for_ptx, one_gpu),
        cmocka_unit_test_setup(nvrtc_is_no_newer_than_the_driver_allows, one_gpu),
        cmocka_unit_test_setup(ptx_is_the_last_resort_and_must_suit_the_driver, one_gpu),
        cmocka_unit_test_setup(a_wheel_that_knows_the_gpu_beats_a_system_copy_that_does_not,
                               one_gpu),
        cmocka_unit_test_setup(a_gpu_that_nvrtc_does_not_know_is_given_ptx, one_gpu),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
