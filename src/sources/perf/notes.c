#include "sources/perf/notes.h"

void kymo_perf_record_note(const struct kymo_perf_record *record, struct kymo_catalog *catalog)
{
    /* A task outside kymo's pid namespace has id 0, and one that has been reaped has -1. */
    if (record->pid <= 0 || record->tid <= 0)
        return;
    if (record->type == PERF_RECORD_FORK)
        kymo_catalog_note_clone(catalog, record->other.pid, record->other.tid, record->pid,
                                record->tid, record->time_ns);
    else if (record->type == PERF_RECORD_COMM && record->misc & PERF_RECORD_MISC_COMM_EXEC)
        kymo_catalog_note_exec(catalog, record->pid, record->comm, record->time_ns);
    else if (record->type == PERF_RECORD_COMM)
        kymo_catalog_note_name(catalog, record->pid, record->tid, record->comm, record->time_ns);
    /* A process that runs a setuid program also seems to exit, so the catalog finds out itself. */
    else if (record->type == PERF_RECORD_EXIT && record->pid != record->tid)
        kymo_catalog_note_exit(catalog, record->pid, record->tid, record->time_ns);
}
