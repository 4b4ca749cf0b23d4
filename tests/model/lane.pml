/* One lane, from the writer through the producer and a consumer to the reader: its rings, the
 * express messages in its bells, and the vigils. The stream has no end, so every count and lap
 * wraps. */
#include "common.inc"

/* Settings. The two together have too many states. */
#define ECHOES 1 /* the echo and the producer's vigil, with a stand-in for all that follows */
#define ONWARD 2 /* the whole lane, but for those two */

/* Planted bugs, in the first setting */
#define LAP_WRAPS_TO_ZERO 3
#define BELL_KEEPS_STALE_WORD 4
#define ECHO_KEEPS_STALE_WORD 5
#define ECHO_BEFORE_BELL 6
#define ECHO_SOMETIMES_SKIPPED 7
#define VIGIL_TAKES_ANY_OTHER_LAP 8
#define VIGIL_TRUSTS_HEAD 9
#define LAP_READ_BEFORE_TURN 10
#define LOOK_BEGINS_IN_VIGIL 11
#define PRODUCER_TRUSTS_HEAD 12
#define TAKE_COUNTS_ALL_OF_HEAD 13

/* and in the second */
#define RING_OVERFILLED 14
#define EXPRESS_BEFORE_RELEASE 15
#define FORWARD_SKIPS_UNUSED_WORD 16
#define CONSUMER_TRUSTS_HEAD 17
#define LISTENER_TRUSTS_HEAD 18
#define READER_TRUSTS_HEAD 19
#define CUT_PASSES_TORN_EXPRESS 20
#define SPILL_COUNTS_A_LAP 21
#define ANNOUNCE_FORGETS_LAP 22

#define has_echo (is(ECHOES) || variant > ONWARD && variant < RING_OVERFILLED)

promise(taken_once);    /* a hop takes each message once, between its commit and its release */
promise(right_content); /* and finds there the whole of the message that is next in order */

#define ENTRIES 2
#define COUNTS 4
#define LAPS 4     /* with 3, a team's copy of the echo can be a whole cycle old */
#define LAPS_OUT 2 /* a consumer rewrites every word, and the reader keeps no copy */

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
#define is_live(n) (past(n, released) < past(accepted, released))
#define content_before(n) (is_live(past(n, 1)) -> content(past(n, 1)) : 0)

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
#define ECHO 3
#define DEVICE 6
#define OUTBOUND 9
#define SEEN 12 /* added to a bell: the copy that a kernel is loading */
#define PRODUCER (INBOUND + SEEN)
#define CONSUMER (DEVICE + SEEN)
#define WORDS 21
byte words[WORDS];

#define bit(at) (1 << (at))
#define bits(b) (7 << (b))

#define head_lap(b) lap_of(words[b + HEAD])
#define head_count(b) value_of(words[b + HEAD])
#define is_whole(b) /* mr_express_is_whole */ \
    (lap_of(words[b + HEADER]) == head_lap(b) && \
     (!is_long(words[b + HEADER]) || lap_of(words[b + TAIL]) == head_lap(b)))
#define holds(b, n) \
    (value_of(words[b + HEADER]) == content(n) && \
     (!is_long(words[b + HEADER]) || value_of(words[b + TAIL]) == content(n)))

/* ---- Reading a bell: mr_leader_look, mr_vigil_read and mr_vigil_listen ----
 *
 * A read loads each word of a bell once, in any order and at any time. Only its order against the
 * stores to that word matters. So a store chooses whether the load came just before it, and the
 * read's last step makes the loads that remain. That loses no behaviour, and saves most states. */

short unread; /* the words that present reads have yet to load */

inline load(at)
{
    words[at + SEEN] = (unread & bit(at) -> words[at] : words[at + SEEN]);
    unread = unread & ~bit(at)
}

inline finish_read(b)
{
    load(b + HEAD);
    load(b + HEADER);
    load(b + TAIL)
}

inline forget(b)
{
    words[b + SEEN + HEAD] = 0;
    words[b + SEEN + HEADER] = 0;
    words[b + SEEN + TAIL] = 0;
    unread = unread & ~bits(b)
}

inline begin_read(b)
{
    forget(b);
    unread = unread | bits(b)
}

#define store(at, value) \
    if \
    :: d_step { unread & bit(at) && words[at] != value; load(at); words[at] = value } \
    :: words[at] = value \
    fi

/* Makes one of the stores that a process owes, if it may. They have no other order. */
#define ring(at, may, value) \
    atomic { \
        owed & bit(at) && may; \
        store(at, value); \
        owed = owed & ~bit(at); \
        rings_long = rings_long && owed \
    }

/* ---- The writer ---- */

#define has_space (past(accepted, released) < ENTRIES + is(RING_OVERFILLED))

inline claim() /* mr_claim, and the swap in mr_writer_commit */
{
    entry(DESCRIPTORS, accepted) = content(accepted);
    accepted = next(accepted)
}

#define has_rung(b) (!(owed & bits(b)))
#define may_ring (has_rung(ECHO) || !is(ECHO_BEFORE_BELL))
#define may_echo (has_rung(INBOUND) || is(ECHO_BEFORE_BELL))
#define written_header word(lap, content_before(accepted), rings_long)
#define written_tail (rings_long -> word(lap, content_before(accepted), 0) : 0)
#define spare_tail(b, bug) owed = (!words[b + TAIL] || is(bug) -> owed & ~bit(b + TAIL) : owed)

/* A short message clears the tail that a long one has left. The count in an echo's head is left
 * out: all that it can do is end a vigil, and here a vigil may end after any turn. */
proctype writer()
{
    byte lap, owed;
    bool rings_long;
    do
    :: atomic { /* announce, for an ordinary message: [submit] */
           !owed && has_space;
           claim();
           store(INBOUND + HEAD, word(lap, accepted, 0))
       }
    :: atomic { /* may_go_express and pack_express */
           !owed && (released == accepted || is(EXPRESS_BEFORE_RELEASE) && has_space);
           claim();
           lap = next_lap(lap, LAPS);
           owed = bits(INBOUND) | bits(ECHO);
           if
           :: rings_long = true
           :: spare_tail(INBOUND, BELL_KEEPS_STALE_WORD); spare_tail(ECHO, ECHO_KEEPS_STALE_WORD)
           :: is(ECHO_SOMETIMES_SKIPPED) -> owed = bits(INBOUND)
           fi;
           owed = (has_echo -> owed : owed & bits(INBOUND))
       }
    :: ring(INBOUND + TAIL, may_ring, written_tail)
    :: ring(INBOUND + HEADER, may_ring, written_header)
    :: ring(INBOUND + HEAD, may_ring && (owed & bits(INBOUND)) == bit(INBOUND + HEAD),
            word(lap, accepted, 0)) /* [submit] */
    :: ring(ECHO + TAIL, may_echo, written_tail)
    :: ring(ECHO + HEADER, may_echo, written_header)
    :: ring(ECHO + HEAD, may_echo, word(lap, 0, 0))
    :: !owed && past(accepted, released) == 1 -> /* the last must come out with none to push it */
       released == accepted
    od
}

/* ---- What both leaders do ---- */

#define has_express(b) (head_lap(b) != lap_in) /* mr_has_express */
#define announcement word((is(ANNOUNCE_FORGETS_LAP) -> 0 : lap_out), done, 0)
#define cut_jobs(seen) /* mr_leader_cut */ \
    cut = (!has_express(seen) || is(CUT_PASSES_TORN_EXPRESS) -> head_count(seen) : cut)

/* A round that would change nothing is left out, so that a lost message shows as a deadlock. */
#define has_news(b) \
    ((unread & bits(b)) != bits(b) || done != cut || \
     (has_express(b) -> is_whole(b) : head_count(b) != cut))

/* mr_express_forward and mr_express_ring give every word the lap. The reader may release the
 * message before the last has been stored. */
#define onward_head word(lap_out, done, 0)
#define onward_header word(lap_out, content_before(done), rings_long)
#define onward_tail word(lap_out, (rings_long -> content_before(done) : 0), 0)

inline run_job(from, to) /* mr_hop_run and mr_leader_retire, for the oldest message */
{
    require(taken_once, is_live(done));
    entry(to, done) = entry(from, done);
    done = next(done)
}

inline accept_express(seen)
{
    require(taken_once, is_live(cut) && done == cut);
    require(right_content, holds(seen, cut));
    lap_in = head_lap(seen)
}

inline pass_express(b, laps) /* mr_express_pass */
{
    lap_out = next_lap(lap_out, laps);
    cut = next(cut);
    done = cut;
    owed = bits(b)
}

/* ---- The producer ---- */

inline take_express(seen) /* mr_express_take */
{
    accept_express(seen);
    entry(ITEMS, cut) = has_echo * content(cut); /* for the stand-in */
    cut = (is(TAKE_COUNTS_ALL_OF_HEAD) && seen == PRODUCER -> past(head_count(seen), 1) : cut);
    pass_express(DEVICE, LAPS);
    is_express_last = has_echo;
    if
    :: has_echo -> owed = 0; words[DEVICE + HEAD] = onward_head
    :: else ->
       rings_long = is_long(words[seen + HEADER]);
       owed = owed & ~((is(FORWARD_SKIPS_UNUSED_WORD) && !rings_long) * bit(DEVICE + TAIL))
    fi
}

/* In a vigil, one team reads the bell and another the echo. `turn` is the bell of the team that
 * examines next. Each begins a read as its turn ends, so its copy can be older than what the other
 * has taken since. The cpu's one team makes each read within a turn, which is one such order. */
#define NO_VIGIL OUTBOUND
#define HEARD (turn + SEEN)
#define is_next_lap(b) \
    (is(VIGIL_TAKES_ANY_OTHER_LAP) -> has_express(b) : \
     head_lap(b) == next_lap((is(LAP_READ_BEFORE_TURN) -> lap_before : lap_in), LAPS))
#define hears_message (is_next_lap(HEARD) && (is_whole(HEARD) || is(VIGIL_TRUSTS_HEAD)))
#define note_lap() lap_before = is(LAP_READ_BEFORE_TURN) * lap_in

proctype producer()
{
    byte cut, done, lap_in, lap_out, lap_before, turn = NO_VIGIL;
    short owed;
    bool rings_long, is_express_last = has_echo; /* express_posted == posted */
    do
    :: atomic { /* a round of mr_leader_next */
           !owed && turn == NO_VIGIL && has_news(INBOUND);
           d_step {
               finish_read(INBOUND);
               if
               :: has_express(PRODUCER) && (is_whole(PRODUCER) || is(PRODUCER_TRUSTS_HEAD)) ->
                  take_express(PRODUCER) /* mr_hop_express */
               :: else
               fi
           }
           if
           :: done != cut ->
              run_job(DESCRIPTORS, ITEMS);
              store(DEVICE + HEAD, announcement) /* mr_leader_announce */
           :: else
           fi;
           cut_jobs(PRODUCER);
           is_express_last = is_express_last && done == cut;
           if
           :: is_express_last && !has_express(PRODUCER) -> /* mr_leader_keep_vigil */
              d_step { turn = INBOUND; note_lap(); begin_read(ECHO) }
           :: skip
           fi;
           d_step { begin_read(INBOUND) }
       }
    :: atomic { /* a turn of mr_hop_keep_vigil */
           !owed && turn != NO_VIGIL;
           d_step { finish_read(turn) }
           if
           :: is_long(words[HEARD + HEADER]) -> words[HEARD + TAIL] = 0 /* it read one line only */
           :: skip
           fi;
           d_step {
               if
               :: hears_message -> note_lap(); take_express(HEARD) /* mr_vigil_examine */
               :: else -> note_lap()
               fi;
               begin_read(turn);
               turn = INBOUND + ECHO - turn
           }
           if
           :: skip
           :: d_step { /* the last turn, and the barrier after it */
                  turn = NO_VIGIL;
                  forget(ECHO);
                  if
                  :: !is(LOOK_BEGINS_IN_VIGIL) -> begin_read(INBOUND)
                  :: else
                  fi
              }
           fi
       }
    :: ring(DEVICE + HEAD, true, onward_head)
    :: ring(DEVICE + HEADER, true, onward_header)
    :: ring(DEVICE + TAIL, true, onward_tail)
    od
}

/* ---- The consumer ---- */

#define has_next_lap(k) (lap_of(words[CONSUMER + k]) == next_lap(lap_in, LAPS))
#define wins_vote /* mr_vigil_listen */ \
    (has_next_lap(HEAD) && (has_next_lap(HEADER) && has_next_lap(TAIL) || is(LISTENER_TRUSTS_HEAD)))

inline serve() /* mr_errand_run */
{
    d_step { accept_express(CONSUMER) }
    if
    :: entry(ITEMS, cut) = value_of(words[CONSUMER + HEADER]); /* mr_express_spill */
       lap_out = (is(SPILL_COUNTS_A_LAP) -> next_lap(lap_out, LAPS_OUT) : lap_out)
    :: pass_express(OUTBOUND, LAPS_OUT); /* mr_express_run */
       if
       :: rings_long = true
       :: skip
       fi
    fi
}

#define ring_out(k, value) \
    d_step { \
        owed & bit(OUTBOUND + k); \
        words[OUTBOUND + k] = value; \
        owed = owed & ~bit(OUTBOUND + k); \
        rings_long = rings_long && owed \
    }

proctype consumer()
{
    byte cut, done, lap_in, lap_out;
    short owed;
    bool rings_long;
    do
    :: atomic {
           !owed && has_news(DEVICE);
           d_step { finish_read(DEVICE) }
           if
           :: done == cut && wins_vote -> serve() /* mr_hop_keep_vigil */
           :: if                                  /* a round of mr_leader_next */
              :: has_express(CONSUMER) && (is_whole(CONSUMER) || is(CONSUMER_TRUSTS_HEAD)) ->
                 serve() /* mr_hop_express */
              :: else
              fi;
              if
              :: done != cut ->
                 run_job(ITEMS, RESULTS);
                 words[OUTBOUND + HEAD] = announcement /* mr_leader_announce */
              :: else
              fi;
              cut_jobs(CONSUMER)
           fi;
           d_step { begin_read(DEVICE) }
       }
    :: ring_out(HEAD, onward_head)
    :: ring_out(HEADER, onward_header)
    :: ring_out(TAIL, onward_tail)
    od
}

/* ---- The reader ---- */

inline release() /* mr_cursor_advance and mr_reader_release */
{
    require(taken_once, is_live(released));
    entry(DESCRIPTORS, released) = 0;
    entry(ITEMS, released) = 0;
    entry(RESULTS, released) = 0;
    for (i : 0 .. WORDS - 1) {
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

/* Releases a message at any time after the producer has passed it on. */
proctype stand_in()
{
    byte i;
    do
    :: d_step {
           head_count(DEVICE) != released;
           require(right_content, entry(ITEMS, released) == content(released));
           release()
       }
    od
}

init
{
    atomic {
        read_variant();
        begin_read(INBOUND);
        run writer();
        run producer();
        if
        :: has_echo -> run stand_in()
        :: else -> begin_read(DEVICE); run consumer(); run reader()
        fi
    }
}
