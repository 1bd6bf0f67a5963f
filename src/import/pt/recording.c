#include "import/pt/recording.h"

#define PIECES_PER_RELEASE 64
#define TSC_RANGE (UINT64_C(1) << 56)

void kymo_pt_recording_deinit(struct kymo_pt_recording *recording)
{
    KYMO_ARRAY_FOREACH(stream, &recording->streams)
        kymo_pt_stream_deinit(stream);
    free(recording->streams.items);
    kymo_pt_tasks_deinit(&recording->tasks);
}

void kymo_pt_recording_pass(const struct kymo_pt_recording *recording, size_t piece)
{
    if (recording->file && piece % PIECES_PER_RELEASE == 0)
        kymo_perf_file_release(recording->file);
}

uint64_t kymo_pt_time_ns(const struct kymo_pt_clock *clock, const struct kymo_pt_stream *stream,
                         uint64_t tsc)
{
    if (stream->tsc_reference > TSC_RANGE / 2) {
        uint64_t lowest = stream->tsc_reference - TSC_RANGE / 2;
        tsc = lowest + (tsc - lowest) % TSC_RANGE;
    }
    if (clock->multiplier)
        tsc =
            clock->zero_ns + (uint64_t)((unsigned __int128)tsc * clock->multiplier >> clock->shift);
    return tsc > INT64_MAX ? 0 : KYMO_MIN(tsc, KYMO_PT_LATEST_NS);
}
