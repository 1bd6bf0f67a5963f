#include "recorder/recorder.h"

#include <assert.h>
#include <event2/event.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/map.h"
#include "recorder/catalog.h"
#include "recorder/drainer.h"

/* For each format, so that weeks of notes on programs leave room for any other note. */
#define NOTES_OF_A_KIND 16

/* Sources may report on a task this long after its exit. */
#define NAMES_KEPT_NS KYMO_SECOND

#define TICK_MIN_NS (10 * KYMO_MILLISECOND)

struct kymo_recorder {
    struct kymo_recorder_options options;
    struct kymo_rules no_rules;
    struct kymo_catalog *catalog;
    struct kymo_bell bell;
    struct event *early_tick;
    uint64_t tick_ns; /* from the last flush to the next */
    struct kymo_drainer *drainer;
    struct kymo_sink *sink;
    KYMO_ARRAY(struct kymo_block *) early; /* published before there was a sink */

    struct kymo_source *sources[KYMO_SOURCES_MAX];
    struct kymo_counts counts[KYMO_SOURCES_MAX];
    unsigned added;

    uint64_t start_ns, watermark_ns;
    uint64_t horizon_ns; /* names from before it are no longer needed */
    struct kymo_intern notes;
    struct kymo_map notes_by_format;
};

static void on_early_tick(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *recorder)
{
    kymo_recorder_flush(recorder, KYMO_FLUSH_TICK);
}

/* Tasks that come and go by the thousand are written and forgotten a batch at a time. */
static void prune(struct kymo_recorder *recorder)
{
    uint64_t due_ns = kymo_catalog_prune(recorder->catalog, recorder->horizon_ns);
    /* The pace slackens gradually, as a storm that was held up for a moment goes on. */
    due_ns = KYMO_MIN(KYMO_MIN(due_ns, 2 * recorder->tick_ns), KYMO_TICK_NS);
    recorder->tick_ns = KYMO_MAX(due_ns, TICK_MIN_NS);
    if (recorder->tick_ns < KYMO_TICK_NS && !kymo_recorder_is_watching(recorder)) {
        struct timeval wait = kymo_timeval(recorder->tick_ns);
        event_add(recorder->early_tick, &wait);
    }
}

/* A trace must have the tasks before they are forgotten. A flight recorder writes nothing yet. */
static void prune_early(struct kymo_recorder *recorder)
{
    if (kymo_recorder_is_watching(recorder))
        prune(recorder);
    else
        kymo_recorder_flush(recorder, KYMO_FLUSH_TICK);
}

static void reduce(void *context)
{
    struct kymo_recorder *recorder = context;
    struct kymo_drained drained = kymo_drainer_collect(recorder->drainer);
    for (unsigned i = 0; i < recorder->added; i++) {
        struct kymo_source *source = recorder->sources[i];
        if (drained.sources >> i & 1 && source->type->reduce)
            source->type->reduce(source, drained.flush);
    }
    if (!drained.flush) {
        if (kymo_catalog_wants_prune(recorder->catalog))
            prune_early(recorder);
        return;
    }

    /* An event can reach its buffer just after a flush that is later than its time. */
    recorder->watermark_ns =
        KYMO_MAX(recorder->watermark_ns, kymo_clock_before(drained.flush_ns, KYMO_TICK_NS));
    uint64_t needed_ns = recorder->sink->flushed(recorder->sink, drained.flush, drained.flush_ns);
    recorder->horizon_ns = KYMO_MIN(needed_ns, kymo_clock_before(drained.flush_ns, NAMES_KEPT_NS));
    prune(recorder);
}

struct kymo_error *kymo_recorder_create(const struct kymo_recorder_options *options,
                                        struct kymo_recorder **out)
{
    struct kymo_recorder *recorder = calloc(1, sizeof(*recorder));
    if (!recorder)
        return kymo_error_no_memory();
    recorder->options = *options;
    recorder->tick_ns = KYMO_TICK_NS;
    recorder->watermark_ns = kymo_clock_now();

    recorder->early_tick = evtimer_new(options->loop, on_early_tick, recorder);
    struct kymo_error *err = recorder->early_tick
                                 ? kymo_catalog_create(options->target, &recorder->catalog)
                                 : kymo_error_no_memory();
    if (!err)
        err = kymo_bell_init(&recorder->bell, options->loop, reduce, recorder);
    if (!err)
        err = kymo_drainer_create(&recorder->bell, &recorder->drainer);
    if (err)
        kymo_recorder_destroy(recorder);
    else
        *out = recorder;
    return err;
}

/* Also releases the blocks that the source published while it started. */
static void remove_source(struct kymo_recorder *recorder, unsigned index)
{
    KYMO_ARRAY_FOREACH(block, &recorder->early)
        if (*block && (*block)->source == index)
            kymo_block_unref(KYMO_TAKE_PTR(*block));
    struct kymo_source *source = KYMO_TAKE_PTR(recorder->sources[index]);
    if (source)
        source->type->destroy(source);
}

void kymo_recorder_destroy(struct kymo_recorder *recorder)
{
    if (!recorder)
        return;
    if (recorder->drainer)
        kymo_drainer_stop(recorder->drainer);
    for (unsigned i = recorder->added; i--;)
        remove_source(recorder, i);
    free(recorder->early.items);
    kymo_drainer_destroy(recorder->drainer);
    kymo_bell_deinit(&recorder->bell);
    if (recorder->early_tick)
        event_free(recorder->early_tick);
    kymo_catalog_destroy(recorder->catalog);
    kymo_intern_deinit(&recorder->notes);
    kymo_map_deinit(&recorder->notes_by_format);
    free(recorder);
}

void kymo_recorder_add(struct kymo_recorder *recorder, struct kymo_source *source)
{
    assert(recorder->added < KYMO_SOURCE_OWN);
    source->recorder = recorder;
    source->index = recorder->added++;
    recorder->sources[source->index] = source;
}

struct kymo_error *kymo_recorder_start_source(struct kymo_recorder *recorder,
                                              struct kymo_source *source)
{
    recorder->start_ns = recorder->start_ns ?: kymo_clock_now();
    struct kymo_error *err = source->type->start ? source->type->start(source) : NULL;
    if (err)
        remove_source(recorder, source->index);
    return err;
}

struct kymo_error *kymo_recorder_start(struct kymo_recorder *recorder, struct kymo_sink *sink)
{
    recorder->start_ns = recorder->start_ns ?: kymo_clock_now();
    recorder->sink = sink;
    KYMO_ARRAY_FOREACH(block, &recorder->early)
        if (*block)
            sink->add(sink, *block, recorder->watermark_ns);
    recorder->early.count = 0;
    return kymo_drainer_start(recorder->drainer, recorder->sources);
}

void kymo_recorder_flush(struct kymo_recorder *recorder, enum kymo_flush flush)
{
    for (unsigned i = 0; flush == KYMO_FLUSH_SNAPSHOT && i < recorder->added; i++) {
        struct kymo_source *source = recorder->sources[i];
        if (source && source->type->catch_up)
            source->type->catch_up(source);
    }
    kymo_drainer_request(recorder->drainer, flush);
}

void kymo_recorder_stop(struct kymo_recorder *recorder)
{
    /* Stopping one source can take a while, and the others fill their buffers meanwhile. */
    for (unsigned i = recorder->added; i--;) {
        struct kymo_source *source = recorder->sources[i];
        if (source && source->type->stop)
            source->type->stop(source);
    }
    kymo_drainer_stop(recorder->drainer);
    kymo_drainer_finish(recorder->drainer);
    reduce(recorder);
    event_del(recorder->early_tick);
}

bool kymo_recorder_busy(struct kymo_recorder *recorder)
{
    for (unsigned i = 0; i < recorder->added; i++) {
        struct kymo_source *source = recorder->sources[i];
        if (source && source->type->busy && source->type->busy(source))
            return true;
    }
    return false;
}

void kymo_recorder_pause(struct kymo_recorder *recorder, bool paused, uint64_t time_ns)
{
    for (unsigned i = 0; i < recorder->added; i++) {
        struct kymo_source *source = recorder->sources[i];
        if (source && source->type->pause)
            source->type->pause(source, paused, time_ns);
    }
}

void kymo_source_publish(struct kymo_source *source, struct kymo_block *block)
{
    struct kymo_recorder *recorder = source->recorder;
    block->source = source->index;
    recorder->counts[source->index].events += block->events;
    recorder->counts[source->index].lost += block->lost;
    if (recorder->sink)
        recorder->sink->add(recorder->sink, block, recorder->watermark_ns);
    else if (!KYMO_ARRAY_PUSH(&recorder->early, block))
        kymo_block_unref(block);
}

void kymo_source_lose(struct kymo_source *source, uint64_t events)
{
    static const struct kymo_block_type nothing;
    struct kymo_block *block = events ? kymo_block_create(&nothing, sizeof(*block)) : NULL;
    if (!block)
        return;
    block->first_ns = block->last_ns = kymo_clock_now();
    block->lost = events;
    kymo_source_publish(source, block);
}

struct kymo_error *kymo_source_watch(struct kymo_source *source, int fd)
{
    return kymo_drainer_watch(source->recorder->drainer, source, fd);
}

void kymo_source_unwatch(struct kymo_source *source, int fd)
{
    kymo_drainer_unwatch(source->recorder->drainer, fd);
}

void kymo_recorder_note(struct kymo_recorder *recorder, const char *format, ...)
{
    char note[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(note, sizeof(note), format, args);
    va_end(args);

    uint64_t count = kymo_map_get_number(&recorder->notes_by_format, (uintptr_t)format);
    bool added;
    if (count == NOTES_OF_A_KIND ||
        !kymo_intern_add(&recorder->notes, note, strlen(note), &added) || !added)
        return;
    kymo_map_put_number(&recorder->notes_by_format, (uintptr_t)format, ++count);
    if (count == NOTES_OF_A_KIND) {
        static const char last[] = "further notes of that kind are left out";
        kymo_intern_add(&recorder->notes, last, sizeof(last) - 1, NULL);
    }
}

bool kymo_recorder_fire(struct kymo_recorder *recorder, const struct kymo_trigger *trigger)
{
    struct kymo_sink *sink = recorder->sink;
    return !sink || !sink->fire || sink->fire(sink, trigger);
}

struct kymo_rules *kymo_recorder_rules(struct kymo_recorder *recorder)
{
    return recorder->options.rules ? recorder->options.rules : &recorder->no_rules;
}

bool kymo_recorder_is_watching(const struct kymo_recorder *recorder)
{
    return recorder->options.rules;
}

struct kymo_catalog *kymo_recorder_catalog(struct kymo_recorder *recorder)
{
    return recorder->catalog;
}

struct kymo_target *kymo_recorder_target(struct kymo_recorder *recorder)
{
    return recorder->options.target;
}

struct event_base *kymo_recorder_loop(struct kymo_recorder *recorder)
{
    return recorder->options.loop;
}

const struct kymo_source_type *kymo_recorder_source_type(const struct kymo_recorder *recorder,
                                                         unsigned index)
{
    return recorder->sources[index] ? recorder->sources[index]->type : NULL;
}

struct kymo_counts kymo_recorder_counts(const struct kymo_recorder *recorder, unsigned index)
{
    return recorder->counts[index];
}

uint64_t kymo_recorder_start_ns(const struct kymo_recorder *recorder)
{
    return recorder->start_ns;
}

const struct kymo_intern *kymo_recorder_notes(const struct kymo_recorder *recorder)
{
    return &recorder->notes;
}
