/* millrace-tests holds every test_NAME.c, so that the kernels are linked in once. */
#include "support.h"

#include <stdio.h>

#define SUITE(name) int name##_main(void);
#include "suites.h"
#undef SUITE

static const struct {
    const char *name;
    int (*run)(void);
} suites[] = {
#define SUITE(name) {#name, name##_main},
#include "suites.h"
};

/* Runs the suite that is named, or those of its tests that fit a pattern; or lists the suites. */
int main(int argc, char **argv)
{
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
    if (SLOWNESS > 2)
        cmocka_set_skip_filter("*128_mib*");
    for (size_t i = 0; i < sizeof suites / sizeof *suites; i++) {
        if (argc == 1)
            puts(suites[i].name);
        else if (strcmp(argv[1], suites[i].name) == 0)
            return suites[i].run();
    }
    if (argc > 1)
        fprintf(stderr, "millrace-tests: there is no suite '%s'\n", argv[1]);
    return argc > 1;
}
