/* Stands in for an application's kernel: one thread of it is a client of another pipeline. */
#define MR_STAGE_EXTRA_BYTES 64

#include <millrace/stage.h>

#include "asker.h"

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes in = mr_input(call);
    struct errand errand;
    struct mr_answer answer;
    struct report report = {0, 0, 0, 0, 0, 0};
    memcpy(&errand, in.data, sizeof errand);
    memset(&answer, 0, sizeof answer);
    if (errand.times == 0)
        report.rc = mr_await(errand.mailbox, errand.timeout_ns, &answer);
    for (; report.answers < errand.times && report.rc == 0; report.answers += report.rc == 0)
        report.rc = mr_ask(errand.mailbox, in.data + sizeof errand, in.size - sizeof errand,
                           errand.tag, errand.timeout_ns, &answer);
    report.status = answer.status;
    report.word = answer.word;
    report.part_count = report.rc == 0 ? answer.part_count : 0;
    report.last_size = (uint32_t)answer.size;

    uint64_t size = sizeof report;
    for (uint32_t i = 0; i < report.part_count; i++)
        size += mr_answer_part(&answer, i).size;
    struct mr_buffer out = mr_rewrite(call, size);
    if (out.size != size)
        return MR_FAIL;
    memcpy(out.data, &report, sizeof report);
    uint8_t *to = out.data + sizeof report;
    for (uint32_t i = 0; i < report.part_count; i++) {
        struct mr_bytes part = mr_answer_part(&answer, i);
        memcpy(to, part.data, part.size);
        to += part.size;
    }
    return MR_PASS;
}
