/* Three workers share the pieces of one batch: a long fetch, slices, or a long write-back.
 * Its header is only counted here, since ring.pml shows how it travels. */
#include "common.inc"

/* Settings */
#define SHARED 1

/* Planted bugs */
#define COUNTERS_NOT_RESET 2
#define DRAW_NOT_ATOMIC 3
#define HEADER_WITHOUT_FENCE 4
#define RECRUIT_COUNTED_LATE 5
#define LETS_GO_WHEN_TIME_IS_UP 6
#define FIRST_DRAW_HEEDS_TIME 7
#define JOIN_WITHOUT_RELEASE 8
#define FIRST_HOLDER_GOES_ON 9

promise(right_batch);
promise(run_once);
promise(all_work_seen); /* by the one holder that goes on with the batch */

#define PIECES 4
#define MOST_HOLDERS 3

#define SAVED PIECES /* the words before it are the pieces' */
#define WORDS 5
#include "memory.inc"

byte next_piece = PIECES, holders; /* struct mr_saved, as its last use has left it */
byte headers;                      /* in the ring */
byte drawn;                        /* a bit for each piece */
bool has_gone_on;

inline recruit() /* mr_pieces_recruit, which may find no worker idle */
{
    if
    :: d_step {
           piece + 1 < PIECES && holders < MOST_HOLDERS;
           holders = holders + !is(RECRUIT_COUNTED_LATE)
       }
       d_step { fence_unless(HEADER_WITHOUT_FENCE); headers++ } /* [hop] */
       holders = holders + is(RECRUIT_COUNTED_LATE)
    :: true
    fi
}

inline close() /* mr_pieces_close */
{
    d_step { /* [join] */
        fence_unless(JOIN_WITHOUT_RELEASE);
        holders--;
        if
        :: holders == 0 || is(FIRST_HOLDER_GOES_ON) ->
           require(all_work_seen, !has_gone_on && load(0) && load(1) && load(2) && load(3));
           has_gone_on = true
        :: else
        fi;
        piece = 0
    }
}

proctype worker(bool is_opener)
{
    byte piece;
    bool has_drawn;
    if
    :: d_step { /* mr_pieces_open */
           is_opener;
           next_piece = (is(COUNTERS_NOT_RESET) -> next_piece : 0);
           holders = 1;
           post(SAVED, true)
       }
    :: !is_opener ->
end:   atomic {
           headers;
           headers--;
           has_drawn = false;
           require(right_batch, load(SAVED)) /* mr_batch_restore */
       }
    fi;
    do /* mr_pieces_next */
    :: d_step { /* mr_pieces_draw */
           piece = next_piece;
           next_piece = next_piece + !is(DRAW_NOT_ATOMIC);
           has_drawn = true
       }
       if
       :: piece >= PIECES -> close(); goto end
       :: else
       fi;
       next_piece = max(next_piece, piece + 1);
       recruit();
       d_step {
           require(run_once, !(drawn & 1 << piece));
           drawn = drawn | 1 << piece;
           post(piece, true);
           piece = 0
       }
    :: has_drawn || is(FIRST_DRAW_HEEDS_TIME) -> /* its time slice is over */
accept:
       if
       :: d_step { !is(LETS_GO_WHEN_TIME_IS_UP) && fence; headers++ } /* mr_ring_send_back */
       :: is(LETS_GO_WHEN_TIME_IS_UP) -> close()
       fi;
       goto end
    od
}

proctype next_hop()
{
    has_gone_on
}

init
{
    atomic {
        read_variant();
        run worker(true); run worker(false); run worker(false); run next_hop(); run memory()
    }
}
