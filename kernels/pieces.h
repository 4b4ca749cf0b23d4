/* Shares the work on one batch among workers: a long fetch, a stage's slices, a long write-back.
 *
 * The work is numbered in pieces, and its holders draw them from a counter. A holder recruits idle
 * workers by sending them the batch's header. The last holder to finish goes on with the batch. */
#ifndef MILLRACE_KERNELS_PIECES_H
#define MILLRACE_KERNELS_PIECES_H

#include "batch.h"

#define MR_PIECE_BYTES (64U << 10)
#define MR_LOCAL_PIECES 2 /* of a copy; so few are not worth sharing */
#define MR_COPIERS 8      /* fill the link; more only get in each other's way */
#define MR_RECRUITS 32    /* at most, at a time */
#define MR_TIME_IS_UP UINT64_MAX

/* Each thread has its own copy. */
struct mr_pieces {
    uint64_t total;
    uint64_t next;  /* unless they are shared */
    uint64_t first; /* of the entry */
    uint32_t entry; /* of memory->pieces, where the latest piece was found */
    uint32_t phase;
    bool is_shared, is_cut_short;
};

MR_FN uint32_t mr_pieces_in(uint32_t bytes)
{
    return (bytes + MR_PIECE_BYTES - 1) / MR_PIECE_BYTES;
}

/* The bytes that one piece has, of a copy of `bytes`. */
MR_FN uint32_t mr_piece_bytes(uint32_t bytes, uint32_t piece)
{
    return (uint32_t)mr_min(bytes - mr_min(bytes, (uint64_t)piece * MR_PIECE_BYTES),
                            MR_PIECE_BYTES);
}

/* Begins or joins the work of a phase, once each thread has filled its part of memory->pieces. */
MR_FN struct mr_pieces mr_pieces_open(struct mr_worker *worker, uint32_t phase, uint32_t entries,
                                      uint32_t most_local)
{
    struct mr_pieces pieces = {0, 0, 0, 0, phase, mr_batch_of(worker)->phase == phase, false};
    mr_worker_sync(worker);
    MR_ROLLED
    for (uint32_t i = 0; i < entries; i++)
        pieces.total += worker->memory->pieces[i];
    if (pieces.is_shared || pieces.total <= most_local)
        return pieces;
    if (worker->lane == 0) {
        mr_store_relaxed(&mr_batch_saved(worker, 0)->next_piece, 0);
        mr_store_relaxed(&mr_batch_saved(worker, 0)->holders, 1);
    }
    mr_batch_save(worker);
    pieces.is_shared = true;
    return pieces;
}

/* Sends the header to workers that wait, until the batch has `wanted` holders. The producer's do
 * not wait on their ring, so it counts as having some spare while it is empty. One thread. */
MR_FN void mr_pieces_recruit(const struct mr_worker *worker, uint32_t phase, uint64_t wanted)
{
    struct mr_hop *hop = mr_own_hop(worker);
    uint64_t *holders = &mr_batch_saved(worker, 0)->holders;
    uint64_t tail = mr_load_relaxed(&hop->tail), head = mr_load_relaxed(&hop->head);
    uint64_t held = mr_load_relaxed(holders);
    if (worker->launch.hop == 0 && head == tail)
        head += MR_COPIERS;
    if (held >= wanted || head <= tail)
        return;
    uint32_t count = (uint32_t)mr_min(mr_min(head - tail, wanted - held), MR_RECRUITS);
    if (!mr_atomic_swap_if(&hop->tail, tail, tail + count))
        return;
    mr_post_add(holders, count);
    mr_ring_send_headers(worker, tail, count, mr_batch_of(worker), phase);
}

/* Draws the next shared piece for a group, of which a worker has `groups`. One thread of it. */
MR_FN uint64_t mr_pieces_draw(const struct mr_worker *worker, const struct mr_pieces *pieces,
                              uint32_t groups, uint32_t most_holders, bool is_first)
{
    if (!is_first && mr_time_slice_is_over(worker))
        return MR_TIME_IS_UP;
    uint64_t piece = mr_fetch_add(&mr_batch_saved(worker, 0)->next_piece, 1);
    if (worker->lane == 0 && piece + groups < pieces->total) {
        uint32_t left = (uint32_t)mr_min(pieces->total - piece, 1U << 30);
        mr_pieces_recruit(worker, pieces->phase, mr_min((left - 1) / groups + 1, most_holders));
    }
    return piece;
}

/* Sets pieces->entry, and returns the piece's number within it. Pieces must come in order. */
MR_FN uint32_t mr_pieces_find(const struct mr_worker *worker, struct mr_pieces *pieces,
                              uint64_t piece)
{
    while (piece - pieces->first >= worker->memory->pieces[pieces->entry])
        pieces->first += worker->memory->pieces[pieces->entry++];
    return (uint32_t)(piece - pieces->first);
}

/* Gives the whole worker its next piece of a copy, or returns false. */
MR_FN bool mr_pieces_next(struct mr_worker *worker, struct mr_pieces *pieces, uint32_t *number)
{
    uint64_t piece = pieces->next++;
    if (pieces->is_shared && worker->lane == 0)
        piece = mr_pieces_draw(worker, pieces, 1, MR_COPIERS, piece == 0);
    if (pieces->is_shared)
        piece = mr_worker_share(worker, piece);
    pieces->is_cut_short = piece == MR_TIME_IS_UP;
    if (piece >= pieces->total)
        return false;
    *number = mr_pieces_find(worker, pieces, piece);
    return true;
}

/* Returns whether all the work is done, and the batch is this worker's to go on with. */
MR_FN bool mr_pieces_close(struct mr_worker *worker, const struct mr_pieces *pieces)
{
    mr_worker_sync(worker);
    if (!pieces->is_shared)
        return true;
    if (pieces->is_cut_short) {
        if (worker->lane == 0)
            mr_ring_send_back(worker, mr_batch_of(worker), pieces->phase);
        return false;
    }
    /* [join] The last holder sees the work of all. */
    uint64_t *holders = &mr_batch_saved(worker, 0)->holders;
    return mr_worker_any(worker,
                         worker->lane == 0 && mr_atomic_add_ordered(holders, UINT64_MAX) == 1);
}

#endif
