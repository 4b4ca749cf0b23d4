#ifndef MILLRACE_TESTS_FAULTS_SUITES_H
#define MILLRACE_TESTS_FAULTS_SUITES_H

#include <tests/support.h>

int test_choice(void);
int test_manners(void);
int test_versions(void);

#endif
