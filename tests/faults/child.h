/* Runs the command's main() in a child, which then looks for what it has leaked. */
#ifndef MILLRACE_TESTS_FAULTS_CHILD_H
#define MILLRACE_TESTS_FAULTS_CHILD_H

#include <stdbool.h>
#include <sys/types.h>

/* Standard input is a pipe, standard output the file "stdout", and standard error a terminal. */
struct child {
    pid_t pid;
    int input_fd, notes_fd;
    char notes[8192]; /* what it has written to standard error */
    size_t size;
    const char **leak; /* shared with it */
};

/* `words` are the arguments, with spaces between them. Its calls count if it `is_struck`. */
void child_start(struct child *child, const char *words, bool is_struck);

/* Returns whether its notes have come to hold `text`. It gives up once a call has failed. */
bool child_says(struct child *child, const char *text);

/* Ends its input, and waits. Returns its fault, or else NULL and its exit status. */
const char *child_finish(struct child *child, int *status);

#endif
