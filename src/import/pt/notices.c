#include "import/pt/notices.h"

#include <inttypes.h>

#include "import/code.h"
#include "trace/sequence.h"

void kymo_pt_give_notices(const struct kymo_pt_recording *recording,
                          const struct kymo_pt_summary *summary, bool is_raw,
                          void (*say)(const char *format, ...) KYMO_PRINTF(1, 2))
{
    if (!summary->has_sync_point)
        say("the file has no Intel PT buffers: perf saves a --snapshot only on SIGUSR2, and traces "
            "within samples (--aux-sample) are not decoded");
    else if (!summary->is_timed)
        say("the trace has no timing packets, so times are instruction counts, shown as 1 ns each");
    else if (!recording->clock.multiplier)
        say("the rate of the time stamp counter is not known, so each tick is shown as 1 ns%s",
            is_raw ? "; give --tsc-mhz" : "");

    KYMO_AUTO(kymo_missing_files_deinit) struct kymo_missing_files missing = { 0 };
    for (size_t i = 0; i < recording->tasks.files.all.count; i++) {
        const struct kymo_pt_file *file = recording->tasks.files.all.items[i];
        if (file->was_missed)
            kymo_missing_files_add(&missing, file->binary->path);
    }
    if (missing.seen.count)
        say("calls have gaps in %zu files that are missing or are not the recorded build (%s); "
            "give --symfs a folder that holds them",
            missing.seen.count, kymo_buffer_text(&missing.names));
    if (summary->too_deep)
        say("%" PRIu64 " slices are left out, as they nest deeper than the %d levels that Perfetto "
            "shows; their time is their callers'",
            summary->too_deep, KYMO_SLICE_DEPTH_MAX);
    if (is_raw && summary->gaps && !summary->instructions)
        say("no traced address lies in an image; check the address of each --image");
}
