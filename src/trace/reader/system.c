/* Decodes the process tree and polled memory figures. */
#include "trace/reader/decoder.h"

static void decode_process(struct kymo_decoder *decoder, uint64_t time_ns, struct kymo_cursor bytes)
{
    struct kymo_buffer *command = &decoder->scratch;
    uint64_t pid = 0, parent = 0;
    size_t first_word = 0;
    command->size = 0;
    KYMO_WIRE_FOREACH(field, &bytes) {
        if (field.number == PB_TREE_PROCESS_PID)
            pid = field.value;
        if (field.number == PB_TREE_PROCESS_PPID)
            parent = field.value;
        if (field.number != PB_TREE_PROCESS_CMDLINE)
            continue;
        kymo_buffer_append(command, " ", command->size != 0);
        kymo_buffer_append(command, field.bytes.at, kymo_cursor_left(&field.bytes));
        first_word = first_word ? first_word : command->size;
    }
    kymo_string_id name = kymo_trace_intern(decoder->trace, command->data, first_word);
    kymo_string_id whole = kymo_trace_intern(decoder->trace, command->data, command->size);
    /* Just after any descriptor of the same time, which may tell that the pid was reused. */
    KYMO_DECODER_PUSH(decoder, &decoder->tasks, time_ns + 1, KYMO_QUEUED_PROCESS, pid, parent, name,
                      whole);
}

void kymo_decode_process_tree(struct kymo_decoder *decoder, uint64_t time_ns,
                              struct kymo_cursor bytes)
{
    KYMO_WIRE_FOREACH(field, &bytes) {
        if (field.number == PB_TREE_PROCESS)
            decode_process(decoder, time_ns, field.bytes);
        if (field.number != PB_TREE_THREAD)
            continue;
        struct kymo_wire_message thread = kymo_wire_parse(field.bytes);
        kymo_string_id name = kymo_decoder_intern(decoder, thread.at[PB_TREE_THREAD_NAME].bytes);
        KYMO_DECODER_PUSH(decoder, &decoder->tasks, time_ns, KYMO_QUEUED_THREAD,
                          thread.at[PB_TREE_THREAD_TID].value, name,
                          thread.at[PB_TREE_THREAD_TGID].value);
    }
}

static void push_kilobytes(struct kymo_decoder *decoder, uint64_t time_ns, uint64_t pid,
                           const char *counter, uint64_t kilobytes)
{
    kymo_string_id name = kymo_trace_intern_text(decoder->trace, counter);
    KYMO_DECODER_PUSH(decoder, &decoder->gauges, time_ns, KYMO_QUEUED_GAUGE, pid, name,
                      kilobytes * KYMO_KIB);
}

void kymo_decode_process_stats(struct kymo_decoder *decoder, uint64_t time_ns,
                               struct kymo_cursor bytes)
{
    /* The engine's names. The total comes after its parts, so it has the last word. */
    static const struct {
        unsigned field;
        const char *name;
    } counters[] = {
        { RD_STATS_VIRTUAL_KB, "mem.virt" },  { RD_STATS_SWAP_KB, "mem.swap" },
        { RD_STATS_ANON_KB, "mem.rss.anon" }, { RD_STATS_SHMEM_KB, "mem.rss.shmem" },
        { RD_STATS_FILE_KB, "mem.rss.file" }, { RD_STATS_RSS_KB, "mem.rss" },
    };
    KYMO_WIRE_FOREACH(field, &bytes) {
        struct kymo_wire_message process = kymo_wire_parse(field.bytes);
        uint64_t pid = field.number == RD_STATS_PROCESS ? process.at[RD_STATS_PID].value : 0;
        for (size_t i = 0; pid && i < KYMO_COUNT(counters); i++)
            if (process.at[counters[i].field].number)
                push_kilobytes(decoder, time_ns, pid, counters[i].name,
                               process.at[counters[i].field].value);
    }
}

void kymo_decode_system_stats(struct kymo_decoder *decoder, uint64_t time_ns,
                              struct kymo_cursor bytes)
{
    static const char *const names[] = {
        [1] = "MemTotal",   [2] = "MemFree",    [3] = "MemAvailable", [4] = "Buffers",
        [5] = "Cached",     [15] = "SwapTotal", [16] = "SwapFree",    [17] = "Dirty",
        [18] = "Writeback", [19] = "AnonPages", [21] = "Shmem",       [22] = "Slab",
    };
    KYMO_WIRE_FOREACH(field, &bytes) {
        if (field.number != RD_SYS_MEMINFO)
            continue;
        struct kymo_wire_message entry = kymo_wire_parse(field.bytes);
        uint64_t key = entry.at[RD_MEMINFO_KEY].value;
        if (key < KYMO_COUNT(names) && names[key])
            push_kilobytes(decoder, time_ns, 0, names[key], entry.at[RD_MEMINFO_KB].value);
    }
}
