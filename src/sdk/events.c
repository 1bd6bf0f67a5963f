#include <string.h>

#include "sdk/sdk.h"

enum {
    /* Longer text is cut, and ends with a mark. Together these keep within a payload's limit. */
    CATEGORY_SIZE_MAX = 127,
    NAME_SIZE_MAX = 1024,
    ARG_NAME_SIZE_MAX = 63,
    VALUES_SIZE_MAX = 5632,
    STRING_SIZE_MAX = 4096,
    STRING_SIZE_MIN = 16,
};

static const char cut_mark[3] = { '\xe2', '\x80', '\xa6' }; /* an ellipsis */

_Static_assert(2 + CATEGORY_SIZE_MAX + 2 + NAME_SIZE_MAX + 1 + VALUES_SIZE_MAX +
                       KYMO_ARGS_MAX * (3 + ARG_NAME_SIZE_MAX + 2 + STRING_SIZE_MIN) <=
                   KYMO_PAYLOAD_WORDS_MAX * 8,
               "the largest event fits a record");

/* Measured once, so that a string that another thread changes cannot overrun its room. */
struct text {
    const char *bytes;
    uint16_t size;
    bool is_cut;
};

struct event {
    const char *category, *name;
    const struct kymo_arg *args;
    size_t count;
    struct text labels[2 + KYMO_ARGS_MAX]; /* the category, the name, and those of arguments */
    struct text strings[KYMO_ARGS_MAX];
};

/* Returns the room that the text takes. */
static size_t measure_text(const char *bytes, size_t size, size_t limit, struct text *text)
{
    size = bytes ? strnlen(bytes, size <= limit ? size : limit + 1) : 0;
    bytes = bytes ? bytes : "";
    bool is_cut = size > limit;
    if (is_cut) {
        size = limit - sizeof(cut_mark);
        for (int i = 0; i < 3 && (bytes[size] & 0xc0) == 0x80; i++)
            size--; /* to the start of a UTF-8 sequence */
        size += sizeof(cut_mark);
    }
    *text = (struct text){ bytes, (uint16_t)size, is_cut };
    return sizeof(text->size) + size;
}

static uint8_t *put_text(uint8_t *at, const struct text *text)
{
    at = mempcpy(at, &text->size, sizeof(text->size));
    /* NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): every text was measured first */
    at = mempcpy(at, text->bytes, text->size);
    if (text->is_cut)
        memcpy(at - sizeof(cut_mark), cut_mark, sizeof(cut_mark));
    return at;
}

static size_t measure_description(struct event *event)
{
    size_t size = measure_text(event->category, SIZE_MAX, CATEGORY_SIZE_MAX, &event->labels[0]) +
                  measure_text(event->name, SIZE_MAX, NAME_SIZE_MAX, &event->labels[1]) + 1;
    for (size_t i = 0; i < event->count; i++)
        size += 1 + measure_text(event->args[i].name, SIZE_MAX, ARG_NAME_SIZE_MAX,
                                 &event->labels[2 + i]);
    return size;
}

static uint8_t *put_description(uint8_t *at, const struct event *event)
{
    at = put_text(put_text(at, &event->labels[0]), &event->labels[1]);
    *at++ = (uint8_t)event->count;
    for (size_t i = 0; i < event->count; i++) {
        *at++ = (uint8_t)event->args[i].type;
        at = put_text(at, &event->labels[2 + i]);
    }
    return at;
}

static bool is_text(const struct kymo_arg *arg)
{
    return arg->type == KYMO_ARG_STRING || arg->type == KYMO_ARG_NAME;
}

static size_t measure_values(struct event *event)
{
    size_t size = 0;
    for (size_t i = 0; i < event->count; i++) {
        const struct kymo_arg *arg = &event->args[i];
        if (!is_text(arg)) {
            size += sizeof(arg->value);
            continue;
        }
        size_t limit = arg->type == KYMO_ARG_NAME ? NAME_SIZE_MAX : STRING_SIZE_MAX;
        if (size + limit > VALUES_SIZE_MAX)
            limit =
                size + STRING_SIZE_MIN < VALUES_SIZE_MAX ? VALUES_SIZE_MAX - size : STRING_SIZE_MIN;
        size += measure_text(arg->value.text, arg->size, limit, &event->strings[i]);
    }
    return size;
}

static size_t words_for(size_t size)
{
    return (size + sizeof(uint64_t) - 1) / sizeof(uint64_t);
}

/* With site 0, the record carries its own description. */
static void write_event(uint32_t kind, uint32_t site, struct event *event)
{
    size_t size = (site ? 0 : measure_description(event)) + measure_values(event);
    struct kymo_slot slot;
    if (!kymo_slot_open(kymo_record_head(kind, site, words_for(size)), &slot))
        return;
    uint8_t *at = site ? slot.payload : put_description(slot.payload, event);
    for (size_t i = 0; i < event->count; i++) {
        const struct kymo_arg *arg = &event->args[i];
        at = is_text(arg) ? put_text(at, &event->strings[i])
                          : mempcpy(at, &arg->value, sizeof(arg->value));
    }
    kymo_slot_commit(&slot);
}

/* Leaves the large arrays alone, as zeroing them would cost more than the event. */
static void init_event(struct event *event, const char *category, const char *name,
                       const struct kymo_arg *args, size_t count)
{
    event->category = category;
    event->name = name;
    event->args = args;
    event->count = count < KYMO_ARGS_MAX ? count : KYMO_ARGS_MAX;
}

/* Returns the new site, or 0 when there is no room. */
static uint32_t add_site(struct event *event)
{
    _Atomic uint32_t *used = &kymo_sdk.control->sites_used;
    if (atomic_load_explicit(used, memory_order_relaxed) >= KYMO_SITE_WORDS || !kymo_sdk_map())
        return 0;
    uint32_t words = (uint32_t)words_for(measure_description(event));
    /* The spare word keeps site 0 unused. */
    uint32_t before = atomic_fetch_add_explicit(used, words + 1, memory_order_relaxed);
    if (before >= KYMO_SITE_WORDS - words)
        return 0;
    put_description((uint8_t *)(kymo_sdk_sites() + before + 1), event);
    return before + 1;
}

void kymo_site_write_(struct kymo_site_ *site, enum kymo_event_kind kind, const char *category,
                      const char *name, const struct kymo_arg *args, size_t count)
{
    struct event event;
    init_event(&event, category, name, args, count);
    /* Pairs with the release below, as in kymo_emit_(). */
    uint32_t id = kymo_record_site(__atomic_load_n(&site->head, __ATOMIC_ACQUIRE));
    if (!id && kymo_writer_enter()) {
        id = add_site(&event);
        if (id)
            __atomic_store_n(&site->head, kymo_record_head(kind, id, 0), __ATOMIC_RELEASE);
    }
    write_event(kind, id, &event);
}

void kymo_head_write_(uint32_t head)
{
    struct kymo_slot slot;
    if (kymo_slot_open(head, &slot))
        kymo_slot_commit(&slot);
}

int kymo_enabled(const char *category)
{
    return kymo_sdk_key() &&
           (!category || kymo_categories_select(kymo_sdk.control->settings.categories, category));
}

int kymo_site_choose_(struct kymo_site_ *site, const char *category)
{
    uint32_t recording = (uint32_t)kymo_sdk_key();
    int wanted = kymo_enabled(category);
    __atomic_store_n(wanted ? &site->on : &site->off, recording, __ATOMIC_RELAXED);
    return wanted;
}

void kymo_event(enum kymo_event_kind kind, const char *category, const char *name,
                const struct kymo_arg *args, size_t count)
{
    if (kind == KYMO_EVENT_END) {
        kymo_end_();
    } else if (kind >= KYMO_EVENT_BEGIN && kind <= KYMO_EVENT_ASYNC_END && kymo_enabled(category)) {
        struct event event;
        init_event(&event, category, name, args, count);
        write_event(kind, 0, &event);
    } else if (kind == KYMO_EVENT_BEGIN) {
        kymo_head_write_(KYMO_HIDDEN_BEGIN_);
    }
}

void kymo_begin(const char *category, const char *name)
{
    kymo_event(KYMO_EVENT_BEGIN, category, name, NULL, 0);
}

void kymo_end(void)
{
    kymo_end_();
}

void kymo_instant(const char *category, const char *name)
{
    kymo_event(KYMO_EVENT_INSTANT, category, name, NULL, 0);
}

void kymo_counter(const char *category, const char *name, double value)
{
    struct kymo_arg arg = KYMO_DOUBLE("", value);
    kymo_event(KYMO_EVENT_COUNTER, category, name, &arg, 1);
}

/* Writes a note that the recorder should act on now, not when it next looks. */
static void request(enum kymo_note note, const char *reason)
{
    struct text text;
    size_t words = words_for(measure_text(reason, SIZE_MAX, NAME_SIZE_MAX, &text));
    struct kymo_slot slot;
    if (!kymo_slot_open(kymo_record_head(KYMO_RECORD_NOTE, note, words), &slot))
        return;
    put_text(slot.payload, &text);
    kymo_slot_commit(&slot);
    kymo_sdk_wake();
}

/* False if there is no place for it, or if a recorder came meanwhile and did not take it. */
static bool leave_early_trigger(const char *reason)
{
    struct kymo_control *control = kymo_sdk.control;
    uint32_t none = KYMO_EARLY_NONE;
    if (!control ||
        !atomic_compare_exchange_strong(&control->early_trigger, &none, KYMO_EARLY_CLAIMED))
        return false;
    if (reason)
        memcpy(control->early_reason, reason, strnlen(reason, sizeof(control->early_reason)));
    control->early_trigger = KYMO_EARLY_WAITING;
    return !kymo_early_trigger_take(control);
}

void kymo_trigger(const char *reason)
{
    if (kymo_sdk_key() || !leave_early_trigger(reason))
        request(KYMO_NOTE_TRIGGER, reason);
}

void kymo_pause(void)
{
    request(KYMO_NOTE_PAUSE, NULL);
}

void kymo_resume(void)
{
    request(KYMO_NOTE_RESUME, NULL);
}
