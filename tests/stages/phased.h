/* What the stage `phased` does to a message of PHASED_WORDS words, for the stage and its tests. */
#ifndef MILLRACE_TESTS_STAGES_PHASED_H
#define MILLRACE_TESTS_STAGES_PHASED_H

#define PHASED_WORDS 24U
#define PHASED_ROUNDS 6U
#define PHASED_NEEDS_HELP 1 /* a tag: its first two tasks wait for each other */

/* Each word of a round depends on words that other tasks made in the round before. */
#define PHASED_OTHER(i, round) (((i)*7 + (round) + 1) % PHASED_WORDS)
#define PHASED_MIX(own, other) ((own)*31 + (other))

#endif
