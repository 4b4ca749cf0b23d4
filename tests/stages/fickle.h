#ifndef MILLRACE_TESTS_FICKLE_H
#define MILLRACE_TESTS_FICKLE_H

enum fickle_mood {
    FICKLE_KEEP,
    FICKLE_FILTER,
    FICKLE_FAIL,
    FICKLE_ABSORB,
    FICKLE_OVERRUN, /* asks for output past its bound */
    FICKLE_HALVE,   /* emits the last part's first half, then an empty part and the second half */
    FICKLE_MOODS = 9,
};

#endif
