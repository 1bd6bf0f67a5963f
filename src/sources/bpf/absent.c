/* Stands in for this folder in a build that cannot compile or load BPF programs. */
#include "sources/bpf/sched.h"
#include "sources/bpf/waits/source.h"

static struct kymo_error *absent(void)
{
    return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                             "this build has no BPF, as %s; rebuild with clang and libbpf",
                             KYMO_BPF_OBSTACLE);
}

struct kymo_error *kymo_bpf_sched_create(KYMO_UNUSED struct kymo_recorder *recorder,
                                         KYMO_UNUSED bool waits_follows,
                                         KYMO_UNUSED struct kymo_source **out)
{
    return absent();
}

struct kymo_error *kymo_waits_create(KYMO_UNUSED struct kymo_recorder *recorder,
                                     KYMO_UNUSED uint64_t min_wait_ns,
                                     KYMO_UNUSED struct kymo_source **out)
{
    return absent();
}
