/* The checker watches a checked build of a stage as it runs on the cpu. At the first thing that
 * would go wrong on a GPU, it fails the run with the stage's line and a remedy. */
#ifndef MILLRACE_RUNTIME_STAGE_CUSTOM_CHECKER_H
#define MILLRACE_RUNTIME_STAGE_CUSTOM_CHECKER_H

struct mr_checker;
struct mr_custom;
struct mr_settings;

/* Puts a checker in front of the kernel and the set-up of a stage that has just been loaded from
 * `path`. Close custom->checker, even after a failure. */
int mr_checker_open(struct mr_custom *custom, const char *path, const struct mr_settings *settings);

/* Takes NULL. */
void mr_checker_close(struct mr_checker *checker);

#endif
