#include "recorder/queries.h"

#include "recorder/catalog.h"
#include "recorder/output.h"
#include "recorder/recorder.h"

bool kymo_recorder_has_source(const struct kymo_recorder *recorder, const char *name)
{
    for (unsigned i = 0; i < KYMO_SOURCES_MAX; i++) {
        const struct kymo_source_type *added = kymo_recorder_source_type(recorder, i);
        if (added && !strcmp(added->name, name))
            return true;
    }
    return false;
}

void kymo_target_threads(struct kymo_recorder *recorder, struct kymo_pids *out)
{
    struct kymo_catalog *catalog = kymo_recorder_catalog(recorder);
    struct kymo_pids pids = { 0 }, tids = { 0 };
    kymo_proc_list(0, &pids);
    KYMO_ARRAY_FOREACH(pid, &pids) {
        const struct kymo_process *process = kymo_catalog_process(catalog, *pid, kymo_clock_now());
        if (!process || !process->in_target || !kymo_proc_list(*pid, &tids) ||
            !KYMO_ARRAY_RESERVE(out, tids.count))
            continue;
        KYMO_ARRAY_FOREACH(tid, &tids)
            out->items[out->count++] = *tid;
    }
    free(pids.items);
    free(tids.items);
}
