/* Latency against offered load: Millrace, in turn with the best batching that CUDA graphs allow. */
#include "offer.h"

#include <math.h>
#include <stdio.h>

/* The points that the headlines rest on, and others that show what lies between and beyond them. */
#define PACKET_POINTS                                                                              \
    "64@10k,64@300k,64@1M,64@10M,64@30M,256@10k,1024@10k,1024@1M,1024@3M,"                         \
    "imix@10k,imix@1M,imix@10M"
#define JUMBO_POINTS "8192@10k,8192@500k"
#define OTHER_POINTS                                                                               \
    "64@3M,64@20M,64@60M,200@3M,576@5M,1504@100k,2048@100k,4096@100k,"                             \
    "64@flood,1024@flood,imix@flood,8192@flood"

enum { MILLRACE, GRAPH, FLAG_GRAPH, LAUNCH, COPY_GRAPH, COPY_LAUNCH, WAYS };

static const struct {
    const char *curve;
    struct technique technique;
} ways[WAYS] = {
    [MILLRACE] = {.curve = "load_millrace"},
    [GRAPH] = {"load_graph", {.copies = false, .graphs = true}},
    [FLAG_GRAPH] = {"load_flag_graph", {.copies = false, .graphs = true, .flags = true}},
    [LAUNCH] = {"load_launch", {.copies = false, .graphs = false}},
    [COPY_GRAPH] = {"load_copy_graph", {.copies = true, .graphs = true}},
    [COPY_LAUNCH] = {"load_copy_launch", {.copies = true, .graphs = false}},
};

struct load {
    struct carrier *carriers[WAYS];
    size_t way_count, point_count;
    struct traffic points[MOST_POINTS];
    struct outcome medians[MOST_POINTS][WAYS];
};

static bool is_better(struct traffic traffic, struct outcome one, struct outcome other)
{
    if (traffic.rate == FLOOD)
        return one.msg_per_s > other.msg_per_s;
    return one.p50_us < other.p50_us;
}

/* A baseline makes a whole run with each number of batches in flight, and its best counts. */
static struct outcome offer_to_baseline(struct carrier *carrier, struct traffic traffic)
{
    struct outcome best = {0};
    for (unsigned slots = MOST_SLOTS; slots; slots /= 2) {
        batch_carrier_set_slots(carrier, slots);
        struct outcome outcome = offer(carrier, traffic);
        if (slots == MOST_SLOTS || is_better(traffic, outcome, best))
            best = outcome;
    }
    return best;
}

static void measure_point(struct load *load, size_t point)
{
    struct outcome runs[WAYS][MOST_RUNS];
    size_t count = (size_t)runs_or(RUNS);
    for (size_t run = 0; run < count; run++) {
        runs[MILLRACE][run] = offer(load->carriers[MILLRACE], load->points[point]);
        if (load->way_count > GRAPH)
            pipeline_carrier_pause(load->carriers[MILLRACE]);
        for (size_t way = GRAPH; way < load->way_count; way++)
            runs[way][run] = offer_to_baseline(load->carriers[way], load->points[point]);
    }
    for (size_t way = 0; way < load->way_count; way++)
        load->medians[point][way] = median_outcome(runs[way], count);
}

/* ---- Progress ---- */

static void print_heading(const struct load *load)
{
    fprintf(stderr, "%-11s%9s%9s%7s%7s", "us", "p50", "p99", "batch", "");
    if (load->way_count > GRAPH)
        fprintf(stderr, "%9s%9s%7s%7s%8s%8s", "graphs", "p99", "batch", "", "ratio", "of p99");
    fputc('\n', stderr);
}

static void print_outcome(struct traffic traffic, struct outcome outcome)
{
    if (traffic.rate == FLOOD)
        fprintf(stderr, "%9.2f%9s", outcome.msg_per_s / 1e6, "M/s");
    else
        fprintf(stderr, "%9.2f%9.1f", outcome.p50_us, outcome.p99_us);
    fprintf(stderr, "%7.1f%7s", outcome.mean_batch, outcome.fell_behind ? "behind" : "");
}

static void print_row(const struct load *load, size_t point)
{
    struct traffic traffic = load->points[point];
    struct outcome ours = load->medians[point][MILLRACE], graphs = load->medians[point][GRAPH];
    char label[48];
    format_traffic(traffic, label, sizeof label);
    fprintf(stderr, "%-11s", label);
    print_outcome(traffic, ours);
    if (load->way_count > GRAPH)
        print_outcome(traffic, graphs);
    if (load->way_count > GRAPH && traffic.rate != FLOOD)
        fprintf(stderr, "%8.2f%8.2f", ours.p50_us / graphs.p50_us, ours.p99_us / graphs.p99_us);
    fputc('\n', stderr);
}

/* ---- Figures ---- */

static void record_curve(const struct load *load, size_t way)
{
    for (size_t point = 0; point < load->point_count; point++) {
        struct traffic traffic = load->points[point];
        struct outcome outcome = load->medians[point][way];
        RECORD_POINT(ways[way].curve, {"bytes", traffic.bytes}, {"msg_per_s", traffic.rate},
                     {"p50_us", outcome.p50_us}, {"p99_us", outcome.p99_us},
                     {"p99.9_us", outcome.p999_us}, {"mean_batch", outcome.mean_batch},
                     {"carried_mmsg_per_s", outcome.msg_per_s / 1e6},
                     {"fell_behind", outcome.fell_behind});
    }
}

/* Returns the medians of every way there, or NULL. */
static const struct outcome *find_medians(const struct load *load, struct traffic traffic)
{
    for (size_t point = 0; point < load->point_count; point++)
        if (load->points[point].bytes == traffic.bytes && load->points[point].rate == traffic.rate)
            return load->medians[point];
    return NULL;
}

/* Of our times to those of a baseline. The means are geometric. */
struct ratios {
    double worst_p50, mean_p50, mean_p99;
};

/* They are NAN unless every point of the list was measured. */
static struct ratios compare(const struct load *load, size_t way, const char *list)
{
    struct traffic points[MOST_POINTS];
    size_t count = parse_traffic(list, points);
    struct ratios ratios = {0, 1, 1};
    for (size_t i = 0; i < count; i++) {
        const struct outcome *medians = find_medians(load, points[i]);
        if (!medians)
            return (struct ratios){NAN, NAN, NAN};
        double p50 = medians[MILLRACE].p50_us / medians[way].p50_us;
        double p99 = medians[MILLRACE].p99_us / medians[way].p99_us;
        ratios.worst_p50 = fmax(ratios.worst_p50, p50);
        ratios.mean_p50 *= pow(p50, 1.0 / (double)count);
        ratios.mean_p99 *= pow(p99, 1.0 / (double)count);
    }
    return ratios;
}

static void record_headlines(const struct load *load)
{
    struct ratios packets = compare(load, GRAPH, PACKET_POINTS);
    headline("load_over_graphs_worst", packets.worst_p50);
    headline("load_over_graphs_mean", packets.mean_p50);
    headline("load_p99_over_graphs_mean", packets.mean_p99);
    headline("load_60m_over_graphs", compare(load, GRAPH, "64@60M").worst_p50);
    headline("jumbo_over_graphs", compare(load, GRAPH, JUMBO_POINTS).worst_p50);
    headline("load_over_flag_graphs_mean", compare(load, FLAG_GRAPH, PACKET_POINTS).mean_p50);
}

/* The graphs make their messages in place, so here Millrace does too. */
static void compare_floods(const struct load *load, struct traffic flood)
{
    struct outcome ours[MOST_RUNS], graphs[MOST_RUNS];
    struct carrier *pipeline = load->carriers[MILLRACE];
    size_t count = (size_t)runs_or(RUNS);
    pipeline_carrier_make_in_place(pipeline, true);
    for (size_t run = 0; run < count; run++) {
        ours[run] = offer(pipeline, flood);
        pipeline_carrier_pause(pipeline);
        if (load->way_count > GRAPH)
            graphs[run] = offer_to_baseline(load->carriers[GRAPH], flood);
    }
    pipeline_carrier_make_in_place(pipeline, false);
    double rate = record("flood_in_place_mmsg_per_s", median_outcome(ours, count).msg_per_s / 1e6);
    if (load->way_count > GRAPH)
        headline("flood_over_graphs", rate / record("flood_graphs_mmsg_per_s",
                                                    median_outcome(graphs, count).msg_per_s / 1e6));
}

/* ---- The group ---- */

static size_t count_ways(void)
{
    if (skips_baseline("graphs over batches"))
        return MILLRACE + 1;
    return bench_settings.baselines == ALL_BASELINES ? WAYS : FLAG_GRAPH + 1;
}

void measure_load(void)
{
    const char *list = bench_settings.points;
    struct load load = {.way_count = count_ways()};
    load.point_count =
        parse_traffic(list ? list : PACKET_POINTS "," JUMBO_POINTS "," OTHER_POINTS, load.points);

    /* Loading a kernel and freeing memory wait for resident kernels, so the pipeline starts last
     * and ends first. */
    for (size_t way = load.way_count; way-- > 0;) {
        load.carriers[way] =
            way == MILLRACE ? pipeline_carrier(1) : batch_carrier(ways[way].technique);
        warm_up(load.carriers[way]);
    }
    print_heading(&load);
    for (size_t point = 0; point < load.point_count; point++) {
        measure_point(&load, point);
        print_row(&load, point);
    }
    const struct traffic flood = {.bytes = 64, .rate = FLOOD};
    if (find_medians(&load, flood))
        compare_floods(&load, flood);
    for (size_t way = 0; way < load.way_count; way++) {
        load.carriers[way]->close(load.carriers[way]);
        record_curve(&load, way);
    }
    if (load.way_count > GRAPH)
        record_headlines(&load);
}
