/*
 * kymo.h: spans, instants and counters for the kymo tracer. C11 and C++11, with GCC or Clang.
 *
 * There is nothing to initialise. While no recorder is attached, an event costs one branch and
 * its arguments are not evaluated. Events never block or change errno, and may be written from
 * any thread, constructor or signal handler, and on both sides of a fork. When the recorder falls
 * behind they are dropped, and the trace says how many.
 *
 * In the macros, names and categories are constants: string literals, constant arrays or __func__.
 * Use KYMO_NAME() for a name made at run time. Define KYMO_DISABLE to compile everything out.
 *
 * Names that end in an underscore are private.
 */
#ifndef KYMO_H
#define KYMO_H

#include <stddef.h>
#include <stdint.h>

/* (name, arguments...): a span from here to the end of the block. */
#define KYMO_SCOPE(...) KYMO_SCOPE_IN(KYMO_NULL_, __VA_ARGS__)
/* (name, arguments...): a span that the same thread ends with KYMO_END(). */
#define KYMO_BEGIN(...) KYMO_BEGIN_IN(KYMO_NULL_, __VA_ARGS__)
#define KYMO_END() kymo_end_()
/* (name, arguments...): a moment. */
#define KYMO_INSTANT(...) KYMO_INSTANT_IN(KYMO_NULL_, __VA_ARGS__)
/* (name, value): a new value, integer or floating, of one of the process's counters. */
#define KYMO_COUNTER(name, ...) KYMO_COUNTER_IN(KYMO_NULL_, name, __VA_ARGS__)
/* (id, name, arguments...): a span that any thread of the process ends, by id and name. */
#define KYMO_ASYNC_BEGIN(id, ...) KYMO_ASYNC_BEGIN_IN(KYMO_NULL_, id, __VA_ARGS__)
#define KYMO_ASYNC_END(id, ...) KYMO_ASYNC_END_IN(KYMO_NULL_, id, __VA_ARGS__)

/* The same in a category, which `kymo record --categories` can leave out. */
#define KYMO_SCOPE_IN(category, ...)                                                               \
    const int KYMO_JOIN_(kymo_scope_, __COUNTER__) __attribute__((cleanup(kymo_leave_), unused)) = \
        KYMO_EMIT_(KYMO_EVENT_BEGIN, 0, category, __VA_ARGS__, KYMO_LAST_)
#define KYMO_BEGIN_IN(category, ...) \
    ((void)KYMO_EMIT_(KYMO_EVENT_BEGIN, 1, category, __VA_ARGS__, KYMO_LAST_))
#define KYMO_INSTANT_IN(category, ...) \
    ((void)KYMO_EMIT_(KYMO_EVENT_INSTANT, 0, category, __VA_ARGS__, KYMO_LAST_))
#define KYMO_COUNTER_IN(category, name, ...) \
    ((void)KYMO_EMIT_(KYMO_EVENT_COUNTER, 0, category, name, KYMO_VALUE_(__VA_ARGS__), KYMO_LAST_))
#define KYMO_ASYNC_BEGIN_IN(category, id, ...) \
    ((void)KYMO_EMIT_(KYMO_EVENT_ASYNC_BEGIN, 0, category, __VA_ARGS__, KYMO_ID_(id), KYMO_LAST_))
#define KYMO_ASYNC_END_IN(category, id, ...) \
    ((void)KYMO_EMIT_(KYMO_EVENT_ASYNC_END, 0, category, __VA_ARGS__, KYMO_ID_(id), KYMO_LAST_))

/* Arguments, as (name, value). Their names are string literals; text is copied at once. */
#define KYMO_INT(name, ...) \
    kymo_integer_(KYMO_ARG_INT, "" name, KYMO_CAST_(uint64_t, KYMO_CAST_(int64_t, __VA_ARGS__)))
#define KYMO_UINT(name, ...) \
    kymo_integer_(KYMO_ARG_UINT, "" name, KYMO_CAST_(uint64_t, __VA_ARGS__))
#define KYMO_DOUBLE(name, ...) kymo_real_("" name, KYMO_CAST_(double, __VA_ARGS__))
#define KYMO_STR(name, ...) kymo_text_(KYMO_ARG_STRING, "" name, __VA_ARGS__, SIZE_MAX)
/* (name, text, size): text that need not end in a NUL. */
#define KYMO_STRN(name, ...) kymo_text_(KYMO_ARG_STRING, "" name, __VA_ARGS__)
/* (text): replaces the event's name with one made at run time. */
#define KYMO_NAME(...) kymo_text_(KYMO_ARG_NAME, "", __VA_ARGS__, SIZE_MAX)
/* (id): arrows join the events that carry it, in any thread or process, up to a KYMO_FLOW_END. */
#define KYMO_FLOW(...) kymo_integer_(KYMO_ARG_FLOW, "", KYMO_CAST_ID_(__VA_ARGS__))
#define KYMO_FLOW_END(...) kymo_integer_(KYMO_ARG_FLOW_END, "", KYMO_CAST_ID_(__VA_ARGS__))

/* The most arguments that an event keeps, counting names, flows and an async id. */
#define KYMO_ARGS_MAX 16

enum kymo_event_kind {
    KYMO_EVENT_BEGIN = 1,
    KYMO_EVENT_END = 2,
    KYMO_EVENT_INSTANT = 3,
    KYMO_EVENT_COUNTER = 4,     /* takes one KYMO_ARG_INT or KYMO_ARG_DOUBLE */
    KYMO_EVENT_ASYNC_BEGIN = 5, /* these two take a KYMO_ARG_ID */
    KYMO_EVENT_ASYNC_END = 6
};

enum kymo_arg_type {
    KYMO_ARG_INT = 1,
    KYMO_ARG_UINT = 2,
    KYMO_ARG_DOUBLE = 3,
    KYMO_ARG_STRING = 4,
    KYMO_ARG_NAME = 5,
    KYMO_ARG_FLOW = 6,
    KYMO_ARG_FLOW_END = 7,
    KYMO_ARG_ID = 8
};

struct kymo_arg {
    uint32_t type; /* a kymo_arg_type */
    const char *name;
    union {
        uint64_t integer;
        double real;
        const char *text;
    } value;
    size_t size; /* text ends after this many bytes, or sooner at a NUL */
};

#ifdef __cplusplus
extern "C" {
#endif

#ifndef KYMO_API_
#define KYMO_API_
#endif
#ifdef KYMO_DISABLE
#define KYMO_FUNCTION_(declaration, nothing) \
    static inline declaration                \
    {                                        \
        nothing;                             \
    }                                        \
    struct kymo_arg
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#else
#define KYMO_FUNCTION_(declaration, nothing) KYMO_API_ declaration
#endif

/* Asks a flight recorder (`kymo watch`) to save its history. */
KYMO_FUNCTION_(void kymo_trigger(const char *reason), return );

/* Switches stack samples and counters off and on for the recorded command. Spans go on. */
KYMO_FUNCTION_(void kymo_pause(void), return );
KYMO_FUNCTION_(void kymo_resume(void), return );

/* Whether events of this category, or with NULL those of none, are being recorded. */
KYMO_FUNCTION_(int kymo_enabled(const char *category), return 0);

/* Plain functions, for other languages. Every string is copied, and `category` may be NULL. */
KYMO_FUNCTION_(void kymo_begin(const char *category, const char *name), return );
KYMO_FUNCTION_(void kymo_end(void), return );
KYMO_FUNCTION_(void kymo_instant(const char *category, const char *name), return );
KYMO_FUNCTION_(void kymo_counter(const char *category, const char *name, double value), return );
KYMO_FUNCTION_(void kymo_event(enum kymo_event_kind kind, const char *category, const char *name,
                               const struct kymo_arg *args, size_t count),
               return );

/* Everything below is private. */

#define KYMO_INLINE_ static inline __attribute__((always_inline, unused))

#ifdef __cplusplus
#define KYMO_CAST_(type, ...) static_cast<type>(__VA_ARGS__)
#define KYMO_CAST_ID_(...) uint64_t(__VA_ARGS__) /* which may be a pointer */
#define KYMO_NULL_ nullptr
#define KYMO_NUMBER_(...) kymo_number_((__VA_ARGS__), 0)

extern "C++" {
/* These give the type that a counter's value has in arithmetic: double for std::atomic<double>. */
template <class T> KYMO_INLINE_ auto kymo_number_(const T &value, int) -> decltype(+value)
{
    return +value;
}

template <class T> KYMO_INLINE_ int kymo_number_(const T &, long)
{
    static_assert(__is_enum(T), "a counter's value must convert to a number");
    return 0;
}
}
#else
/* With one parameter, a stray comma is an error and not an operator. */
#define KYMO_ONE_(value) (value)
#define KYMO_CAST_(type, ...) ((type)KYMO_ONE_(__VA_ARGS__))
#define KYMO_CAST_ID_(...) KYMO_CAST_(uint64_t, __VA_ARGS__)
#define KYMO_NULL_ NULL
#define KYMO_NUMBER_(...) (+(__VA_ARGS__))
#endif

#define KYMO_PASTE_(a, b) a##b
#define KYMO_JOIN_(a, b) KYMO_PASTE_(a, b)
/* Ends every list of arguments, since ISO C has no empty ones. */
#define KYMO_LAST_ kymo_integer_(0, KYMO_NULL_, 0)
#define KYMO_ID_(id) kymo_integer_(KYMO_ARG_ID, "", KYMO_CAST_ID_(id))
#define KYMO_VALUE_(...)                                                              \
    (__builtin_classify_type(KYMO_NUMBER_(__VA_ARGS__)) == __builtin_classify_type(0) \
         ? KYMO_INT("", __VA_ARGS__)                                                  \
         : KYMO_DOUBLE("", __VA_ARGS__))

KYMO_INLINE_ struct kymo_arg kymo_integer_(uint32_t type, const char *name, uint64_t value)
{
    struct kymo_arg arg = { type, name, { value }, 0 };
    return arg;
}

KYMO_INLINE_ struct kymo_arg kymo_real_(const char *name, double value)
{
    struct kymo_arg arg = { KYMO_ARG_DOUBLE, name, { 0 }, 0 };
    arg.value.real = value;
    return arg;
}

KYMO_INLINE_ struct kymo_arg kymo_text_(uint32_t type, const char *name, const char *text,
                                        size_t size)
{
    struct kymo_arg arg = { type, name, { 0 }, size };
    arg.value.text = text;
    return arg;
}

#ifdef KYMO_DISABLE
#pragma GCC diagnostic pop

/* The dead branch keeps variables that only events use from being reported as unused. */
#define KYMO_EMIT_(kind, paired, category, name, ...)             \
    __extension__({                                               \
        if (0) {                                                  \
            const struct kymo_arg kymo_args_[] = { __VA_ARGS__ }; \
            (void)kymo_args_, (void)(category), (void)(name);     \
        }                                                         \
        0;                                                        \
    })

KYMO_INLINE_ void kymo_end_(void)
{
}

#else

/* The two words straddle the start of the memory shared with the recorder. */
struct kymo_gate_ {
    uint32_t epoch;     /* private to the process; the kernel zeroes it in a forked child */
    uint32_t recording; /* shared: the id of the recording, or 0 */
};

/* What a use of a macro remembers. */
struct kymo_site_ {
    uint32_t head;    /* the low half of its records, once its name is in shared memory */
    uint32_t on, off; /* the last recording that wanted its category, and that did not */
};

/* Where a thread writes. */
struct kymo_cursor_ {
    uint64_t key;    /* of the gate for which the rest may be used inline */
    uint64_t base;   /* records hold ticks since this reading of the counter */
    uint64_t *words; /* the word before these tells the recorder how many are written */
    uint32_t used, capacity;
    uint32_t busy; /* tells a signal handler that it interrupted a write */
};

/* Other C libraries keep no room for initial-exec variables of libraries loaded later. */
#ifdef __GLIBC__
#define KYMO_THREAD_ __thread __attribute__((tls_model("initial-exec")))
#else
#define KYMO_THREAD_ __thread
#endif

extern KYMO_API_ const struct kymo_gate_ *kymo_gate_;
extern KYMO_API_ KYMO_THREAD_ struct kymo_cursor_ kymo_cursor_;

KYMO_API_ int kymo_site_choose_(struct kymo_site_ *site, const char *category);
KYMO_API_ void kymo_site_write_(struct kymo_site_ *site, enum kymo_event_kind kind,
                                const char *category, const char *name, const struct kymo_arg *args,
                                size_t count);
KYMO_API_ void kymo_head_write_(uint32_t head);

/* The head of a begin that is not shown, but that keeps KYMO_END() paired. */
#define KYMO_HIDDEN_BEGIN_ 7U

#define KYMO_LOAD_(place) __atomic_load_n(&(place), __ATOMIC_RELAXED)

KYMO_INLINE_ uint64_t kymo_ticks_(void)
{
    uint64_t ticks = 0;
#if defined(__x86_64__)
    ticks = __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
#endif
    return ticks;
}

KYMO_INLINE_ uint64_t kymo_key_(const struct kymo_gate_ *gate, uint32_t recording)
{
    return KYMO_CAST_(uint64_t, KYMO_LOAD_(gate->epoch)) << 32 | recording;
}

/* The fences keep a cursor's other fields from being touched outside the time it is busy. */
KYMO_INLINE_ int kymo_cursor_enter_(struct kymo_cursor_ *cursor)
{
    if (__builtin_expect(KYMO_LOAD_(cursor->busy) != 0, 0))
        return 0;
    __atomic_store_n(&cursor->busy, 1, __ATOMIC_RELAXED);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    return 1;
}

KYMO_INLINE_ void kymo_cursor_leave_(struct kymo_cursor_ *cursor)
{
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    __atomic_store_n(&cursor->busy, 0, __ATOMIC_RELAXED);
}

/* Writes a record's first word, and returns where its `payload` words go. There must be room. */
KYMO_INLINE_ uint64_t *kymo_cursor_put_(struct kymo_cursor_ *cursor, uint32_t head,
                                        uint32_t payload, uint64_t ticks)
{
    uint64_t *record = cursor->words + cursor->used;
    cursor->used += 1 + payload;
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a cursor with room has words */
    *record = (ticks - cursor->base) << 32 | head;
    return record + 1;
}

KYMO_INLINE_ void kymo_cursor_publish_(const struct kymo_cursor_ *cursor)
{
    /* Pairs with the recorder's acquire: it sees every word that is counted. */
    __atomic_store_n(cursor->words - 1, cursor->used, __ATOMIC_RELEASE);
}

/* Enters the thread's cursor and reads the counter, if a record can be written with no more ado. */
KYMO_INLINE_ int kymo_cursor_ready_(const struct kymo_gate_ *gate, uint32_t recording,
                                    uint32_t payload, uint64_t *ticks)
{
    struct kymo_cursor_ *cursor = &kymo_cursor_;
    if (!kymo_cursor_enter_(cursor))
        return 0;
    if (__builtin_expect(cursor->key == kymo_key_(gate, recording) &&
                             cursor->used + payload < cursor->capacity,
                         1)) {
        *ticks = kymo_ticks_();
        if (__builtin_expect(*ticks - cursor->base <= UINT32_MAX, 1))
            return 1;
    }
    kymo_cursor_leave_(cursor);
    return 0;
}

/* Writes a record that has no payload. */
KYMO_INLINE_ void kymo_put_(const struct kymo_gate_ *gate, uint32_t recording, uint32_t head)
{
    uint64_t ticks = 0;
    if (kymo_cursor_ready_(gate, recording, 0, &ticks)) {
        kymo_cursor_put_(&kymo_cursor_, head, 0, ticks);
        kymo_cursor_publish_(&kymo_cursor_);
        kymo_cursor_leave_(&kymo_cursor_);
    } else {
        kymo_head_write_(head);
    }
}

KYMO_INLINE_ int kymo_site_wanted_(struct kymo_site_ *site, const char *category,
                                   uint32_t recording)
{
    return !category || KYMO_LOAD_(site->on) == recording ||
           (KYMO_LOAD_(site->off) != recording && kymo_site_choose_(site, category));
}

KYMO_INLINE_ void kymo_emit_(const struct kymo_gate_ *gate, uint32_t recording,
                             struct kymo_site_ *site, enum kymo_event_kind kind,
                             const char *category, const char *name, const struct kymo_arg *args,
                             size_t count)
{
    /* Pairs with the release in kymo_site_write_(): the name is shared before any record of it. */
    uint32_t head = count ? 0 : __atomic_load_n(&site->head, __ATOMIC_ACQUIRE);
    if (__builtin_expect(head != 0, 1))
        kymo_put_(gate, recording, head);
    else
        kymo_site_write_(site, kind, category, name, count ? args : KYMO_NULL_, count);
}

#ifdef __cplusplus
extern "C++" {
/*
 * A site belongs to one copy of libkymo, so each module needs its own. A static variable of an
 * inline function or a template would be one for the whole process, and cannot be hidden.
 */
template <class Use> struct __attribute__((visibility("hidden"))) kymo_place_ {
    static struct kymo_site_ site;
};
template <class Use> struct kymo_site_ kymo_place_<Use>::site;

template <class T> constexpr bool kymo_is_constant_(T)
{
    return true;
}

template <> constexpr bool kymo_is_constant_(char *)
{
    return false;
}

template <size_t size>
KYMO_INLINE_ void kymo_emit_(const struct kymo_gate_ *gate, uint32_t recording,
                             struct kymo_site_ *site, enum kymo_event_kind kind,
                             const char *category, const char *name, const kymo_arg (&args)[size])
{
    kymo_emit_(gate, recording, site, kind, category, name, args, size - 1);
}
}

#define KYMO_SITE_(variable) \
    struct kymo_use_;        \
    struct kymo_site_ &variable = kymo_place_<kymo_use_>::site
#define KYMO_CONSTANT_(variable, text)                          \
    static_assert(kymo_is_constant_(text), KYMO_NOT_CONSTANT_); \
    constexpr const char *variable = text
#define KYMO_LIST_(...) \
    {                   \
        __VA_ARGS__     \
    }
#else
#define KYMO_SITE_(variable) static struct kymo_site_ variable
#define KYMO_CONSTANT_(variable, text)                                                                    \
    _Static_assert(KYMO_IS_CONSTANT_(_Generic((text), char *: (text), default: "")), KYMO_NOT_CONSTANT_); \
    static const char *const variable = text
/* A literal has the type of a buffer, but a known length. The choice makes GCC decide at once. */
#define KYMO_IS_CONSTANT_(text) \
    __builtin_choose_expr(__builtin_constant_p(__builtin_strlen(text)), 1, 0)
#define KYMO_LIST_(...)                       \
    (const struct kymo_arg[]){ __VA_ARGS__ }, \
        sizeof((const struct kymo_arg[]){ __VA_ARGS__ }) / sizeof(struct kymo_arg) - 1
#endif

#define KYMO_NOT_CONSTANT_ \
    "names and categories must be constant; for a name made at run time, use KYMO_NAME()"

/*
 * Whether the event was wanted. `paired` is set when a KYMO_END() follows either way. The arguments
 * are made and written in one expression, since their text may be that of a temporary.
 */
#define KYMO_EMIT_(kind, paired, category, name, ...)                                         \
    __extension__({                                                                           \
        KYMO_SITE_(kymo_here_);                                                               \
        KYMO_CONSTANT_(kymo_category_, category);                                             \
        KYMO_CONSTANT_(kymo_name_, name);                                                     \
        const struct kymo_gate_ *kymo_at_ = KYMO_LOAD_(kymo_gate_);                           \
        const uint32_t kymo_id_ = KYMO_LOAD_(kymo_at_->recording);                            \
        int kymo_wanted_ = 0;                                                                 \
        if (__builtin_expect(kymo_id_ != 0, 0)) {                                             \
            kymo_wanted_ = kymo_site_wanted_(&kymo_here_, kymo_category_, kymo_id_);          \
            if (kymo_wanted_)                                                                 \
                kymo_emit_(kymo_at_, kymo_id_, &kymo_here_, kind, kymo_category_, kymo_name_, \
                           KYMO_LIST_(__VA_ARGS__));                                          \
            else if (paired)                                                                  \
                kymo_head_write_(KYMO_HIDDEN_BEGIN_);                                         \
        }                                                                                     \
        kymo_wanted_;                                                                         \
    })

KYMO_INLINE_ void kymo_end_(void)
{
    const struct kymo_gate_ *gate = KYMO_LOAD_(kymo_gate_);
    uint32_t recording = KYMO_LOAD_(gate->recording);
    if (__builtin_expect(recording != 0, 0))
        kymo_put_(gate, recording, KYMO_EVENT_END);
}

#endif

KYMO_INLINE_ void kymo_leave_(const int *begun)
{
    if (*begun)
        kymo_end_();
}

#ifdef __cplusplus
}
#endif

#endif
