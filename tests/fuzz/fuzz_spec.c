/* Specs, and every kind of value in them. */
#include <millrace/millrace.h>
#include <runtime/base/spec.h>

#include <stdlib.h>
#include <string.h>

static void parse_as_everything(const char *name, const char *text)
{
    struct mr_options options = {.struct_size = sizeof options};
    cpu_set_t cpus;
    bool flag;
    double real;
    uint64_t amount;
    int64_t integer;
    mr_options_set(&options, name, text);
    mr_parse_flag(name, text, &flag);
    mr_parse_real(name, text, &real);
    mr_parse_size(name, text, &amount);
    mr_parse_duration(name, text, &amount);
    mr_parse_cpus(text, &cpus);
    if (mr_parse_integer(name, text, -5, 1000, &integer) == 0 && (integer < -5 || integer > 1000))
        abort();
    if (mr_parse_choice(name, text, "block|drop|latest") > 2)
        abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = strndup(size ? (const char *)data : "", size);
    struct mr_spec spec;
    if (mr_spec_parse(text, &spec) == 0) {
        size_t bytes = strlen(spec.kind) + strlen(spec.argument);
        int32_t part;
        mr_spec_part(&spec, &part);
        mr_spec_check(&spec, (const char *const[]){"bind", "hwm"}, 2);
        for (size_t i = 0; i < spec.option_count; i++) {
            bytes += strlen(spec.options[i].name) + strlen(spec.options[i].value);
            parse_as_everything(spec.options[i].name, spec.options[i].value);
            if (!mr_spec_value(&spec, spec.options[i].name))
                abort();
        }
        if (bytes > size)
            abort();
    }
    mr_spec_free(&spec);
    free(text);
    return 0;
}
