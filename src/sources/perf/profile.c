#include "sources/perf/profile.h"

#include "sources/perf/stack_encoder.h"

/* The kernel's own limit on a chain is 127 by default. */
#define MAX_KERNEL_FRAMES (KYMO_STACK_MAX_DEPTH / 2)
#define MAX_REGISTERS 64
#define MAX_PERIOD ((1ULL << 47) - 1)

/* A user's table is let go after this many flushes with no sample. */
#define MAX_IDLE_FLUSHES 240

struct sample {
    uint64_t time_ns;
    const struct kymo_stack *stack;
    pid_t pid, tid;
    uint64_t period : 47, cpu : 16, in_kernel : 1; /* the period is 0 if all weigh alike */
};

struct timebase {
    char name[sizeof(((struct kymo_perf_event *)NULL)->name)];
    bool is_frequency;
    uint64_t value;
};

struct sample_block {
    struct kymo_block block;
    struct kymo_stack_table *table;
    struct timebase timebase;
    struct sample samples[];
};

/* One user's samples. */
struct lane {
    struct kymo_stack_table *table;
    KYMO_ARRAY(struct sample) pending;
    unsigned idle_flushes;
};

struct kymo_profile {
    struct timebase timebase;
    bool keeps_periods;
    uint64_t register_mask;
    enum kymo_machine machine;
    struct kymo_binary *kernel;
    size_t table_limit;
    struct kymo_map lanes; /* by user */
    struct kymo_frame frames[KYMO_STACK_MAX_DEPTH - 1];
};

static void write_defaults(struct kymo_buffer *out, const struct timebase *timebase)
{
    size_t defaults = kymo_proto_begin(out, PB_DEFAULTS_PERF_SAMPLE);
    size_t start = kymo_proto_begin(out, PB_SAMPLE_DEFAULTS_TIMEBASE);
    kymo_proto_uint(out, timebase->is_frequency ? PB_TIMEBASE_FREQUENCY : PB_TIMEBASE_PERIOD,
                    timebase->value);
    kymo_proto_string(out, PB_TIMEBASE_NAME, timebase->name);
    kymo_proto_end(out, start);
    kymo_proto_end(out, defaults);
}

static void write_sample(struct kymo_writer *writer, struct kymo_stack_sequence *sequence,
                         const struct sample *sample)
{
    struct kymo_buffer *out = &writer->packets;
    size_t packet = kymo_packet_begin(writer, sequence->id, sample->time_ns);
    kymo_stack_sequence_intern(sequence, writer, sample->stack);
    size_t start = kymo_proto_begin(out, PB_PACKET_PERF_SAMPLE);
    kymo_proto_uint(out, PB_SAMPLE_CPU, sample->cpu);
    kymo_proto_int(out, PB_SAMPLE_PID, sample->pid);
    kymo_proto_int(out, PB_SAMPLE_TID, sample->tid);
    kymo_proto_uint(out, PB_SAMPLE_CPU_MODE,
                    sample->in_kernel ? PB_CPU_MODE_KERNEL : PB_CPU_MODE_USER);
    kymo_proto_uint(out, PB_SAMPLE_CALLSTACK, sample->stack->id);
    if (sample->period)
        kymo_proto_uint(out, PB_SAMPLE_KYMO_PERIOD, sample->period);
    kymo_proto_end(out, start);
    kymo_packet_end(writer, packet);
}

static void encode(void *state, const struct kymo_block *header, struct kymo_encoding *encoding)
{
    const struct sample_block *block = (const struct sample_block *)header;
    KYMO_AUTO_BUFFER struct kymo_buffer defaults = { 0 };
    write_defaults(&defaults, &block->timebase);
    struct kymo_stack_sequence *sequence =
        kymo_stack_encoder_select(state, encoding->writer, block->table, &defaults);
    for (size_t i = 0; sequence && i < header->events; i++)
        write_sample(encoding->writer, sequence, &block->samples[i]);
}

static void finish(void *state, KYMO_UNUSED struct kymo_encoding *encoding)
{
    kymo_stack_encoder_deinit(state);
}

static void release(struct kymo_block *header)
{
    kymo_stack_table_unref(((struct sample_block *)header)->table);
}

static const struct kymo_block_type block_type = {
    .state_size = sizeof(struct kymo_stack_encoder),
    .encode = encode,
    .finish = finish,
    .release = release,
};

struct kymo_profile *kymo_profile_create(const struct kymo_profile_config *config)
{
    struct kymo_profile *profile = calloc(1, sizeof(*profile));
    if (!profile)
        return NULL;
    const struct perf_event_attr *attr = &config->event->attr;
    memcpy(profile->timebase.name, config->event->name, sizeof(profile->timebase.name));
    profile->timebase.is_frequency = attr->freq;
    profile->timebase.value = attr->sample_period;
    /* A clock's period never changes, but the rest of its group count what they will. */
    profile->keeps_periods =
        !kymo_perf_event_is_clock(config->event) || attr->sample_type & PERF_SAMPLE_READ;
    profile->register_mask = attr->sample_regs_user;
    profile->machine = config->machine;
    profile->kernel = config->kernel;
    profile->table_limit = config->table_limit;
    return profile;
}

static void lane_destroy(struct lane *lane)
{
    kymo_stack_table_unref(lane->table);
    free(lane->pending.items);
    free(lane);
}

void kymo_profile_destroy(struct kymo_profile *profile)
{
    if (!profile)
        return;
    KYMO_MAP_FOREACH(entry, &profile->lanes)
        lane_destroy(entry->pointer);
    kymo_map_deinit(&profile->lanes);
    free(profile);
}

static struct lane *find_lane(struct kymo_profile *profile, uid_t user)
{
    struct lane *lane = kymo_map_get(&profile->lanes, user);
    if (lane || !(lane = calloc(1, sizeof(*lane))))
        return lane;
    lane->table = kymo_stack_table_create();
    if (lane->table && kymo_map_put(&profile->lanes, user, lane))
        return lane;
    lane_destroy(lane);
    return NULL;
}

static size_t read_words(struct kymo_cursor in, uint64_t *words, size_t capacity)
{
    size_t count = KYMO_MIN(kymo_cursor_left(&in) / sizeof(*words), capacity);
    if (count)
        memcpy(words, in.at, count * sizeof(*words));
    return count;
}

/* A sample with no call chain at all is just its instruction. */
static size_t read_chain(const struct kymo_perf_record *record, uint64_t context, bool is_there,
                         uint64_t *chain, size_t capacity)
{
    struct kymo_cursor part = kymo_perf_callchain_part(record->sample.callchain, context);
    if (kymo_cursor_left(&part) || !is_there || !record->sample.ip)
        return read_words(part, chain, capacity);
    chain[0] = record->sample.ip;
    return 1;
}

static bool is_in_kernel(const struct kymo_perf_record *record)
{
    return (record->misc & PERF_RECORD_MISC_CPUMODE_MASK) != PERF_RECORD_MISC_USER;
}

static size_t kernel_frames(struct kymo_profile *profile, const struct kymo_perf_record *record)
{
    uint64_t chain[MAX_KERNEL_FRAMES];
    size_t count =
        read_chain(record, PERF_CONTEXT_KERNEL, is_in_kernel(record), chain, KYMO_COUNT(chain));
    /* A return address may already be in the next function. */
    for (size_t i = 0; i < count; i++)
        profile->frames[i] = (struct kymo_frame){ profile->kernel, chain[i] - (i > 0) };
    return count;
}

/* Follows the `first` frames, which are the kernel's, and returns the number of all. */
static size_t user_frames(struct kymo_profile *profile, const struct kymo_perf_record *record,
                          struct kymo_space *space, size_t first, enum kymo_stack_end *end)
{
    uint64_t chain[KYMO_STACK_MAX_DEPTH], registers[MAX_REGISTERS];
    struct kymo_frame *frames = profile->frames + first;
    size_t room = KYMO_COUNT(profile->frames) - first;
    struct kymo_stack_sample sample = {
        .machine = profile->machine,
        .stack = record->sample.stack.at,
        .stack_size = kymo_cursor_left(&record->sample.stack),
        .chain = chain,
        .chain_count =
            read_chain(record, PERF_CONTEXT_USER, !is_in_kernel(record), chain, KYMO_COUNT(chain)),
    };
    if (record->sample.registers_abi != PERF_SAMPLE_REGS_ABI_64) {
        size_t count = KYMO_MIN(sample.chain_count, room);
        for (size_t i = 0; i < count; i++)
            frames[i] = kymo_space_resolve(space, chain[i] - (i > 0));
        if (count < sample.chain_count)
            *end = KYMO_STACK_CUT;
        return first + count;
    }
    read_words(record->sample.registers, registers, MAX_REGISTERS);
    kymo_registers_from_perf(profile->machine, profile->register_mask, registers,
                             &sample.registers);
    /* Inside exec, the registers are still those of a program that is gone. */
    if (first && !sample.stack_size && !kymo_space_find(space, sample.registers.pc))
        return first;
    return first + kymo_unwind(space, &sample, frames, room, end);
}

const struct kymo_stack *kymo_profile_add(struct kymo_profile *profile,
                                          const struct kymo_perf_record *record,
                                          struct kymo_space *space, uid_t user)
{
    struct lane *lane = find_lane(profile, user);
    if (!lane)
        return NULL;
    enum kymo_stack_end end = KYMO_STACK_COMPLETE;
    size_t count = user_frames(profile, record, space, kernel_frames(profile, record), &end);
    struct sample sample = {
        .time_ns = record->time_ns,
        .stack = kymo_stack_table_add(lane->table, profile->frames, count,
                                      count ? end : KYMO_STACK_BROKEN),
        .pid = record->pid,
        .tid = record->tid,
        .period = profile->keeps_periods ? KYMO_MIN(record->sample.period, MAX_PERIOD) : 0,
        .cpu = KYMO_MIN(record->cpu, UINT16_MAX),
        .in_kernel = is_in_kernel(record),
    };
    return sample.stack && KYMO_ARRAY_PUSH(&lane->pending, sample) ? sample.stack : NULL;
}

bool kymo_profile_is_full(const struct kymo_profile *profile, uid_t user)
{
    const struct lane *lane = kymo_map_get(&profile->lanes, user);
    return lane && kymo_stack_table_exceeds(lane->table, profile->table_limit);
}

static struct kymo_block *make_block(const struct kymo_profile *profile, struct lane *lane,
                                     uid_t user)
{
    size_t size = lane->pending.count * sizeof(struct sample);
    struct sample_block *block = kymo_block_create(&block_type, sizeof(*block) + size);
    if (!block)
        return NULL;
    block->table = kymo_stack_table_ref(lane->table);
    block->timebase = profile->timebase;
    memcpy(block->samples, lane->pending.items, size);

    struct kymo_block *header = &block->block;
    header->bytes += kymo_stack_table_take_growth(lane->table);
    header->events = lane->pending.count;
    header->user = user;
    header->first_ns = UINT64_MAX;
    KYMO_ARRAY_FOREACH(sample, &lane->pending) {
        header->first_ns = KYMO_MIN(header->first_ns, sample->time_ns);
        header->last_ns = KYMO_MAX(header->last_ns, sample->time_ns);
    }
    return header;
}

static bool drop_if_idle(struct kymo_map_entry *entry, KYMO_UNUSED void *context)
{
    struct lane *lane = entry->pointer;
    bool idle = lane->idle_flushes > MAX_IDLE_FLUSHES;
    if (idle)
        lane_destroy(lane);
    return idle;
}

uint64_t kymo_profile_flush(struct kymo_profile *profile,
                            void (*publish)(void *context, struct kymo_block *block), void *context)
{
    uint64_t lost = 0;
    KYMO_MAP_FOREACH(entry, &profile->lanes) {
        struct lane *lane = entry->pointer;
        lane->idle_flushes = lane->pending.count ? 0 : lane->idle_flushes + 1;
        if (!lane->pending.count)
            continue;
        struct kymo_block *block = make_block(profile, lane, (uid_t)entry->key);
        if (block)
            publish(context, block);
        else
            lost += lane->pending.count;
        lane->pending.count = 0;
        kymo_stack_table_renew(&lane->table, profile->table_limit);
    }
    kymo_map_remove_if(&profile->lanes, drop_if_idle, NULL);
    return lost;
}
