/* Running `cordage fault`. */
#include "rules.h"

#include <stdarg.h>
#include <stdio.h>

void add_rule(const char *format, ...) {
    char rule[200], command[300];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rule, sizeof rule, format, arguments);
    va_end(arguments);
    step("%s", rule);
    snprintf(command, sizeof command, "exec cordage fault add '%s%cpid=%d' > /dev/null", rule,
             strchr(rule, ':') ? ',' : ':', getpid());
    OK(system(command));
}

long clear_rules(void) {
    FILE *output = MADE(popen("exec cordage fault clear", "r"));
    long hits = 0;
    for (char line[400]; fgets(line, sizeof line, output);) {
        const char *count = strstr(line, "which fired ");
        hits += !count ? 0 : strstr(count, "fired once") ? 1 : atol(count + strlen("which fired "));
    }
    OK(pclose(output));
    return hits;
}
