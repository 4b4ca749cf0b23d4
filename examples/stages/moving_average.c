/* Turns [symbol, price] into [symbol, mean of that symbol's latest prices]. A symbol has up to
 * 8 characters, and a price is a double.
 *
 *     millrace run --in sub:tcp://127.0.0.1:5555 --stage custom:moving_average.c,window=20 \
 *                  --out pub:tcp://127.0.0.1:5556,bind */
#define HISTORY 64

#define MR_STAGE_OPTIONS(X) X(int, window, "10", "how many prices to average")
#define MR_STAGE_KEYS 4096
#define MR_STAGE_KEY_STATE_BYTES sizeof(struct history)
#define MR_STAGE_REASONS "a tick is a symbol of up to 8 bytes and a double"
#define MR_STAGE_SETUP

#include <millrace/stage.h>

struct history {
    uint64_t count;
    double prices[HISTORY];
};

MR_FN uint64_t mr_stage_key(struct mr_call *call)
{
    struct mr_bytes symbol = mr_part(call, 0);
    uint64_t key = 0;
    memcpy(&key, symbol.data, mr_min(symbol.size, sizeof key));
    return key;
}

/* Ticks of one symbol come here in order and one at a time, so the history needs no lock. */
MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes price = mr_input(call);
    if (mr_part_count(call) != 2 || mr_part(call, 0).size > 8 || price.size != sizeof(double))
        return mr_fail_for(call, 0);

    struct history *history = (struct history *)mr_key_state(call);
    memcpy(&history->prices[history->count++ % HISTORY], price.data, sizeof(double));

    uint64_t window = mr_min(history->count, mr_option(call, window));
    double sum = 0;
    for (uint64_t i = history->count - window; i < history->count; i++)
        sum += history->prices[i % HISTORY];

    double mean = sum / window;
    struct mr_buffer out = mr_rewrite(call, sizeof mean);
    memcpy(out.data, &mean, out.size);
    return MR_PASS;
}

#ifndef __CUDACC__
static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    if (options->window < 1 || options->window > HISTORY)
        return setup->fail(setup, "window must be from 1 to %d", HISTORY);
    return 0;
}
#endif
