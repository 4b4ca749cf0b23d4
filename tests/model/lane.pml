/* One lane, from the writer through the producer and a consumer to the reader: its rings, and the
 * express messages in its bells. The stream has no end, so every count and lap wraps. */
#include "common.inc"

/* Settings */
#define GPU 1 /* a warp loads a whole bell before it forwards any word */
#define CPU 2 /* loads and forwards interleave, and the head is forwarded last */

/* Planted bugs */
#define HEAD_FORWARDED_WHILE_LOADING 3
#define RING_OVERFILLED 4
#define EXPRESS_BEFORE_RELEASE 5
#define STALE_WORD_KEPT 6
#define LAP_WRAPS_TO_ZERO 7
#define CONSUMER_TRUSTS_HEAD 8
#define READER_TRUSTS_HEAD 9
#define CUT_PASSES_TORN_EXPRESS 10
#define SPILL_COUNTS_A_LAP 11
#define ANNOUNCE_FORGETS_LAP 12

promise(taken_once);    /* a hop takes each message once, between its commit and its release */
promise(right_content); /* and finds there the whole of the message that is next in order */

#define ENTRIES 2
#define COUNTS 4
#define LAPS 4     /* with 3, a cleared word can arrive a whole cycle late */
#define LAPS_OUT 2 /* a consumer rewrites every word */

#define next(n) ((n + 1) % COUNTS)
#define past(a, b) ((a + COUNTS - b) % COUNTS) /* mr_head_messages_past */
#define next_lap(l, last) (l == last -> !is(LAP_WRAPS_TO_ZERO) : l + 1) /* mr_express_next_lap */

/* What message n holds. Once it is released, every copy of that turns to rubbish, which is 0. */
#define content(n) (n + 1)

#define DESCRIPTORS 0
#define ITEMS 1
#define RESULTS 2
byte rings[3 * ENTRIES];
#define entry(ring, n) rings[ring * ENTRIES + n % ENTRIES]

byte accepted, released;
#define newest past(accepted, 1)
#define is_live(n) (past(n, released) < past(accepted, released))

/* ---- Bells ---- */

/* A word has a lap, then a count (in the head) or a content, then a size (in the header). */
#define HEAD 0
#define HEADER 1
#define TAIL 2 /* which only a long message fills */
#define word(l, v, is_long) (l + 8 * (v) + 64 * (is_long))
#define lap_of(w) (w & 7)
#define value_of(w) (w >> 3 & 7)
#define is_long(w) (w >> 6)

#define INBOUND 0
#define DEVICE 3
#define OUTBOUND 6
#define SEEN 9 /* added to a bell: the copy that its leader has loaded */
#define PRODUCER (INBOUND + SEEN)
#define CONSUMER (DEVICE + SEEN)
byte words[15];

#define head_lap(b) lap_of(words[b + HEAD])
#define head_count(b) value_of(words[b + HEAD])
#define is_whole(b) /* mr_express_is_whole */ \
    (lap_of(words[b + HEADER]) == head_lap(b) && \
     (!is_long(words[b + HEADER]) || lap_of(words[b + TAIL]) == head_lap(b)))
#define holds(b, n) \
    (value_of(words[b + HEADER]) == content(n) && \
     (!is_long(words[b + HEADER]) || value_of(words[b + TAIL]) == content(n)))

/* ---- Looking: mr_leader_look ----
 *
 * A look loads each word of a bell once, in any order and at any time. Only its order against the
 * stores to that word matters. So a store chooses whether the load came just before it, and the
 * look's last step makes the loads that remain. That loses no behaviour, and saves most states. */

byte loaded; /* a bit for each word of the two bells that the present looks have loaded */
#define is_loaded(at) (loaded >> (at) & 1)
#define is_new(at) (words[at + SEEN] != words[at])
#define has_news(b) (loaded >> b & 7 || is_new(b + HEAD) || is_new(b + HEADER) || is_new(b + TAIL))

inline load(at) /* mr_watch */
{
    words[at + SEEN] = (is_loaded(at) -> words[at + SEEN] : words[at]);
    loaded = loaded | 1 << (at)
}

#define store(at, value) \
    if \
    :: d_step { !is_loaded(at) && words[at] != value; load(at); words[at] = value } \
    :: words[at] = value \
    fi

/* ---- The writer ---- */

#define has_space (past(accepted, released) < ENTRIES + is(RING_OVERFILLED))

inline claim() /* mr_claim, and the swap in mr_writer_commit */
{
    entry(DESCRIPTORS, accepted) = content(accepted);
    accepted = next(accepted)
}

proctype writer()
{
    byte lap;
    bool was_long;
    do
    :: atomic { has_space; claim(); store(INBOUND + HEAD, word(lap, accepted, 0)) } /* [submit] */
    :: atomic {
           released == accepted || is(EXPRESS_BEFORE_RELEASE) && has_space; /* may_go_express */
           claim();
           lap = next_lap(lap, LAPS); /* write_express */
           if
           :: store(INBOUND + TAIL, word(lap, content(newest), 0)); was_long = true
           :: was_long && !is(STALE_WORD_KEPT) -> store(INBOUND + TAIL, 0); was_long = false
           :: !was_long || is(STALE_WORD_KEPT) -> was_long = false
           fi
       }
       store(INBOUND + HEADER, word(lap, content(newest), was_long));
       store(INBOUND + HEAD, word(lap, accepted, 0)) /* [submit] */
    :: released == newest -> released == accepted /* the last must come out with none to push it */
    od
}

/* ---- What both leaders do ---- */

#define has_express(seen) (head_lap(seen) != lap_in) /* mr_has_express */
#define announcement word((is(ANNOUNCE_FORGETS_LAP) -> 0 : lap_out), done, 0)
#define cut_jobs(seen) /* mr_leader_cut */ \
    cut = (!has_express(seen) || is(CUT_PASSES_TORN_EXPRESS) -> head_count(seen) : cut)

inline run_job(from, to) /* mr_hop_run and mr_leader_retire, for the oldest message */
{
    require(taken_once, is_live(done));
    entry(to, done) = entry(from, done);
    done = next(done)
}

inline count_express() /* the end of mr_hop_express */
{
    require(taken_once, done == cut);
    cut = next(cut);
    done = cut
}

/* ---- The producer ---- */

#define is_warp (!is(CPU) && !is(HEAD_FORWARDED_WHILE_LOADING))
#define has_looked ((loaded >> INBOUND & 7) == 7)
#define express_head word(head_lap(PRODUCER), next(cut), 0)

/* mr_hop_glimpse. The stores have no order. */
#define owes_word(k) (is_loaded(INBOUND + k) && words[DEVICE + k] != words[PRODUCER + k])
#define owes_head \
    (is_loaded(INBOUND + HEAD) && has_express(PRODUCER) && words[DEVICE + HEAD] != express_head && \
     !is(CPU))
#define may_forward (has_looked || !is_warp)

proctype producer()
{
    byte cut, done, lap_in, lap_out;
    do
    :: d_step {
           !has_looked && (has_news(INBOUND) || done != cut);
           load(INBOUND + HEAD);
           load(INBOUND + HEADER);
           load(INBOUND + TAIL)
       }
    :: d_step { !is_warp && !is_loaded(HEAD) && is_new(HEAD); load(INBOUND + HEAD) }
    :: d_step { !is_warp && !is_loaded(HEADER) && is_new(HEADER); load(INBOUND + HEADER) }
    :: d_step { !is_warp && !is_loaded(TAIL) && is_new(TAIL); load(INBOUND + TAIL) }
    :: atomic { may_forward && owes_head; store(DEVICE + HEAD, express_head) }
    :: atomic { may_forward && owes_word(HEADER); store(DEVICE + HEADER, words[PRODUCER + HEADER]) }
    :: atomic { may_forward && owes_word(TAIL); store(DEVICE + TAIL, words[PRODUCER + TAIL]) }
    :: atomic { /* the rest of a round of mr_leader_next */
           has_looked && !owes_head && !owes_word(HEADER) && !owes_word(TAIL);
           if
           :: has_express(PRODUCER) && is_whole(PRODUCER) -> /* mr_hop_express */
              store(DEVICE + HEAD, express_head);            /* the same again, but on the cpu */
              lap_in = head_lap(PRODUCER);
              lap_out = lap_in;
              count_express()
           :: else
           fi;
           if
           :: done != cut ->
              run_job(DESCRIPTORS, ITEMS);
              store(DEVICE + HEAD, announcement) /* mr_leader_announce */
           :: else
           fi;
           cut_jobs(PRODUCER);
           loaded = loaded & ~(7 << INBOUND)
       }
    od
}

/* ---- The consumer ---- */

#define may_serve (has_express(CONSUMER) && (is_whole(CONSUMER) || is(CONSUMER_TRUSTS_HEAD)))

/* mr_express_ring. The stores have no order, and the reader may release before the last. */
#define ringing (is_live(past(done, 1)) -> content(past(done, 1)) : 0)
#define ring(k, value) \
    d_step { to_ring >> k & 1; words[OUTBOUND + k] = value; to_ring = to_ring & ~(1 << k) }

proctype consumer()
{
    byte cut, done, lap_in, lap_out, to_ring;
    bool rings_long;
    do
    :: atomic { /* a round of mr_leader_next */
           !to_ring && (has_news(DEVICE) || done != cut);
           d_step {
               load(DEVICE + HEAD);
               load(DEVICE + HEADER);
               load(DEVICE + TAIL);
               loaded = loaded & ~(7 << DEVICE);
               rings_long = false
           }
           if
           :: may_serve -> /* mr_hop_express */
              require(right_content, holds(CONSUMER, cut));
              lap_in = head_lap(CONSUMER);
              if
              :: entry(ITEMS, cut) = value_of(words[CONSUMER + HEADER]); /* mr_express_spill */
                 lap_out = (is(SPILL_COUNTS_A_LAP) -> next_lap(lap_out, LAPS_OUT) : lap_out)
              :: lap_out = next_lap(lap_out, LAPS_OUT); /* mr_express_run */
                 count_express();
                 to_ring = 7;
                 if
                 :: rings_long = true
                 :: skip
                 fi
              fi
           :: else
           fi;
           if
           :: done != cut ->
              run_job(ITEMS, RESULTS);
              words[OUTBOUND + HEAD] = announcement /* mr_leader_announce */
           :: else
           fi;
           cut_jobs(CONSUMER)
       }
    :: ring(HEAD, word(lap_out, done, 0))
    :: ring(HEADER, word(lap_out, ringing, rings_long))
    :: ring(TAIL, (rings_long -> word(lap_out, ringing, 0) : 0))
    od
}

/* ---- The reader ---- */

inline release() /* mr_cursor_advance and mr_reader_release */
{
    require(taken_once, is_live(released));
    entry(DESCRIPTORS, released) = 0;
    entry(ITEMS, released) = 0;
    entry(RESULTS, released) = 0;
    for (i : 0 .. 14) {
        words[i] = (i % 3 != HEAD && value_of(words[i]) == content(released) ->
                    words[i] & ~word(0, 7, 0) : words[i])
    }
    i = 0;
    released = next(released)
}

proctype reader()
{
    byte lap, i;
    do
    :: d_step { /* mr_cursor_find and lend_plain */
           head_count(OUTBOUND) != released && head_lap(OUTBOUND) == lap;
           require(right_content, entry(RESULTS, released) == content(released));
           release()
       }
    :: d_step { /* mr_cursor_find and take_express, which is tried until it is whole */
           head_count(OUTBOUND) != released && head_lap(OUTBOUND) != lap &&
           (is_whole(OUTBOUND) || is(READER_TRUSTS_HEAD));
           require(right_content, holds(OUTBOUND, released));
           lap = next_lap(lap, LAPS_OUT);
           release()
       }
    od
}

init
{
    atomic { read_variant(); run writer(); run producer(); run consumer(); run reader() }
}
