/*
 * pt-encode [OPTION...] PATH OUTPUT
 *
 * Makes the perf.data that Intel PT would have given for a path from pt-step. An instruction takes
 * 1 ns and a visit to the kernel 1 us. It prints the number of instructions that were traced.
 *
 *   --cpus N            a buffer for each of N CPUs, with context switches; else one per thread
 *   --cpu-wide          the context switches are those that root records
 *   --untimed-records   the records have no times, as with perf record --per-thread
 *   --pipe, --raw       perf's pipe format, or the first buffer's packets alone
 *   --timing KIND       none, tsc, mtc (the default) or cyc
 *   --plain-returns     no return compression
 *   --sync BYTES        between sync points (16384)
 *   --chunk BYTES       of a buffer, before perf collects it (131072)
 *   --snapshot BYTES    perf then takes the last BYTES, however many of them it has already
 *   --kernel            the kernel is traced too, with packets that fit no code
 *   --interrupt N       an interrupt before every Nth instruction
 *   --overflow AT:N     N instructions are lost, from number AT; it may be repeated
 *   --skip N, --stop N  the trace has the instructions from number N, or before it
 *   --repeat N          the path, which must end where it began, is run N times
 *   --truth FILE        what happened, in lines of these forms, with addresses in hexadecimal:
 *
 *     map PID START END OFFSET FILE
 *     KIND PID TID INSTRUCTIONS NS FROM TO DEPTH IS_LOST
 *
 * KIND is start (also after an overflow), branch, jump, call, return, syscall, signal or exec.
 * INSTRUCTIONS counts the thread's since the trace began, this one and the lost ones included.
 */
#include <err.h>
#include <getopt.h>
#include <inttypes.h>

#include "base/file.h"
#include "perf_data.h"

enum {
    MAX_BUFFERS = 64,
    KERNEL_TICKS = 1000 * TICKS_PER_NS,
};

struct thread {
    int32_t pid, tid;
    uint64_t instructions, next_ip;
    bool was_lost;
};

struct buffer {
    struct packets packets;
    struct thread *thread; /* that is running, or NULL */
    struct origin last;
    size_t collected;
};

struct range {
    uint64_t first, count;
};

static struct packet_options packet_options = { .timing = TIMING_MTC, .sync_period = 16384 };
static struct perf_data_options options = { .packets = &packet_options };
static uint64_t chunk_size = 131072, interrupt_period, skip, stop = UINT64_MAX, repeats = 1;
static KYMO_ARRAY(struct range) overflows;
static bool is_raw;
static FILE *output, *truth;

static struct perf_data data;
static struct thread threads[MAX_BUFFERS];
static struct buffer buffers[MAX_BUFFERS];
static uint64_t now = 1ULL << 40, number, traced;

static struct origin origin_of(struct buffer *buffer)
{
    int32_t cpu = options.cpus ? (int32_t)(buffer - buffers) : -1;
    if (buffer->thread)
        buffer->last = (struct origin){ buffer->thread->pid, buffer->thread->tid, cpu, now };
    struct origin origin = buffer->last;
    origin.ticks = now;
    return origin;
}

static void collect(void)
{
    for (struct buffer *buffer = buffers; buffer < buffers + MAX_BUFFERS && !is_raw; buffer++) {
        struct kymo_buffer part = buffer->packets.bytes;
        if (part.size == buffer->collected)
            continue;
        size_t offset = options.ring_size ? part.size - KYMO_MIN(part.size, options.ring_size)
                                          : buffer->collected;
        buffer->collected = part.size;
        part.data += offset;
        part.size -= offset;
        perf_data_trace(&data, origin_of(buffer), (uint32_t)(buffer - buffers), offset, &part);
    }
    if (!is_raw)
        perf_data_end_round(&data);
}

static void vacate(struct buffer *buffer, bool is_switch)
{
    if (!buffer->thread)
        return;
    packets_interrupt(&buffer->packets, buffer->thread->next_ip, now);
    packets_turn_off(&buffer->packets, now += KERNEL_TICKS);
    struct origin origin = origin_of(buffer);
    if (is_switch)
        perf_data_switch(&data, origin, true);
    buffer->thread = NULL;
    now += KERNEL_TICKS;
}

static struct thread *find_thread(int32_t pid, int32_t tid)
{
    struct thread *thread = threads;
    while (thread->tid && thread->tid != tid)
        if (++thread == threads + MAX_BUFFERS)
            errx(1, "too many threads");
    thread->pid = pid;
    thread->tid = tid;
    return thread;
}

/* A thread keeps its CPU until another needs it. CPUs are taken in turn, so threads migrate. */
static struct buffer *schedule(struct thread *thread)
{
    static unsigned turn;
    for (unsigned cpu = 0; cpu < options.cpus; cpu++)
        if (buffers[cpu].thread == thread)
            return &buffers[cpu];
    struct buffer *buffer = &buffers[options.cpus ? turn++ % options.cpus : thread - threads];
    if (buffer->thread == thread)
        return buffer;
    vacate(buffer, true);
    bool is_first = !buffer->last.tid;
    buffer->thread = thread;
    struct origin origin = origin_of(buffer);
    /* The first thread was running already when its exec enabled the events. */
    if (options.cpus && turn > 1)
        perf_data_switch(&data, origin, false);
    if (is_first && !is_raw)
        perf_data_trace_starts(&data, origin);
    now += KERNEL_TICKS;
    return buffer;
}

static void tell(const char *kind, const struct thread *thread, const struct path_step *step,
                 bool is_lost)
{
    if (truth && kind && number >= skip)
        (void)fprintf(truth, "%s %d %d %" PRIu64 " %" PRIu64 " %" PRIx64 " %" PRIx64 " %d %d\n",
                      kind, thread->pid, thread->tid, thread->instructions, perf_data_ns(now),
                      step->from, step->to, step->depth, is_lost);
}

static bool is_in_overflow(void)
{
    KYMO_ARRAY_FOREACH(range, &overflows)
        if (number - range->first < range->count)
            return true;
    return false;
}

static void run(struct thread *thread, const struct path_step *step)
{
    static const char *const kinds[] = {
        [PATH_TAKEN] = "branch",    [PATH_JUMP] = "jump",          [PATH_INDIRECT_JUMP] = "jump",
        [PATH_CALL] = "call",       [PATH_INDIRECT_CALL] = "call", [PATH_RETURN] = "return",
        [PATH_SYSCALL] = "syscall",
    };
    struct buffer *buffer = schedule(thread);
    struct packets *packets = &buffer->packets;
    bool is_lost = is_in_overflow();
    if (skip && number == skip)
        packets_join(packets, step->from, now);
    packets_turn_on(packets, now);
    if (interrupt_period && number % interrupt_period == 0 && thread->instructions && !is_lost) {
        packets_interrupt(packets, step->from, now);
        now += KERNEL_TICKS;
    }
    if (!thread->instructions || (thread->was_lost && !is_lost)) {
        int change = (step->kind == PATH_CALL || step->kind == PATH_INDIRECT_CALL) -
                     (step->kind == PATH_RETURN);
        tell("start", thread,
             &(struct path_step){ .to = step->from, .depth = step->depth - change }, false);
    }
    now += TICKS_PER_NS;
    (is_lost ? packets_lose : packets_run)(packets, step, now);
    thread->instructions++;
    thread->next_ip = step->to;
    thread->was_lost = is_lost;
    traced += !is_lost;
    tell(kinds[step->kind], thread, step, is_lost);
    if (step->kind == PATH_SYSCALL)
        now += KERNEL_TICKS;
    if (packets->bytes.size - buffer->collected >= chunk_size)
        collect();
}

static void note(struct thread *thread, const struct path_step *step, const struct path_text *text)
{
    if (truth && step->kind == PATH_MAP)
        (void)fprintf(truth, "map %d %" PRIx64 " %" PRIx64 " %" PRIx64 " %s\n", step->pid,
                      step->from, step->to, text->offset, text->text);
    if (step->kind == PATH_NAME && thread->instructions)
        tell("exec", thread, step, false);
    bool is_fork = step->kind == PATH_FORK;
    struct buffer *buffer =
        schedule(is_fork ? find_thread((int32_t)step->from, (int32_t)step->to) : thread);
    if (step->kind == PATH_SIGNAL) {
        packets_interrupt(&buffer->packets, step->from, now);
        now += KERNEL_TICKS;
        tell("signal", thread, step, is_in_overflow());
        return;
    }
    if (!is_raw)
        perf_data_note(&data, origin_of(buffer), step, text);
    now += KERNEL_TICKS;
    if (step->kind == PATH_EXIT)
        vacate(buffer, options.is_cpu_wide);
}

static void follow(const struct kymo_buffer *path, bool is_again)
{
    for (size_t at = 0; at < path->size && number < stop;) {
        const struct path_step *step = (const void *)(path->data + at);
        const struct path_text *text = (const void *)(step + 1);
        bool has_text = step->kind == PATH_MAP || step->kind == PATH_NAME;
        at += sizeof(*step) + (has_text ? sizeof(*text) : 0);
        struct thread *thread = find_thread(step->pid, step->tid);
        if (step->kind > PATH_SYSCALL) {
            if (!is_again || !has_text)
                note(thread, step, text);
            continue;
        }
        if (number >= skip)
            run(thread, step);
        number++;
    }
}

static FILE *create(const char *name)
{
    FILE *file = fopen(name, "w");
    if (!file)
        err(1, "cannot create %s", name);
    return file;
}

static enum timing parse_timing(const char *name)
{
    static const char *const names[] = { "none", "tsc", "mtc", "cyc" };
    for (size_t i = 0; i < KYMO_COUNT(names); i++)
        if (strcmp(name, names[i]) == 0)
            return (enum timing)i;
    errx(2, "no such timing: %s", name);
}

static void take_option(int letter)
{
    char *rest = NULL;
    uint64_t value = optarg ? strtoull(optarg, &rest, 0) : 0;
    /* clang-format off */
    switch (letter) {
    case 'c': options.cpus = (unsigned)KYMO_MIN(value, MAX_BUFFERS); break;
    case 'w': options.is_cpu_wide = true; break;
    case 'u': options.untimed_records = true; break;
    case 'p': options.is_pipe = true; break;
    case 'r': is_raw = true; break;
    case 't': packet_options.timing = parse_timing(optarg); break;
    case 'P': packet_options.plain_returns = true; break;
    case 's': packet_options.sync_period = value; break;
    case 'C': chunk_size = value; break;
    case 'S': options.ring_size = value; break;
    case 'K': packet_options.traces_kernel = true; break;
    case 'i': interrupt_period = value; break;
    case 'k': skip = value; break;
    case 'e': stop = value; break;
    case 'R': repeats = value; break;
    case 'T': truth = create(optarg); break;
    /* clang-format on */
    case 'o':
        if (!rest || *rest != ':' ||
            !KYMO_ARRAY_PUSH(&overflows, (struct range){ value, strtoull(rest + 1, NULL, 0) }))
            errx(2, "--overflow takes AT:N");
        break;
    default:
        exit(2);
    }
}

int main(int argc, char **argv)
{
    static const struct option known[] = {
        { "cpus", 1, 0, 'c' },          { "cpu-wide", 0, 0, 'w' }, { "untimed-records", 0, 0, 'u' },
        { "pipe", 0, 0, 'p' },          { "raw", 0, 0, 'r' },      { "timing", 1, 0, 't' },
        { "plain-returns", 0, 0, 'P' }, { "sync", 1, 0, 's' },     { "chunk", 1, 0, 'C' },
        { "interrupt", 1, 0, 'i' },     { "overflow", 1, 0, 'o' }, { "skip", 1, 0, 'k' },
        { "stop", 1, 0, 'e' },          { "repeat", 1, 0, 'R' },   { "truth", 1, 0, 'T' },
        { "snapshot", 1, 0, 'S' },      { "kernel", 0, 0, 'K' },   { 0 },
    };
    for (int letter; (letter = getopt_long(argc, argv, "", known, NULL)) != -1;)
        take_option(letter);
    if (argc - optind != 2 || (is_raw && options.cpus))
        errx(2, "usage: pt-encode [OPTION...] PATH OUTPUT");
    KYMO_AUTO_BUFFER struct kymo_buffer path = { 0 };
    struct kymo_error *failure = kymo_file_read(AT_FDCWD, argv[optind], INT32_MAX, &path);
    if (failure)
        errx(1, "%s", failure->message);
    output = create(argv[optind + 1]);
    if (!is_raw)
        perf_data_start(&data, output, &options);
    for (size_t i = 0; i < MAX_BUFFERS; i++)
        packets_init(&buffers[i].packets, &packet_options);

    for (uint64_t i = 0; i < repeats; i++)
        follow(&path, i > 0);
    for (size_t i = 0; i < MAX_BUFFERS; i++)
        vacate(&buffers[i], false);
    collect();
    if (is_raw)
        (void)fwrite(buffers->packets.bytes.data, 1, buffers->packets.bytes.size, output);
    else
        perf_data_finish(&data);
    if (ferror(output) || fclose(output) || (truth && fclose(truth)))
        err(1, "cannot write");
    printf("%" PRIu64 "\n", traced);
}
