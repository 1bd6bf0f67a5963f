#include "import/pt/path.h"

#define FRACTION_BITS 32

void kymo_pt_path_destroy(struct kymo_pt_path *path)
{
    if (!path)
        return;
    free(path->moves.items);
    free(path->runs.items);
    free(path->anchors.items);
    free(path);
}

void kymo_pt_path_time(struct kymo_pt_path *path, uint64_t start_ns, uint64_t latest_ns)
{
    struct kymo_pt_move *moves = path->moves.items;
    uint64_t from_ns = start_ns, from_count = 0;
    size_t next = 0;
    KYMO_ARRAY_FOREACH(anchor, &path->anchors) {
        uint64_t count = moves[anchor->move].time_ns - from_count;
        uint64_t span_ns = anchor->time_ns - from_ns;
        if (anchor->follows_pause)
            span_ns = KYMO_MIN(span_ns, count);
        unsigned __int128 pace = 0;
        if (next < anchor->move && count)
            pace = ((unsigned __int128)span_ns << FRACTION_BITS) / count;
        for (; next < anchor->move; next++)
            moves[next].time_ns =
                from_ns + (uint64_t)((moves[next].time_ns - from_count) * pace >> FRACTION_BITS);
        from_count += count;
        moves[next++].time_ns = from_ns = anchor->time_ns;
    }
    for (; next < path->moves.count; next++)
        moves[next].time_ns = KYMO_MIN(from_ns + moves[next].time_ns - from_count, latest_ns);
}
