#include "sources/perf/record.h"

#include <sys/mman.h>
#include <sys/sysmacros.h>

#define WORD sizeof(uint64_t)

/* What sample_id_all appends to records other than samples: a word for each of these. */
#define TRAILER_FIELDS                                                             \
    (PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_ID | PERF_SAMPLE_STREAM_ID | \
     PERF_SAMPLE_CPU | PERF_SAMPLE_IDENTIFIER)

/* Newer than the oldest headers that kymo builds with. */
enum {
    BRANCH_COUNTERS = 1 << 19,
    MISC_MMAP_BUILD_ID = 1 << 14,
    FIRST_TOOL_RECORD = 64, /* perf's own records in a file, which have no trailer */
};

static uint64_t count_bits(uint64_t bits)
{
    return (uint64_t)__builtin_popcountll(bits);
}

static uint64_t word_if(struct kymo_cursor *in, uint64_t present)
{
    return present ? kymo_cursor_u64(in) : 0;
}

static struct kymo_cursor words(struct kymo_cursor *in, uint64_t count, uint64_t words_each)
{
    /* A record is under 64 KiB, so a clamped count still fails, and cannot overflow. */
    return kymo_cursor_slice(in, KYMO_MIN(count, UINT16_MAX) * words_each * WORD);
}

static void parse_ids(struct kymo_cursor *in, pid_t *pid, pid_t *tid)
{
    *pid = (pid_t)kymo_cursor_u32(in);
    *tid = (pid_t)kymo_cursor_u32(in);
}

/* Samples and trailers have these in the same order; only a sample has an address among them. */
static void parse_common(struct kymo_cursor *in, uint64_t fields, struct kymo_perf_record *record)
{
    if (fields & PERF_SAMPLE_TID)
        parse_ids(in, &record->pid, &record->tid);
    record->time_ns = word_if(in, fields & PERF_SAMPLE_TIME);
    word_if(in, fields & PERF_SAMPLE_ADDR);
    if (fields & PERF_SAMPLE_ID)
        record->event_id = kymo_cursor_u64(in);
    word_if(in, fields & PERF_SAMPLE_STREAM_ID);
    record->cpu = (uint32_t)word_if(in, fields & PERF_SAMPLE_CPU);
}

static struct kymo_cursor parse_counts(struct kymo_cursor *in, uint64_t format)
{
    uint64_t count = format & PERF_FORMAT_GROUP ? kymo_cursor_u64(in) : 1;
    words(in,
          count_bits(format & (PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING)),
          1);
    return words(in, count, 1 + count_bits(format & (PERF_FORMAT_ID | KYMO_PERF_FORMAT_LOST)));
}

static void skip_branches(struct kymo_cursor *in, uint64_t branch_type)
{
    uint64_t count = kymo_cursor_u64(in);
    word_if(in, branch_type & PERF_SAMPLE_BRANCH_HW_INDEX);
    words(in, count, branch_type & BRANCH_COUNTERS ? 4 : 3);
}

static struct kymo_cursor parse_stack(struct kymo_cursor *in)
{
    uint64_t reserved = kymo_cursor_u64(in);
    struct kymo_cursor room = kymo_cursor_slice(in, reserved);
    struct kymo_cursor stack = kymo_cursor_slice(&room, word_if(in, reserved));
    if (stack.failed)
        kymo_cursor_fail(in);
    return stack;
}

static void parse_sample(struct kymo_cursor *in, const struct perf_event_attr *attr,
                         struct kymo_perf_record *record)
{
    struct kymo_perf_sample *sample = &record->sample;
    uint64_t fields = attr->sample_type;
    record->event_id = word_if(in, fields & PERF_SAMPLE_IDENTIFIER);
    sample->ip = word_if(in, fields & PERF_SAMPLE_IP);
    parse_common(in, fields, record);
    sample->period = word_if(in, fields & PERF_SAMPLE_PERIOD);
    if (fields & PERF_SAMPLE_READ)
        sample->counts = parse_counts(in, attr->read_format);
    if (fields & PERF_SAMPLE_CALLCHAIN)
        sample->callchain = words(in, kymo_cursor_u64(in), 1);
    if (fields & PERF_SAMPLE_RAW)
        sample->raw = kymo_cursor_slice(in, kymo_cursor_u32(in));
    if (fields & PERF_SAMPLE_BRANCH_STACK)
        skip_branches(in, attr->branch_sample_type);
    sample->registers_abi = word_if(in, fields & PERF_SAMPLE_REGS_USER);
    if (sample->registers_abi)
        sample->registers = words(in, count_bits(attr->sample_regs_user), 1);
    if (fields & PERF_SAMPLE_STACK_USER)
        sample->stack = parse_stack(in);
}

static void parse_file_identity(struct kymo_cursor *in, uint16_t misc, struct kymo_perf_mmap *mmap)
{
    if (misc & MISC_MMAP_BUILD_ID) {
        uint8_t size = (uint8_t)kymo_cursor_u32(in);
        struct kymo_cursor room = kymo_cursor_slice(in, 20);
        mmap->build_id = kymo_cursor_slice(&room, size);
        if (room.failed)
            kymo_cursor_fail(in);
        return;
    }
    uint32_t major = kymo_cursor_u32(in);
    mmap->device = makedev(major, kymo_cursor_u32(in));
    mmap->inode = kymo_cursor_u64(in);
    mmap->inode_generation = kymo_cursor_u64(in);
}

static void parse_mmap(struct kymo_cursor *in, struct kymo_perf_record *record)
{
    struct kymo_perf_mmap *mmap = &record->mmap;
    parse_ids(in, &record->pid, &record->tid);
    mmap->start = kymo_cursor_u64(in);
    mmap->size = kymo_cursor_u64(in);
    mmap->offset = kymo_cursor_u64(in);
    mmap->executable = !(record->misc & PERF_RECORD_MISC_MMAP_DATA);
    if (record->type == PERF_RECORD_MMAP2) {
        parse_file_identity(in, record->misc, mmap);
        mmap->executable = kymo_cursor_u32(in) & PROT_EXEC;
        kymo_cursor_u32(in); /* flags */
    }
    mmap->path = kymo_cursor_string(in);
}

static void parse_task(struct kymo_cursor *in, struct kymo_perf_record *record)
{
    parse_ids(in, &record->pid, &record->other.pid);
    parse_ids(in, &record->tid, &record->other.tid);
    uint64_t time_ns = kymo_cursor_u64(in);
    if (!record->time_ns)
        record->time_ns = time_ns;
}

/* Takes the trailer off the end of `in`. */
static void parse_trailer(struct kymo_cursor *in, uint64_t fields, struct kymo_perf_record *record)
{
    struct kymo_cursor body =
        kymo_cursor_slice(in, kymo_cursor_left(in) - count_bits(fields) * WORD);
    parse_common(in, fields, record);
    if (fields & PERF_SAMPLE_IDENTIFIER)
        record->event_id = kymo_cursor_u64(in);
    *in = body;
}

static void parse_other(struct kymo_cursor *in, struct kymo_perf_record *record)
{
    switch (record->type) {
    case PERF_RECORD_MMAP:
    case PERF_RECORD_MMAP2:
        parse_mmap(in, record);
        break;
    case PERF_RECORD_COMM:
        parse_ids(in, &record->pid, &record->tid);
        record->comm = kymo_cursor_string(in);
        break;
    case PERF_RECORD_FORK:
    case PERF_RECORD_EXIT:
        parse_task(in, record);
        break;
    case PERF_RECORD_SWITCH_CPU_WIDE:
        parse_ids(in, &record->other.pid, &record->other.tid);
        break;
    case PERF_RECORD_ITRACE_START:
        parse_ids(in, &record->pid, &record->tid);
        break;
    case PERF_RECORD_AUX:
        record->aux.offset = kymo_cursor_u64(in);
        record->aux.size = kymo_cursor_u64(in);
        record->aux.flags = kymo_cursor_u64(in);
        break;
    case PERF_RECORD_LOST:
        record->event_id = kymo_cursor_u64(in);
        record->lost = kymo_cursor_u64(in);
        break;
    case PERF_RECORD_LOST_SAMPLES:
        record->lost = kymo_cursor_u64(in);
        break;
    default:
        break;
    }
}

bool kymo_perf_record_parse(const struct perf_event_attr *attr, const void *bytes, size_t size,
                            struct kymo_perf_record *record)
{
    struct kymo_cursor in = kymo_cursor_over(bytes, size);
    memset(record, 0, sizeof(*record));
    record->type = kymo_cursor_u32(&in);
    record->misc = kymo_cursor_u16(&in);
    if (kymo_cursor_u16(&in) != size)
        return false;

    if (record->type == PERF_RECORD_SAMPLE) {
        parse_sample(&in, attr, record);
    } else if (record->type < FIRST_TOOL_RECORD) {
        if (attr->sample_id_all)
            parse_trailer(&in, attr->sample_type & TRAILER_FIELDS, record);
        parse_other(&in, record);
    }
    return !in.failed;
}

struct kymo_cursor kymo_perf_callchain_part(struct kymo_cursor callchain, uint64_t context)
{
    while (kymo_cursor_left(&callchain) && kymo_cursor_u64(&callchain) != context)
        continue;
    struct kymo_cursor part = { callchain.at, callchain.at, false };
    while (kymo_cursor_left(&callchain) >= WORD && kymo_cursor_u64(&callchain) < PERF_CONTEXT_MAX)
        part.end = callchain.at;
    return part;
}
