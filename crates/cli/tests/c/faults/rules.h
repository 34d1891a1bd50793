/* Cases that put fault rules in force as they run, with the harness of the verbs cases. */
#pragma once

#include "../verbs/harness/harness.h"

/* Adds a rule for this process alone. */
__attribute__((format(printf, 1, 2))) void add_rule(const char *format, ...);
/* Removes all rules, and returns how often they had fired together. */
long clear_rules(void);
/* The options of a queue pair that soon gives up. */
#define IMPATIENT(...) OPTIONS(.timeout = 11, .retry_cnt = 2, __VA_ARGS__)
