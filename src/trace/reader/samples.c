/* Decodes stack samples, and what they measure. */
#include "base/clock.h"
#include "trace/counter_names.h"
#include "trace/reader/decoder.h"

/* How the PMUs of a hybrid CPU's kinds of core begin. */
static const char *const core_pmus[] = { "cpu_", "armv", "apple_" };

/* "cpu_core/cycles/u" and "cpu_atom/cycles/u" are parts of one measure, "cycles:u". */
static kymo_string_id without_core(struct kymo_decoder *decoder, const char *name)
{
    const char *first = strchr(name, '/'), *last = strrchr(name, '/');
    bool is_part = false;
    for (size_t i = 0; i < KYMO_COUNT(core_pmus) && first != last; i++)
        is_part |= strncmp(name, core_pmus[i], strlen(core_pmus[i])) == 0;
    if (!is_part)
        return kymo_trace_intern_text(decoder->trace, name);
    KYMO_AUTO_BUFFER struct kymo_buffer whole = { 0 };
    kymo_buffer_append(&whole, first + 1, (size_t)(last - first - 1));
    kymo_buffer_printf(&whole, "%s%s", last[1] && last[1] != ':' ? ":" : "", last + 1);
    kymo_decoder_check(decoder, !whole.failed);
    return kymo_trace_intern_text(decoder->trace, kymo_buffer_text(&whole));
}

static kymo_string_id name_timebase(struct kymo_decoder *decoder,
                                    const struct kymo_wire_message *timebase)
{
    const struct kymo_wire_field *at = timebase->at;
    struct kymo_cursor given = at[PB_TIMEBASE_NAME].bytes;
    if (!kymo_cursor_left(&given))
        given = kymo_wire_parse(at[RD_TIMEBASE_TRACEPOINT].bytes).at[RD_TRACEPOINT_NAME].bytes;
    KYMO_AUTO_BUFFER struct kymo_buffer name = { 0 };
    const char *counter = kymo_counter_name(at[PB_TIMEBASE_COUNTER].value);
    if (kymo_cursor_left(&given))
        kymo_buffer_append(&name, given.at, kymo_cursor_left(&given));
    else if (at[RD_TIMEBASE_RAW_EVENT].number || !counter)
        kymo_buffer_printf(&name, "unnamed");
    else
        kymo_buffer_printf(&name, "%s", counter);
    kymo_decoder_check(decoder, !name.failed);
    return without_core(decoder, kymo_buffer_text(&name));
}

static bool is_event(const char *name, const char *event)
{
    return strncmp(name, event, strlen(event)) == 0 && strchr(":/, ", name[strlen(event)]);
}

void kymo_decode_sample_defaults(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                                 struct kymo_cursor bytes)
{
    struct kymo_wire_message timebase =
        kymo_wire_parse(kymo_wire_parse(bytes).at[PB_SAMPLE_DEFAULTS_TIMEBASE].bytes);
    struct kymo_timebase *out = &sequence->timebase;
    *out = (struct kymo_timebase){ .name = name_timebase(decoder, &timebase) };

    /* A TraceConfig may give one of Perfetto's counters any name. */
    uint64_t counter = timebase.at[PB_TIMEBASE_COUNTER].value;
    const char *name = counter && kymo_counter_name(counter)
                           ? kymo_counter_name(counter)
                           : kymo_trace_text(decoder->trace, out->name);
    out->is_clock = is_event(name, "cpu-clock") || is_event(name, "task-clock");
    out->follows_time = out->is_clock || is_event(name, "cycles") || is_event(name, "cpu-cycles") ||
                        is_event(name, "ref-cycles");
    uint64_t hertz = timebase.at[PB_TIMEBASE_FREQUENCY].value;
    if (hertz && out->follows_time)
        out->period_ns = KYMO_SECOND / hertz;
    else if (out->is_clock)
        out->period_ns = timebase.at[PB_TIMEBASE_PERIOD].value;
}

static bool count_sample(struct kymo_decoder *decoder, const struct kymo_timebase *timebase)
{
    struct kymo_trace *trace = decoder->trace;
    uint64_t number = kymo_map_get_number(&decoder->measures, timebase->name);
    if (!number) {
        struct kymo_trace_measure measure = { timebase->name, timebase->follows_time, 0 };
        number = trace->measures.count + 1;
        if (!KYMO_ARRAY_PUSH(&trace->measures, measure) ||
            !kymo_map_put_number(&decoder->measures, timebase->name, number))
            return false;
    }
    trace->measures.items[number - 1].samples++;
    return true;
}

void kymo_decode_sample(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                        uint64_t time_ns, struct kymo_cursor bytes)
{
    uint64_t at[PB_SAMPLE_RECORDS_LOST + 1] = { 0 }, period = 0;
    KYMO_WIRE_FOREACH(field, &bytes) {
        if (field.number < KYMO_COUNT(at))
            at[field.number] = field.value;
        else if (field.number == PB_SAMPLE_KYMO_PERIOD)
            period = field.value;
    }
    decoder->trace->gaps += at[PB_SAMPLE_RECORDS_LOST] != 0;
    struct kymo_decoded_cpu *cpu = kymo_decoder_cpu(decoder, at[PB_SAMPLE_CPU]);
    const struct kymo_timebase *timebase = &sequence->timebase;
    if (!cpu || bytes.failed) {
        decoder->trace->skipped_events++;
    } else if (at[PB_SAMPLE_TID] && kymo_decoder_check(decoder, count_sample(decoder, timebase))) {
        kymo_stack_id stack =
            kymo_sequence_lookup(sequence, PB_INTERNED_CALLSTACK, at[PB_SAMPLE_CALLSTACK]);
        KYMO_DECODER_PUSH(decoder, &cpu->samples.stream, time_ns, KYMO_QUEUED_SAMPLE,
                          at[PB_SAMPLE_PID], at[PB_SAMPLE_TID], stack,
                          period && timebase->is_clock ? period : timebase->period_ns,
                          timebase->name, period);
    }
}
