/* LTTng's events for calls.h. Its cheapest span is two with no fields. It is included repeatedly.
 */
#undef LTTNG_UST_TRACEPOINT_PROVIDER
#define LTTNG_UST_TRACEPOINT_PROVIDER bench
#undef LTTNG_UST_TRACEPOINT_INCLUDE
#define LTTNG_UST_TRACEPOINT_INCLUDE "lttng_events.h"

#if !defined(BENCH_LTTNG_EVENTS_H) || defined(LTTNG_UST_TRACEPOINT_HEADER_MULTI_READ)
#define BENCH_LTTNG_EVENTS_H
#include <lttng/tracepoint.h>
LTTNG_UST_TRACEPOINT_EVENT(bench, begin, LTTNG_UST_TP_ARGS(), LTTNG_UST_TP_FIELDS())
LTTNG_UST_TRACEPOINT_EVENT(bench, end, LTTNG_UST_TP_ARGS(), LTTNG_UST_TP_FIELDS())
LTTNG_UST_TRACEPOINT_EVENT(bench, number, LTTNG_UST_TP_ARGS(long, n),
                           LTTNG_UST_TP_FIELDS(lttng_ust_field_integer(long, n, n)))
LTTNG_UST_TRACEPOINT_EVENT(bench, numbers, LTTNG_UST_TP_ARGS(long, row, long, next),
                           LTTNG_UST_TP_FIELDS(lttng_ust_field_integer(long, row, row)
                                                   lttng_ust_field_integer(long, next, next)))
LTTNG_UST_TRACEPOINT_EVENT(bench, string, LTTNG_UST_TP_ARGS(const char *, text),
                           LTTNG_UST_TP_FIELDS(lttng_ust_field_string(text, text)))
#endif

#include <lttng/tracepoint-event.h>
