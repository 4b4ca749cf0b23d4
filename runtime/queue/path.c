#include "path.h"

#include "mailbox.h"
#include "reader.h"
#include "writer.h"

#include <stdlib.h>

void mr_path_open(struct mr_path *path, struct mr_run *run, struct mr_stages *stages,
                  const struct mr_devices *devices)
{
    path->run = run;
    path->stages = stages;
    path->devices = devices;
    pthread_mutex_init(&path->sessions_mutex, NULL);
    pthread_mutex_init(&path->pool.mutex, NULL);
}

void mr_path_close(struct mr_path *path)
{
    for (uint32_t i = 0; i < path->writer_count; i++)
        mr_writer_free(path->writers[i]);
    for (uint32_t i = 0; i < path->reader_count; i++)
        mr_reader_free(path->readers[i]);
    for (uint32_t i = 0; i < path->mailbox_count; i++)
        free(path->mailboxes[i]);
    free(path->pool.extents);
    pthread_mutex_destroy(&path->sessions_mutex);
    pthread_mutex_destroy(&path->pool.mutex);
}

struct mr_progress mr_queue_progress(const struct mr_path *path, uint32_t queue)
{
    struct mr_progress progress;
    if (queue < path->writer_count) {
        progress.delivered = mr_writer_delivered(path->writers[queue]);
        progress.accepted = mr_writer_accepted(path->writers[queue]);
    } else if (queue < mr_first_session(path)) {
        progress = mr_mailbox_progress(path->mailboxes[queue - path->writer_count]);
    } else {
        struct mr_counts counts = mr_counts_of_session(&path->session_counts[queue]);
        progress = (struct mr_progress){counts.sequence, mr_verdict_count(&counts)};
    }
    return progress;
}

struct mr_progress mr_path_progress(const struct mr_path *path)
{
    struct mr_progress sum = {0, 0};
    for (uint32_t i = 0; i < path->writer_count; i++) {
        struct mr_progress progress = mr_queue_progress(path, i);
        sum.accepted += progress.accepted;
        sum.delivered += progress.delivered;
    }
    return sum;
}

/* Adds what their clients say that they have written to *accepted. */
static bool sessions_have_work(struct mr_path *path, uint64_t *accepted)
{
    bool has_work = false;
    pthread_mutex_lock(&path->sessions_mutex);
    for (uint32_t i = mr_first_session(path); i < mr_queue_count(path); i++) {
        if (!path->sessions[i])
            continue;
        uint64_t claimed = path->sessions[i]->accepted & ~MR_CLOSED;
        struct mr_progress progress = mr_queue_progress(path, i);
        has_work |= progress.delivered < mr_max(claimed, progress.accepted);
        *accepted += claimed;
    }
    pthread_mutex_unlock(&path->sessions_mutex);
    return has_work;
}

bool mr_path_is_busy(struct mr_path *path, uint64_t *accepted, bool *has_work)
{
    uint64_t before = *accepted;
    *accepted = 0;
    for (uint32_t i = 0; i < path->writer_count; i++)
        *accepted += mr_writer_accepted(path->writers[i]);
    *has_work = sessions_have_work(path, accepted) || mr_mailboxes_are_attached(path) ||
                mr_mailboxes_are_owed(path);
    for (uint32_t i = 0; i < path->writer_count && !*has_work; i++)
        *has_work = mr_writer_has_work(path->writers[i]);
    return *has_work || *accepted != before;
}

void mr_path_tell_parked(struct mr_path *path, bool is_parked)
{
    for (uint32_t i = 0; i < path->writer_count; i++)
        path->writers[i]->header->is_parked = is_parked;
    pthread_mutex_lock(&path->sessions_mutex);
    for (uint32_t i = mr_first_session(path); i < mr_queue_count(path); i++)
        if (path->sessions[i])
            path->sessions[i]->is_parked = is_parked;
    pthread_mutex_unlock(&path->sessions_mutex);
}

uint32_t mr_path_only_part(const struct mr_path *path, uint32_t completion_ring)
{
    const uint32_t none = MR_MAX_PARTS + 1;
    uint32_t only_part = mr_queue_count(path) > path->writer_count ? 0 : none;
    for (uint32_t i = 0; i < path->reader_count; i++) {
        const mr_reader *reader = path->readers[i];
        if (mr_reads_host_bytes(reader) &&
            path->stages->branches[reader->branch].completion_ring == completion_ring)
            only_part = only_part == none || only_part == reader->only_part ? reader->only_part : 0;
    }
    return only_part;
}

uint32_t mr_path_output_flags(const struct mr_path *path)
{
    uint32_t flags = MR_SKIPS_WRITE_BACK | (path->has_device_reader ? MR_READS_ON_DEVICE : 0);
    for (uint32_t i = 0; i < path->reader_count; i++)
        if (mr_reads_host_bytes(path->readers[i]))
            flags &= ~(uint32_t)MR_SKIPS_WRITE_BACK;
    return flags;
}
