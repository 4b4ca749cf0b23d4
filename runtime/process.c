#include "process.h"

#include "keeper.h"

#include <stdlib.h>

uint32_t mr_forks;

static bool is_watching;

static void enter_child(void)
{
    mr_forks++;
    mr_keepers_forget();
}

/* An exit comes in two steps. The application's handlers and destructors may still need its
 * pipelines, or wait for the device, so while they run the kernels only keep to short leases. */
static void begin_exit(void)
{
    mr_keepers_wind_down(MR_SHORT_LEASES);
}

/* This runs after all of those. A process that dies with kernels resident can harm others under
 * MPS, and no launch should race the driver's own clean-up. */
__attribute__((destructor)) static void finish_exit(void)
{
    mr_keepers_wind_down(MR_NO_LAUNCHES);
}

static void watch(void)
{
    is_watching = pthread_atfork(NULL, NULL, enter_child) == 0 && atexit(begin_exit) == 0;
}

int mr_process_adopt(mr_pipeline *pipeline)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch);
    pipeline->forks = mr_forks;
    return is_watching ? 0 : mr_fail(MR_ENOMEM, "no memory for the fork and exit handlers");
}
