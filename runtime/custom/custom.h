/* custom:FILE, a stage that is compiled at the start or was compiled ahead of time. */
#ifndef MILLRACE_RUNTIME_CUSTOM_CUSTOM_H
#define MILLRACE_RUNTIME_CUSTOM_CUSTOM_H

#include <runtime/file.h>
#include <runtime/spec.h>

#include <kernels/module.h>

struct mr_custom {
    struct mr_stage stage;
    void *library;            /* its host code, or NULL */
    struct mr_contents image; /* its GPU code, if that was compiled here */
    struct mr_stage_info info;
};

/* Source is compiled for that GPU architecture, or for the cpu if it is 0. */
int mr_custom_open(const struct mr_spec *spec, uint32_t architecture, struct mr_custom **out);
void mr_custom_close(struct mr_custom *custom);

/* Takes the file and the compiler's options out of the spec, which leaves the stage's own. */
void mr_custom_strip(struct mr_spec *spec);

#endif
