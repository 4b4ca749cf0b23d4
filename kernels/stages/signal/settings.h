/* The settings that the signal stages share. It comes before stage.h. */
#ifndef MILLRACE_STAGES_SIGNAL_SETTINGS_H
#define MILLRACE_STAGES_SIGNAL_SETTINGS_H

#define MR_STAGE_GROUP MR_BLOCK
/* One for each 16 of 4,096 points, with 255 registers to hold them. */
#define MR_STAGE_THREADS 256
#define MR_STAGE_STEP
#define MR_STAGE_SETUP

enum signal_reason { SHORTER_THAN_SKIP, HAS_TAG_HEADER, HAS_TAGS, NO_FAULT };

#define MR_STAGE_REASONS                                                                           \
    "it is shorter than the header that skip= gives|"                                              \
    "it starts with a GNU Radio tag header; give the ZeroMQ source pass_tags, or this stage "      \
    "skip=19 if the stream has no tags|"                                                           \
    "it starts with a GNU Radio tag header that holds tags, and so has no fixed size; give the "   \
    "ZeroMQ source pass_tags, in place of skip="

/* The set-up replaces the index that format= gives by an mr_element. */
#define SIGNAL_FORMATS "auto|f32|f64|i8|i16|i32|u8|u16|u32|cf32|cf64|ci8|ci16|ci32|cu8|cu16|cu32"

#define SIGNAL_OPTIONS(X)                                                                          \
    X(choice, format, SIGNAL_FORMATS, "the samples' type; by default the stream's, or else cf32")  \
    X(double, rate, "0", "samples a second, for a stream that does not say")                       \
    X(int, skip, "0", "header bytes to ignore at the start of each message")                       \
    X(table, twiddles, "", "")

#endif
