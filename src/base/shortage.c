#include "base/shortage.h"

#include <stdatomic.h>

#include "base/clock.h"

static _Atomic uint64_t count, memory_ns, descriptors_ns; /* the times are of the latest */

void kymo_shortage_note(int errnum)
{
    if (errnum != ENOMEM && errnum != EMFILE && errnum != ENFILE)
        return;
    *(errnum == ENOMEM ? &memory_ns : &descriptors_ns) = kymo_clock_now();
    count++;
}

uint64_t kymo_shortage_count(void)
{
    return count;
}

const char *kymo_shortage_since(uint64_t time_ns)
{
    if (memory_ns > time_ns)
        return descriptors_ns > time_ns ? "memory and descriptors" : "memory";
    return descriptors_ns > time_ns ? "descriptors" : NULL;
}

struct kymo_error *kymo_shortage_error(void)
{
    const char *what = kymo_shortage_since(0);
    return what ? kymo_error_format(KYMO_ERROR_OTHER, "ran out of %s; see ulimit -a", what) : NULL;
}
