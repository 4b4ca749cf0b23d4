/* Looks for a library of the CUDA toolkit wherever NVIDIA's installers, pip and conda put one. */
#ifndef MILLRACE_RUNTIME_BACKEND_CUDA_TOOLKIT_H
#define MILLRACE_RUNTIME_BACKEND_CUDA_TOOLKIT_H

#include <stdbool.h>

struct mr_toolkit_search {
    /* Gets something for dlopen, and returns true to end the search. */
    bool (*consider)(struct mr_toolkit_search *search, const char *path);
    bool is_over;
};

/* Offers the bare name first, which gives the copy that the application has loaded, or else the
 * system's. */
void mr_toolkit_look_for(struct mr_toolkit_search *search, const char *name);

#endif
