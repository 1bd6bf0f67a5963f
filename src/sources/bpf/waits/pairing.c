#include "sources/bpf/waits/pairing.h"

#include <string.h>

#include "base/macros.h"

void kymo_wait_pairing_deinit(struct kymo_wait_pairing *pairing)
{
    KYMO_MAP_FOREACH(entry, &pairing->held)
        free(entry->pointer);
    kymo_map_deinit(&pairing->held);
}

static bool hold(struct kymo_wait_pairing *pairing, const struct kymo_bpf_wait *record)
{
    size_t size = sizeof(*record) + record->copy_size;
    struct kymo_bpf_wait *copy = malloc(size);
    if (copy && kymo_map_put(&pairing->held, (uint64_t)record->tid, memcpy(copy, record, size)))
        return true;
    free(copy);
    return false;
}

void kymo_wait_pairing_add(struct kymo_wait_pairing *pairing, const struct kymo_bpf_wait *record)
{
    KYMO_AUTO_FREE struct kymo_bpf_wait *held =
        kymo_map_remove(&pairing->held, (uint64_t)record->tid);
    bool same_wait = held && held->blocked_ns == record->blocked_ns;
    bool held_end = held && held->kind == KYMO_BPF_WOKEN;
    if (held_end)
        pairing->complete(pairing->context, held,
                          same_wait && record->kind == KYMO_BPF_RESUMED ? record : NULL);

    if (record->kind == KYMO_BPF_BLOCKING || record->kind == KYMO_BPF_BLOCKED)
        hold(pairing, record);
    else if (record->kind == KYMO_BPF_WOKEN && !(pairing->stack_follows && hold(pairing, record)))
        pairing->complete(pairing->context, record, same_wait && !held_end ? held : NULL);
}

struct expiry {
    struct kymo_wait_pairing *pairing;
    uint64_t before_ns;
};

static bool complete_if_old(struct kymo_map_entry *entry, void *context)
{
    const struct expiry *expiry = context;
    struct kymo_bpf_wait *held = entry->pointer;
    if (held->woken_ns >= expiry->before_ns)
        return false;
    expiry->pairing->complete(expiry->pairing->context, held, NULL);
    free(held);
    return true;
}

void kymo_wait_pairing_expire(struct kymo_wait_pairing *pairing, uint64_t before_ns)
{
    if (pairing->stack_follows)
        kymo_map_remove_if(&pairing->held, complete_if_old, &(struct expiry){ pairing, before_ns });
}
