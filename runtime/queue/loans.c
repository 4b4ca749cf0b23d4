#include "reader.h"

#include <stdlib.h>

struct mr_loan {
    struct mr_loan *next;
    struct mr_mark *mark; /* made at its first use, and kept for the next */
    bool is_marked;
    size_t first_part;
    uint64_t ends[MR_MAX_QUEUES]; /* the messages below these are free once it is */
};

/* Loans can overlap for ever, so their parts go round a ring. A borrow's parts never wrap. */
static void place_parts(mr_reader *reader)
{
    struct mr_loans *loans = &reader->loans;
    size_t oldest = loans->held ? loans->first_held->first_part : 0, next = reader->parts_lent;
    bool is_at_end = next >= oldest && MR_PART_CAPACITY - next < MR_MAX_PARTS;
    if (!loans->held || (is_at_end && oldest > MR_MAX_PARTS))
        next = 0;
    reader->parts_lent = loans->next_part = next;
    reader->parts_end = next < oldest ? oldest - 1 : MR_PART_CAPACITY;
}

int mr_loans_prepare(mr_reader *reader)
{
    struct mr_loans *loans = &reader->loans;
    pthread_mutex_lock(&loans->mutex);
    if (!loans->spare)
        loans->spare = calloc(1, sizeof *loans->spare);
    place_parts(reader);
    bool is_ready = loans->spare;
    pthread_mutex_unlock(&loans->mutex);
    return is_ready ? 0 : mr_fail(MR_ENOMEM, "no memory for a loan");
}

static void add_loan(struct mr_loans *loans)
{
    struct mr_loan *loan = loans->spare;
    loans->spare = loan->next;
    loan->next = NULL;
    loan->is_marked = false;
    loan->first_part = loans->next_part;
    *(loans->oldest ? &loans->newest->next : &loans->oldest) = loan;
    loans->newest = loan;
    if (loans->held++ == 0)
        loans->first_held = loan;
}

void mr_loans_note(mr_reader *reader, bool has_lent)
{
    struct mr_loans *loans = &reader->loans;
    uint64_t unlent[MR_MAX_QUEUES];
    pthread_mutex_lock(&loans->mutex);
    if (has_lent)
        add_loan(loans);
    /* Messages that were passed over are freed with the loan before them. */
    uint64_t *ends = loans->oldest ? loans->newest->ends : unlent;
    for (uint32_t i = 0; i < reader->path->writer_count; i++)
        ends[i] = reader->cursors[i].counts.sequence;
    if (!loans->oldest)
        mr_reader_free_up_to(reader, ends);
    pthread_mutex_unlock(&loans->mutex);
}

static void drop_loan(struct mr_loans *loans, struct mr_loan **link)
{
    struct mr_loan *loan = *link;
    *link = loan->next;
    loan->next = loans->spare;
    loans->spare = loan;
}

/* The last of the `count` stands for them all, and takes the mark. */
static int return_loans(mr_reader *reader, unsigned count, void *const *stream)
{
    struct mr_loans *loans = &reader->loans;
    struct mr_loan *last = loans->first_held, **link = &loans->oldest;
    for (unsigned i = 1; i < count; i++)
        last = last->next;
    const struct mr_device *device = reader->path->devices->list;
    int rc = stream ? device->ops->mark(device, *stream, &last->mark) : 0;
    if (rc < 0)
        return rc;
    last->is_marked = stream;
    while (*link != loans->first_held)
        link = &(*link)->next;
    while (*link != last)
        drop_loan(loans, link);
    loans->first_held = last->next;
    loans->held -= count;
    return 0;
}

int mr_loans_return(mr_reader *reader, unsigned count, void *const *stream)
{
    struct mr_loans *loans = &reader->loans;
    int rc = 0;
    pthread_mutex_lock(&loans->mutex);
    count = count == MR_ALL ? loans->held : count;
    if (count > loans->held)
        rc = mr_fail(MR_EINVAL, "%u borrows cannot be given back, since %u are on loan", count,
                     loans->held);
    else if (count)
        rc = return_loans(reader, count, stream);
    pthread_mutex_unlock(&loans->mutex);
    if (mr_loans_collect(reader))
        mr_waker_wake(reader->path->launcher_waker);
    return rc;
}

bool mr_loans_collect(mr_reader *reader)
{
    struct mr_loans *loans = &reader->loans;
    pthread_mutex_lock(&loans->mutex);
    for (struct mr_loan *loan; (loan = loans->oldest) != loans->first_held;) {
        if (loan->is_marked && !reader->path->devices->list->ops->has_passed(loan->mark))
            break;
        mr_reader_free_up_to(reader, loan->ends);
        drop_loan(loans, &loans->oldest);
    }
    bool is_waiting = loans->oldest != loans->first_held;
    pthread_mutex_unlock(&loans->mutex);
    return is_waiting;
}

void mr_loans_close(mr_reader *reader)
{
    struct mr_loans *loans = &reader->loans;
    for (uint32_t spins = 0; mr_loans_collect(reader); spins++)
        mr_pause(spins);
    pthread_mutex_lock(&loans->mutex);
    while (loans->oldest)
        drop_loan(loans, &loans->oldest);
    loans->first_held = NULL;
    loans->held = 0;
    for (struct mr_loan *loan; (loan = loans->spare); free(loan)) {
        loans->spare = loan->next;
        if (loan->mark)
            reader->path->devices->list->ops->unmark(loan->mark);
    }
    pthread_mutex_unlock(&loans->mutex);
}
