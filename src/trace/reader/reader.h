/*
 * Reads a Perfetto trace, kymo's or another's, and hands over its events in time order.
 *
 * Events wait, packed into a few bytes each, until a watermark says that nothing earlier can
 * follow, or until the file ends. One that comes after its watermark is handed over late, but in
 * order on its track. Where the format leaves room, the reader does as Perfetto's engine does.
 *
 * Threads: the hooks and the handler run on the caller's. Another reads ahead during the call.
 */
#pragma once

#include "trace/reader/arguments.h"

enum kymo_trace_event_kind {
    KYMO_READ_BEGIN,   /* track, name, category, arguments, stack */
    KYMO_READ_END,     /* track, arguments */
    KYMO_READ_INSTANT, /* as BEGIN; a tracepoint is one too, in category "ftrace" */
    KYMO_READ_COUNTER, /* track, value */
    KYMO_READ_SAMPLE,  /* thread, cpu, stack, its measure's name, period_ns, period */
    KYMO_READ_SWITCH,  /* on `cpu`, `other` leaves in `state` and `thread` runs; NULL is idle */
    KYMO_READ_WAKING,  /* `other` wakes `thread`; `other` is NULL for an interrupt */
    KYMO_READ_FORK,    /* `other` starts `thread` */
};

/* Bits of a switch's state, as the kernel has them. With none set, the thread is still runnable. */
enum {
    KYMO_TASK_UNINTERRUPTIBLE = 0x02,
    KYMO_TASK_STOPPED = 0x0c, /* by a signal or a debugger */
    KYMO_TASK_DEAD = 0x30,
    KYMO_TASK_NOT_RUNNABLE = 0xff,
    KYMO_TASK_UNSEEN = 0x10000, /* the reader's own: events were lost, so the state is not known */
};

struct kymo_trace_event {
    enum kymo_trace_event_kind kind;
    uint32_t cpu;
    uint64_t time_ns;
    struct kymo_trace_track *track;
    struct kymo_trace_thread *thread, *other;
    kymo_string_id name, category;
    kymo_stack_id stack;
    uint32_t state;
    union {
        double value;
        uint64_t period_ns; /* 0 if samples do not stand for time */
    };
    uint64_t period; /* the events that a sample stands for; 0 if all of its measure weigh alike */
    /*
     * Valid during the call. Flows are arguments named "flow" and "terminating_flow", and those
     * named "callstack" and "waker_callstack" hold a stack's id.
     */
    struct kymo_cursor arguments;
};

/* Categories that the reader gives a meaning. */
#define KYMO_CATEGORY_RECORDER "kymo"
#define KYMO_CATEGORY_LIFE "kymo.process"
#define KYMO_CATEGORY_WAIT "kymo.wait"
#define KYMO_CATEGORY_RECLAIM "kymo.reclaim" /* also given to the kernel's own reclaim events */

/* Each may be NULL. */
struct kymo_read_hooks {
    /* Names a frame that was recorded without a name; `build_id` is hex. Fills `name`, or not. */
    bool (*name_frame)(void *context, const char *build_id, uint64_t address,
                       struct kymo_buffer *name);
    /* Called often, with the share of the work that is done, and with 1 at the end. */
    void (*progress)(void *context, double share);
    /* Sees each usable packet as it is in the file, in file order, with its time if it has one.
     * An error ends the reading. */
    struct kymo_error *(*packet)(void *context, const uint8_t *at, const uint8_t *end,
                                 const uint64_t *time_ns);
    void *context;
    /* Spares decoding the arguments of begins and instants, except a wait's and the recorder's. */
    bool ignores_arguments;
};

/* An error ends the reading. */
typedef struct kymo_error *kymo_event_handler(void *context, const struct kymo_trace_event *event);

/*
 * Fills `trace`, which starts zeroed and must be deinitialised whatever the result. A file that is
 * cut short or damaged is read as far as it goes, and `trace->ending` tells. `hooks` may be NULL.
 * With no `handler`, events are not decoded: only the `packet` hook sees anything.
 */
struct kymo_error *kymo_trace_read(struct kymo_trace *trace, const char *path,
                                   const struct kymo_read_hooks *hooks, kymo_event_handler *handler,
                                   void *context);
