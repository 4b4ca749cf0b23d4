/* The ids of match, the sink jsonl and the sender's address. The inputs are prepare_files()'s. */
#include "scenario.h"
#include "scratch.h"

static int after_a_torn_line(mr_pipeline *pipeline, const struct scenario *scenario)
{
    is_spared = true;
    save_text("torn.jsonl", "{\"version\":1,\"time\":\"20");
    is_spared = false;
    return run_to_end(pipeline, scenario);
}

const struct scenario log_scenarios[] = {
    {"ids as JSON",
     after_a_torn_line,
     {"<lines:log", "|match:patterns,ids", ">lines:out,part=0", ">jsonl:torn.jsonl,append"},
     .output = "1\n",
     .only = " malloc calloc realloc "},
    {"senders", start_and_abort, {"<udp:127.0.0.1:0,sender", ">jsonl:out"}, .only = " calloc "},
    {0},
};
