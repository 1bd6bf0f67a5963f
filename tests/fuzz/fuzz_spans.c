/*
 * A program's shared memory, as the recorder drains, reduces and encodes it. The input is a
 * protobuf message whose fields are steps, so that most of what a step writes has the right form.
 */
#include <sys/mman.h>
#include <sys/stat.h>

#include "fuzz/support/stage.h"
#include "sources/spans/reduce.h"

enum step {
    POKE = 1, /* 1: offset, 2: bytes */
    SITE,     /* 1: site, 2: description */
    CHUNK,    /* 1: page, 2: layout, 3: writer, 4: sequence, 5: opened */
    RECORD,   /* 1: kind, 2: site, 3: ticks, 4: payload, 5: repeats */
    RELEASE,  /* 1: closed, 2: is_last */
    DRAIN,    /* 1: evictions */
    STEPS
};

#define RECORDING 2
#define RECORDS_MAX 4096

struct scene {
    struct kymo_source source;
    struct kymo_producer *producer; /* NULL once it has ended */
    struct kymo_span_drain drain;
    struct kymo_reducer reducer;
    uint8_t *memory; /* the program's own mapping */
    struct kymo_pages pages;
    struct kymo_chunk chunk; /* the one being written */
    size_t records;
};

static void write_record(struct scene *scene, const struct kymo_wire_field *at)
{
    struct kymo_chunk_header *header = kymo_chunk_header(&scene->chunk);
    size_t size = KYMO_MIN(kymo_cursor_left(&at[4].bytes), 8 * KYMO_PAYLOAD_WORDS_MAX);
    size_t words = (size + 7) / 8, room = kymo_chunk_capacity(&scene->chunk);
    for (uint64_t i = 0; i <= at[5].value && scene->records < RECORDS_MAX; i++, scene->records++) {
        uint64_t used = header->committed, *record = (uint64_t *)(header + 1);
        if (used >= room || words >= room - used)
            return;
        record[used] =
            at[3].value << 32 | kymo_record_head(at[1].value & 7, at[2].value & 0x7ffff, words);
        if (size)
            memcpy(record + used + 1, at[4].bytes.at, size);
        header->committed += 1 + words;
    }
}

static void write_step(struct scene *scene, enum step step, const struct kymo_wire_field *at)
{
    struct kymo_control *control = (void *)scene->memory;
    struct kymo_pages *pages = &scene->pages;
    uint32_t page = at[1].value % KYMO_SHM_PAGES;
    if (step == POKE) {
        fuzz_poke(control, KYMO_SHM_SIZE, at[1].value, at[2].bytes);
    } else if (step == SITE) {
        fuzz_poke(control, KYMO_SHM_SIZE, KYMO_SITES_OFFSET + 8 * at[1].value, at[2].bytes);
        control->sites_used = KYMO_MAX(control->sites_used, (uint32_t)at[1].value);
    } else if (step == CHUNK &&
               kymo_moved(kymo_chunk_begin_write(pages, page, at[2].value % 6, &scene->chunk))) {
        *kymo_chunk_header(&scene->chunk) =
            (struct kymo_chunk_header){ .recording = RECORDING,
                                        .writer = (uint32_t)at[3].value,
                                        .sequence = (uint32_t)at[4].value,
                                        .opened = (uint32_t)at[5].value };
        control->pages_touched = KYMO_MAX(control->pages_touched, page + 1);
    } else if (step == RECORD && scene->chunk.bytes) {
        write_record(scene, at);
    } else if (step == RELEASE && scene->chunk.bytes) {
        kymo_chunk_header(&scene->chunk)->closed = (uint32_t)at[1].value;
        kymo_chunk_header(&scene->chunk)->is_last = (uint32_t)at[2].value;
        kymo_chunk_end_write(pages, &scene->chunk);
    }
}

static void retire(struct scene *scene)
{
    if (scene->producer)
        kymo_reduce_forget(scene->producer);
    kymo_producer_destroy(KYMO_TAKE_PTR(scene->producer));
}

/* Does for one producer what the source does for each. */
static void reduce(struct kymo_source *source, enum kymo_flush flush)
{
    struct scene *scene = (struct scene *)source;
    struct kymo_producer *producer = scene->producer;
    if (!producer)
        return;
    scene->drain.blocks = NULL;
    scene->drain.last_block = &scene->drain.blocks;
    kymo_timeline_add(&scene->drain.timeline, kymo_clock_pair_read(KYMO_TICKS_BOOTTIME));
    bool is_last = flush == KYMO_FLUSH_FINAL || producer->is_damaged;
    CHECK(kymo_producer_drain(producer, &scene->drain, true, is_last) == is_last);
    kymo_producer_sweep(producer, fuzz_now_ns);
    for (struct kymo_span_block *block = scene->drain.blocks, *next; block; block = next) {
        next = block->next;
        kymo_reduce_block(&scene->reducer, block);
    }
    CHECK(!producer->queued_bytes);
    kymo_reduce_overdue(&scene->reducer, producer, producer->drained_ns);
    if (is_last)
        retire(scene);
    else if (flush == KYMO_FLUSH_SNAPSHOT)
        kymo_reduce_snapshot(&scene->reducer, producer);
}

static struct kymo_error *start(struct kymo_source *source)
{
    struct scene *scene = (struct scene *)source;
    struct kymo_control control = { .recording = RECORDING,
                                    .version = KYMO_PROTOCOL_VERSION,
                                    .pid = FUZZ_PID,
                                    .settings.recorder = RECORDING };
    KYMO_AUTO_CLOSE int fd = kymo_pages_create_file("fuzz", KYMO_SHM_SIZE);
    struct stat status;
    CHECK(fstat(fd, &status) == 0 && write(fd, &control, sizeof(control)) > 0);
    scene->memory = mmap(NULL, KYMO_SHM_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(kymo_pages_init(&scene->pages, scene->memory + KYMO_PAGES_OFFSET,
                          KYMO_SHM_SIZE - KYMO_PAGES_OFFSET, KYMO_SHM_PAGE_SIZE));
    struct kymo_terms terms = { .settings = control.settings, .memfd_device = status.st_dev };
    CHECK(kymo_producer_open(fd, &terms, &scene->producer) == KYMO_ATTACH_DONE);
    CHECK(kymo_producer_attach(scene->producer, &terms) == KYMO_ATTACH_DONE);
    scene->producer->pid = FUZZ_PID;
    scene->producer->inode = 1;
    scene->producer->process = kymo_process_ref(
        kymo_catalog_process(kymo_recorder_catalog(source->recorder), FUZZ_PID, fuzz_now_ns));

    scene->drain.tick_source = KYMO_TICKS_BOOTTIME;
    scene->drain.start_ns = fuzz_now_ns;
    kymo_timeline_add(&scene->drain.timeline, kymo_clock_pair_read(KYMO_TICKS_BOOTTIME));
    kymo_reducer_start(&scene->reducer, source);
    return NULL;
}

static void destroy(struct kymo_source *source)
{
    struct scene *scene = (struct scene *)source;
    retire(scene);
    munmap(scene->memory, KYMO_SHM_SIZE);
    free(scene->reducer.async_events.items);
    free(scene->drain.pieces.items);
}

void fuzz_one(struct kymo_cursor input)
{
    static const struct kymo_source_type type = {
        .name = "spans", .start = start, .reduce = reduce, .destroy = destroy
    };
    static const char *const rules[] = { "slow=run:1ms", "app", NULL };
    struct scene scene = { .source.type = &type };
    struct fuzz_stage stage;
    fuzz_stage_init(&stage, kymo_wire_parse(input).at[STEPS].value ? rules : NULL);
    fuzz_stage_add(&stage, &scene.source);
    fuzz_stage_start(&stage);
    KYMO_WIRE_FOREACH(step, &input) {
        struct kymo_wire_message fields = kymo_wire_parse(step.bytes);
        if (step.number == DRAIN) {
            stage.evictions = fields.at[1].value;
            fuzz_stage_flush(&stage, KYMO_FLUSH_TICK);
        } else if (scene.producer) {
            write_step(&scene, step.number, fields.at);
        }
    }
    fuzz_stage_finish(&stage);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    return fuzz_mutate_proto(data, size, max_size, seed);
}
