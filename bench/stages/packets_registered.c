/* Whole packets from registered memory through bpf, with one writer and one reader. The reader
 * takes each verdict, as a program must that wants its buffers back. */
#include "packets.h"

#include <millrace/format.h>

#include "crowd.h"

#include <inttypes.h>
#include <stdatomic.h>

#define BURST 256

struct trial {
    const struct corpus *packets;
    const bool *kept; /* by libpcap */
    struct rig rig;
    double until_ns;
    atomic_size_t written;
    atomic_bool is_written;
    size_t verdicts;
};

static void *write_laps(void *argument)
{
    struct trial *trial = argument;
    do {
        corpus_write(trial->packets, trial->rig.writer);
        trial->written += LAP;
    } while (now_ns() < trial->until_ns);
    trial->is_written = true;
    return NULL;
}

static void *read_verdicts(void *argument)
{
    struct trial *trial = argument;
    struct mr_message verdicts[BURST];
    struct patience patience = {0};
    while (!trial->is_written || trial->verdicts < trial->written) {
        int count = mr_reader_borrow(trial->rig.reader, verdicts, BURST, 0);
        keep_polling(&patience, count != MR_EAGAIN);
        if (count == MR_EAGAIN)
            continue;
        for (int i = 0; i < must(count); i++, trial->verdicts++)
            if (verdicts[i].sequence != trial->verdicts ||
                verdicts[i].status !=
                    (trial->kept[trial->verdicts % LAP] ? MR_PASSED : MR_FILTERED))
                die("bpf and libpcap differ at packet %" PRIu64, verdicts[i].sequence);
        mr_reader_release(trial->rig.reader);
    }
    return NULL;
}

static double gb_per_s(struct trial *trial, double seconds)
{
    size_t before = trial->written;
    double start_ns = now_ns();
    trial->until_ns = start_ns + seconds * 1e9;
    trial->is_written = false;
    crowd_run(read_verdicts, trial, write_laps, trial, sizeof *trial, 1);
    double laps = (double)(trial->written - before) / LAP;
    return laps * trial->packets->starts[LAP] / (now_ns() - start_ns);
}

void measure_registered_packets(const struct corpus *packets, const char *spec, const bool *kept)
{
    struct trial trial = {.packets = packets, .kept = kept};
    struct rig *rig = &trial.rig;
    struct mr_options options = crowd_options();
    must(mr_pipeline_create(&rig->pipeline, &options));
    must(mr_stage_add(rig->pipeline, spec));
    must(mr_writer_open(rig->pipeline, &rig->writer));
    must(mr_writer_set_format(rig->writer, &(struct mr_format){.has_packets = true}));
    must(mr_writer_register(rig->writer, packets->bytes, packets->starts[LAP]));
    must(mr_reader_open(rig->pipeline, MR_READ_VERDICTS, &rig->reader));
    must(mr_pipeline_start(rig->pipeline));
    double rates[RUNS];
    gb_per_s(&trial, 0);
    for (int run = 0; run < RUNS; run++)
        rates[run] = gb_per_s(&trial, seconds_or(0.25));
    mr_writer_close(rig->writer);
    must(mr_pipeline_wait(rig->pipeline, WAIT_MS));
    mr_pipeline_destroy(rig->pipeline);
    record("registered_packet_bytes", (double)packets->starts[LAP] / LAP);
    headline("registered_gb_per_s", percentile(rates, RUNS, 50));
}
