#include "base/cpus.h"

#include <ctype.h>

#include "base/file.h"
#include "base/units.h"

/* KYMO_CPUS_MAX if there is no number. */
static unsigned parse_cpu(const char **text)
{
    if (!isdigit((unsigned char)**text))
        return KYMO_CPUS_MAX;
    char *end;
    unsigned long cpu = strtoul(*text, &end, 10);
    *text = end;
    return (unsigned)KYMO_MIN(cpu, KYMO_CPUS_MAX);
}

bool kymo_cpus_parse(const char *text, struct kymo_cpus *cpus)
{
    *cpus = (struct kymo_cpus){ 0 };
    while (*text && *text != '\n') {
        unsigned first = parse_cpu(&text), last = first;
        if (*text == '-') {
            text++;
            last = parse_cpu(&text);
        }
        if (first < cpus->limit || last < first || last >= KYMO_CPUS_MAX)
            return false;
        for (unsigned cpu = first; cpu <= last; cpu++)
            cpus->bits[cpu / 64] |= UINT64_C(1) << cpu % 64;
        cpus->count += last - first + 1;
        cpus->limit = last + 1;
        text += *text == ',';
    }
    return true;
}

struct kymo_error *kymo_cpus_read(const char *path, struct kymo_cpus *cpus)
{
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    struct kymo_error *err = kymo_file_read(AT_FDCWD, path, 64 * KYMO_KIB, &text);
    if (!err && !kymo_cpus_parse(kymo_buffer_text(&text), cpus))
        return kymo_error_format(KYMO_ERROR_INVALID, "%s is not a list of up to %u CPUs", path,
                                 KYMO_CPUS_MAX);
    return err;
}

unsigned kymo_cpus_count_present(void)
{
    struct kymo_cpus present = { 0 };
    kymo_error_destroy(kymo_cpus_read(KYMO_CPUS_PRESENT, &present));
    return present.count ? present.count : (unsigned)sysconf(_SC_NPROCESSORS_CONF);
}
