/* Says why a model cannot be compiled, and gives up. */
#include "compiler.h"

#include <stdarg.h>
#include <stdio.h>

#define WAY_OUT                                                                                    \
    ". Any model can run in your own code, behind a device reader: see docs/reference/c-api.md"

__attribute__((noreturn)) static void give_up(struct compiler *c, const char *cause,
                                              const char *advice)
{
    const MrOnnx__Node *node = c->node;
    if (!node)
        snprintf(c->failure, sizeof c->failure, "%s%s", cause, advice);
    else if (*node->name)
        snprintf(c->failure, sizeof c->failure, "%.40s '%.60s': %s%s", node->op_type, node->name,
                 cause, advice);
    else
        snprintf(c->failure, sizeof c->failure, "%.40s: %s%s", node->op_type, cause, advice);
    for (char *at = c->failure; *at; at++) /* a name may hold anything */
        if ((unsigned char)*at < ' ' || (unsigned char)*at > '~')
            *at = '?';
    longjmp(*c->escape, 1);
}

void mr_onnx_fail(struct compiler *c, const char *format, ...)
{
    char cause[300];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    give_up(c, cause, "");
}

void mr_onnx_refuse(struct compiler *c, const char *format, ...)
{
    char cause[300];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    give_up(c, cause, WAY_OUT);
}

void mr_onnx_refuse_mixing(struct compiler *c)
{
    mr_onnx_refuse(c, "it mixes the rows of a batch, or depends on their number (rows lie along "
                      "each axis of the input whose size is not fixed)");
}
