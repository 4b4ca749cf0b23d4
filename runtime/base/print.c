#include "print.h"

#include <stdbool.h>
#include <stdlib.h>

char *mr_print_to_string(void (*print)(FILE *to))
{
    char *text = NULL;
    size_t size;
    FILE *to = open_memstream(&text, &size);
    if (!to)
        return NULL;
    print(to);
    bool has_failed = ferror(to);
    if (fclose(to) == 0 && !has_failed)
        return text;
    free(text);
    return NULL;
}
