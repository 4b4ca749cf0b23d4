/* Refuses an order of flags that would not do what it seems to. */
#include "cli.h"

#include <string.h>

static bool never_filters(const char *stage)
{
    return is_of_kind(stage, "pass") || is_of_kind(stage, "fir") || is_of_kind(stage, "spectrum") ||
           is_of_kind(stage, "channelise") || is_of_kind(stage, "flows");
}

/* A custom test may keep state, and so answer differently when it is asked again. */
static bool leaves_nothing_for(const char *earlier, const char *test)
{
    return never_filters(earlier) || (strcmp(earlier, test) == 0 && !is_of_kind(test, "custom"));
}

static bool check_branch(const struct request *request, const struct spec *branch)
{
    for (const struct spec *earlier = request->specs; earlier < branch; earlier++) {
        if (earlier->role == BRANCH && leaves_nothing_for(earlier->text, branch->text)) {
            say("nothing can reach the branch %.*s: a message takes the first branch that passes "
                "it, and %.*s comes earlier",
                name_length(branch->text), branch->text, name_length(earlier->text), earlier->text);
            return false;
        }
    }
    return true;
}

bool check_order(const struct request *request)
{
    const char *sink = NULL; /* that follows the latest stage */
    bool has_stage = false, is_in_branch = false;
    for (size_t i = 0; i < request->spec_count; i++) {
        const struct spec *spec = &request->specs[i];
        if (spec->role == BRANCH && !check_branch(request, spec))
            return false;
        if (spec->role == STAGE && sink) {
            say("--out %.*s is between two stages, but a sink gets only the last stage's outputs; "
                "move it after %.*s, or %s",
                name_length(sink), sink, name_length(spec->text), spec->text,
                is_in_branch ? "repeat this branch's stages in a --tee of their own"
                             : "put --tee after it");
            return false;
        }
        is_in_branch |= begins_branch(*spec);
        if (is_stage(*spec) || spec->role == TEE) {
            has_stage = true;
            sink = NULL;
        } else if (spec->role == SINK && has_stage) {
            sink = spec->text;
        }
    }
    return true;
}
