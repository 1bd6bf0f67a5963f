/*
 * Drains one CPU's ftrace buffer into a page pool, and keeps an exact count of what it lost.
 *
 * Each page's label has the CPU as its stream, and any loss that came just before the page.
 *
 * Threads: drain on one thread at a time.
 */
#pragma once

#include "base/page_pool.h"
#include "sources/ftrace/tracefs.h"

struct kymo_cpu_reader {
    unsigned cpu;
    int pipe;
    bool has_buffer; /* false until the CPU has been online and drained */

    /* Private. */
    const struct kymo_instance *instance;
    uint64_t kernel_lost;           /* the kernel's total when it was last read */
    struct kymo_page_label pending; /* loss that no kept page has reported yet */
};

/* The instance is borrowed. Deinit also follows a failure. */
struct kymo_error *kymo_cpu_reader_init(struct kymo_cpu_reader *reader,
                                        const struct kymo_instance *instance, unsigned cpu);
void kymo_cpu_reader_deinit(struct kymo_cpu_reader *reader);

/* Reads what the buffer held at the call, and perhaps more, but stops after `max_pages`. */
void kymo_cpu_reader_drain(struct kymo_cpu_reader *reader, struct kymo_page_pool *pool,
                           size_t max_pages);

/* After the last drain: the records that were lost and that no label has reported. */
uint64_t kymo_cpu_reader_finish(struct kymo_cpu_reader *reader);
