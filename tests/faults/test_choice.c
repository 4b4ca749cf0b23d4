/* Choosing among several GPUs, describing them, and using more than one. */
#include "driver.h"
#include "suites.h"

#include <runtime/pipeline/pipeline.h>

#include <unistd.h>

#define GPU(place) (machine.gpus[place])

static int four_idle_gpus(void **state)
{
    (void)state;
    machine_reset(MOCK_GPUS);
    mock_driver.offence = mock_driver.waited_in = NULL;
    return 0;
}

static int has_kept_the_rules(void **state)
{
    (void)state;
    assert_null(mock_driver.offence);
    assert_null(mock_driver.waited_in);
    assert_int_equal(mock_driver.resources, 0);
    assert_int_equal(machine.nvml_users, 0);
    return 0;
}

static int create(const char *device, mr_pipeline **out)
{
    const struct mr_options options = {sizeof options, .lease_us = MR_OFF, .idle_us = MR_OFF,
                                       .ring_bytes = 4096, .device = device};
    return mr_pipeline_create(out, &options);
}

static void assert_says(const char *text, const char *words)
{
    if (!strstr(text, words))
        fail_msg("'%s' is not in: %s", words, text);
}

static void assert_picks(const char *device, const char *detail)
{
    mr_pipeline *pipeline;
    assert_int_equal(create(device, &pipeline), 0);
    assert_says(mr_pipeline_backend_detail(pipeline), detail);
    mr_pipeline_destroy(pipeline);
}

static void assert_refused(const char *device, int code, const char *words)
{
    mr_pipeline *pipeline;
    assert_int_equal(create(device, &pipeline), code);
    assert_says(mr_last_error(), words);
}

static void assert_described(const char *words)
{
    char *text = mr_describe_devices();
    assert_says(text, words);
    free(text);
}

static struct rig start(const char *device, unsigned what)
{
    struct rig rig;
    assert_int_equal(create(device, &rig.pipeline), 0);
    assert_int_equal(mr_writer_open(rig.pipeline, &rig.writer), 0);
    assert_int_equal(mr_stage_add(rig.pipeline, "match:patterns"), 0);
    assert_int_equal(mr_reader_open(rig.pipeline, what, &rig.reader), 0);
    assert_int_equal(mr_pipeline_start(rig.pipeline), 0);
    return rig;
}

static void send_and_borrow(struct rig rig, size_t size)
{
    static const char text[5000] = "WARN";
    struct mr_message result;
    assert_int_equal(mr_writer_send(rig.writer, text, size, WAIT_MS), 0);
    assert_int_equal(mr_reader_borrow(rig.reader, &result, 1, WAIT_MS), 1);
    assert_int_equal(result.size, size);
}

static void auto_goes_by_load_then_processes_then_memory(void **state)
{
    (void)state;
    GPU(0).load_percent = 90;
    GPU(1).other_processes = 1;
    GPU(2).free_mib = 4000;
    GPU(3).load_percent = 3;
    assert_picks("auto", "device 3: mock 3, the least busy of 4");
    assert_int_equal(GPU(0).retains + GPU(1).retains + GPU(2).retains, 0);
    assert_picks("auto", "device 3"); /* its own context is no rival */
    GPU(3).load_percent = 30;
    assert_picks("auto", "device 2");
    GPU(2).load_percent = 30;
    assert_picks("auto", "device 1");
}

static void only_visible_gpus_count_and_nvml_is_asked_about_the_right_ones(void **state)
{
    (void)state;
    machine.visible_count = 2;
    machine.visible[0] = 3;
    machine.visible[1] = 1;
    GPU(3).load_percent = 80;
    GPU(1).load_percent = 40;
    assert_picks("auto", "device 1: mock 1");
    assert_picks("0", "device 0: mock 3");
    assert_picks(NULL, "mock 3, the first GPU found");
    assert_picks("GPU-ab030000-0000-0000-0000-000000000000", "device 0: mock 3");
    assert_picks("gpu-AB01,0", "devices 1, 0: mock 1 and others");
    assert_refused("GPU-ab02", MR_EINVAL, "no GPU that this process can see is GPU-ab02");
    assert_refused("GPU-ab", MR_EINVAL, "GPUs 0 and 1 both start with GPU-ab");
    assert_refused("0,2", MR_EINVAL, "there is no GPU 2; this process can see 2");
}

static void unusable_gpus_are_skipped_or_refused(void **state)
{
    (void)state;
    GPU(0).major = 7;
    GPU(1).compute_mode = CU_COMPUTEMODE_PROHIBITED;
    GPU(2).compute_mode = CU_COMPUTEMODE_EXCLUSIVE_PROCESS;
    GPU(2).other_processes = 1;
    GPU(3).load_percent = 100;
    assert_picks("auto", "device 3");
    assert_picks("all", "device 3");
    assert_refused("0", MR_EDEVICE, "sm_75");
    assert_refused("3,1", MR_EDEVICE, "GPU 1, mock 1, cannot be used: its compute mode");
    assert_refused("2", MR_EDEVICE, "GPU 2: cannot make a context");
    assert_described("unusable:        its compute mode is exclusive, and another process has it");
    machine.visible_count = 3;
    assert_picks("auto", "no GPU can be used");
    assert_described("None of these can be used");
}

static void without_nvml_auto_takes_the_first_and_says_so(void **state)
{
    (void)state;
    machine.lacks_nvml = true;
    GPU(0).load_percent = 90;
    assert_picks("auto", "device 0: mock 0, the first usable: NVML cannot start");
    assert_described("load:            unknown");
    assert_described("The load is unknown: NVML cannot start");
}

static void the_list_says_what_would_hurt_latency(void **state)
{
    (void)state;
    GPU(0).load_percent = 55;
    GPU(0).other_processes = 2;
    GPU(0).has_watchdog = true;
    GPU(0).free_mib = 500;
    GPU(1).has_mps = true;
    GPU(1).other_processes = 200;
    GPU(2).is_mig = true;
    assert_described("0: mock 0, sm_90, 9 SMs\n"
                     "  uuid:            GPU-ab000000-0000-0000-0000-000000000000\n"
                     "  load:            55%\n"
                     "  memory:          8192 MiB, 500 MiB free\n"
                     "  other processes: 2 (pid 5000000, 5000001)\n"
                     "  compute mode:    default\n"
                     "  watchdog:        on\n"
                     "  MPS:             off\n"
                     "  latency:         other processes take turns");
    static const char *const others[] = {"it is busy",
                                         "a display shares it",
                                         "under 1 GiB",
                                         "other processes: 200\n",
                                         "other MPS clients",
                                         "MIG-ab02",
                                         "nothing known would hurt it",
                                         "\"auto\" is now 3"};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        assert_described(others[i]);
    for (int i = 0; i < MOCK_GPUS; i++)
        assert_int_equal(GPU(i).retains, 0);
    machine.visible_count = 0;
    assert_described("No GPU: the NVIDIA driver shows no GPU");
}

static void each_gpu_gets_one_context_and_its_own_memory(void **state)
{
    (void)state;
    struct rig single = start("2", MR_READ_ON_DEVICE), several = start("1,3,1", MR_READ_OUTPUTS);
    int before = GPU(3).allocations;
    for (int i = 0; i < 3; i++) {
        send_and_borrow(several, 5000);
        mr_reader_release(several.reader);
        assert_int_equal(GPU(3).allocations - before, 1); /* its range of the pool */
    }
    assert_int_equal(mr_stage_update(several.pipeline, 0, NULL), 0);
    struct mr_residency *residency = &several.pipeline->residency;
    mr_in_flight_ask(residency);
    for (int looks = 0; !residency->in_flight.answered; looks++) /* the monitor may take it */
        assert_true(looks < WAIT_MS && usleep(1000) == 0);
    assert_int_equal(residency->contexts[0].lease_ns, MR_DEFAULT_LEASE_NS);
    assert_int_equal(residency->contexts[1].lease_ns, 0);
    mr_pipeline_destroy(several.pipeline);
    send_and_borrow(single, 100);
    struct CUstream_st stream = {.context = &GPU(2)};
    assert_int_equal(mr_reader_release_after(single.reader, MR_ALL, &stream), 0);
    assert_int_equal(mr_pipeline_device(single.pipeline, 0), 2);
    mr_pipeline_destroy(single.pipeline);
    for (int i = 0; i < MOCK_GPUS; i++)
        assert_int_equal(GPU(i).retains, i > 0);
}

static void a_fault_on_one_gpu_is_named_and_stops_the_others(void **state)
{
    (void)state;
    struct rig rig = start("0,3", MR_READ_OUTPUTS);
    GPU(3).has_faulted = true;
    assert_int_equal(mr_pipeline_pause(rig.pipeline), 0); /* its kernels end, as a fault has them */
    assert_int_equal(mr_pipeline_wait(rig.pipeline, WAIT_MS), MR_EDEVICE);
    assert_says(mr_last_error(), "device 3: cannot go on after a GPU fault");
    assert_false(mr_any_hop_is_resident(&rig.pipeline->residency));
    mr_pipeline_destroy(rig.pipeline);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, four_idle_gpus, has_kept_the_rules)

int test_choice(void)
{
    const struct CMUnitTest tests[] = {
        TEST(auto_goes_by_load_then_processes_then_memory),
        TEST(only_visible_gpus_count_and_nvml_is_asked_about_the_right_ones),
        TEST(unusable_gpus_are_skipped_or_refused),
        TEST(without_nvml_auto_takes_the_first_and_says_so),
        TEST(the_list_says_what_would_hurt_latency),
        TEST(each_gpu_gets_one_context_and_its_own_memory),
        TEST(a_fault_on_one_gpu_is_named_and_stops_the_others),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
