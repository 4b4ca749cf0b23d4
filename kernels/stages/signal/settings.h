/* The settings that the signal stages share. It comes before stage.h. */
#ifndef MILLRACE_STAGES_SIGNAL_SETTINGS_H
#define MILLRACE_STAGES_SIGNAL_SETTINGS_H

#define MR_STAGE_GROUP MR_BLOCK
#define MR_STAGE_THREADS                                                                           \
    256 /* one for each 16 of 4,096 points, with 255 registers to hold them                        \
         */
#define MR_STAGE_STEP
#define MR_STAGE_SETUP

enum signal_reason { SHORTER_THAN_SKIP, HAS_TAG_HEADER, HAS_TAGS };

#define MR_STAGE_REASONS                                                                           \
    "it is shorter than the header that skip= gives|"                                              \
    "it starts with a GNU Radio tag header; turn off Pass Tags in the ZeroMQ sink, or give "       \
    "skip=19 if the stream has no tags|"                                                           \
    "it starts with a GNU Radio tag header that holds tags, and so has no fixed size; turn off "   \
    "Pass Tags in the ZeroMQ sink"

#define SIGNAL_OPTIONS(X)                                                                          \
    X(choice, format, "cf32|f32|ci16|ci8|cu8", "the type of the input's samples")                  \
    X(int, skip, "0", "header bytes to ignore at the start of each message")                       \
    X(table, twiddles, "", "")

#endif
