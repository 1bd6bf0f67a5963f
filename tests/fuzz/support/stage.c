#include "fuzz/support/stage.h"

#include <event2/event.h>

#include "recorder/drainer.h"
#include "trace/reader/reader.h"

FUZZ_REPLACE(kymo_drainer_start);

struct kymo_error *fake_kymo_drainer_start(KYMO_UNUSED struct kymo_drainer *drainer,
                                           KYMO_UNUSED struct kymo_source *const *sources)
{
    return NULL;
}

static void add(struct kymo_sink *sink, struct kymo_block *block, KYMO_UNUSED uint64_t watermark_ns)
{
    struct fuzz_stage *stage = KYMO_CONTAINER_OF(sink, struct fuzz_stage, sink);
    CHECK(block->first_ns <= block->last_ns);
    if (!(stage->evictions & 1))
        kymo_output_encode(&stage->output, block);
    stage->evictions >>= 1;
    kymo_block_unref(block);
}

static bool fire(KYMO_UNUSED struct kymo_sink *sink, const struct kymo_trigger *trigger)
{
    CHECK(trigger->rule && strlen(trigger->detail));
    return true;
}

void fuzz_stage_init(struct fuzz_stage *stage, const char *const *rules)
{
    *stage = (struct fuzz_stage){
        .sink = { .add = add, .fire = fire },
        .target = { .kind = KYMO_TARGET_PROCESS, .pid = FUZZ_PID },
        .preamble = { .target = &stage->target },
        .file = fuzz_file_create((struct kymo_cursor){ 0 }),
    };
    for (; rules && *rules; rules++)
        CHECK_OK(kymo_rules_add(&stage->rules, *rules));
    struct kymo_recorder_options options = { event_base_new(), &stage->target,
                                             stage->rules.count ? &stage->rules : NULL };
    CHECK_OK(kymo_recorder_create(&options, &stage->recorder));
}

void fuzz_stage_add(struct fuzz_stage *stage, struct kymo_source *source)
{
    if (!source)
        return;
    kymo_recorder_add(stage->recorder, source);
    stage->sources[source->index] = source;
    stage->preamble.sources[source->index] = source->type;
    CHECK_OK(kymo_recorder_start_source(stage->recorder, source));
}

void fuzz_stage_start(struct fuzz_stage *stage)
{
    struct kymo_output_options options = { .preamble = &stage->preamble,
                                           .catalog = kymo_recorder_catalog(stage->recorder),
                                           .compression = KYMO_COMPRESS_NONE,
                                           .from_ns = FUZZ_START_NS,
                                           .is_window = stage->rules.count };
    CHECK_OK(kymo_output_init(&stage->output, stage->file.fd, "the trace", &options));
    CHECK_OK(kymo_recorder_start(stage->recorder, &stage->sink));
}

void fuzz_stage_flush(struct fuzz_stage *stage, enum kymo_flush flush)
{
    fuzz_now_ns += KYMO_TICK_NS;
    for (struct kymo_source **source = stage->sources; *source; source++)
        if ((*source)->type->drain)
            (*source)->type->drain(*source, &(struct kymo_drain){ flush, fuzz_now_ns, 0, true });
    for (struct kymo_source **source = stage->sources; *source; source++)
        if ((*source)->type->reduce)
            (*source)->type->reduce(*source, flush);
    kymo_output_advance(&stage->output, 0);
}

void fuzz_stage_finish(struct fuzz_stage *stage)
{
    uint64_t bytes;
    fuzz_stage_flush(stage, stage->rules.count ? KYMO_FLUSH_SNAPSHOT : KYMO_FLUSH_FINAL);
    CHECK_OK(kymo_output_finish(&stage->output, fuzz_now_ns, &bytes));
    fuzz_check_trace(&stage->file);

    struct event_base *loop = kymo_recorder_loop(stage->recorder);
    kymo_recorder_destroy(stage->recorder);
    event_base_free(loop);
    kymo_rules_deinit(&stage->rules);
    fuzz_file_close(&stage->file);
}

static struct kymo_error *ignore(KYMO_UNUSED void *context,
                                 KYMO_UNUSED const struct kymo_trace_event *event)
{
    return NULL;
}

uint64_t fuzz_check_trace(const struct fuzz_file *file)
{
    KYMO_AUTO(kymo_trace_deinit) struct kymo_trace trace = { 0 };
    CHECK_OK(kymo_trace_read(&trace, file->path, NULL, ignore, NULL));
    CHECK(trace.ending == KYMO_TRACE_WHOLE && !trace.unknown_packets);
    return trace.skipped_events;
}
