/*
 * Each kind of call that span.c times, in the cheapest form that each tracer has for it. `n` is a
 * number that changes, and `text` an expression for the next string, to be evaluated at most once.
 * A tracer that has nothing like a call gets the nearest that keeps the same facts.
 */
#pragma once

#include <kymo.h>

#if defined(USE_FLOOR) || defined(USE_NOTHING)

#ifdef USE_FLOOR
#define INSTANT(n, text) __asm__ volatile("" : : "r"(kymo_ticks_()))
#else
#define INSTANT(n, text) (void)0
#endif
#define SPAN(n, text) \
    INSTANT(n, text); \
    INSTANT(n, text)
#define COUNTER INSTANT
#define NUMBERS SPAN
#define STRING SPAN
#define NAMED SPAN
#define FLOW SPAN
#define ASYNC SPAN
#define CATEGORY SPAN
#define FUNCTIONS SPAN

#elif defined(USE_TRACY)

#include <string.h>
#include <tracy/Tracy.hpp>
#define SPAN(n, text) ZoneScopedN("span")
#define INSTANT(n, text) TracyMessageL("instant")
#define COUNTER(n, text) TracyPlot("counter", (int64_t)(n))
#define NUMBERS(n, text) \
    SPAN(n, text);       \
    ZoneValue(n);        \
    ZoneValue((n) + 1)
#define STRING(n, text)        \
    SPAN(n, text);             \
    const char *string = text; \
    ZoneText(string, strlen(string))
#define NAMED(n, text)         \
    SPAN(n, text);             \
    const char *string = text; \
    ZoneName(string, strlen(string))
#define FLOW(n, text) \
    SPAN(n, text);    \
    ZoneValue(n)
#define ASYNC FLOW
#define CATEGORY SPAN
#define FUNCTIONS(n, text)     \
    const char *string = text; \
    ZoneTransientN(zone, string, true)

#elif defined(USE_LTTNG)

#define LTTNG_UST_TRACEPOINT_CREATE_PROBES
#define LTTNG_UST_TRACEPOINT_DEFINE
#include "lttng_events.h"
#define AND_END(...)                          \
    lttng_ust_tracepoint(bench, __VA_ARGS__); \
    lttng_ust_tracepoint(bench, end)
#define SPAN(n, text) AND_END(begin)
#define INSTANT(n, text) lttng_ust_tracepoint(bench, begin)
#define COUNTER(n, text) lttng_ust_tracepoint(bench, number, n)
#define NUMBERS(n, text) AND_END(numbers, n, (n) + 1)
#define STRING(n, text) AND_END(string, text)
#define NAMED STRING
#define FLOW(n, text) AND_END(number, n)
#define ASYNC(n, text) \
    COUNTER(n, text);  \
    COUNTER(n, text)
#define CATEGORY SPAN
#define FUNCTIONS STRING

#else

#define SPAN(n, text) KYMO_SCOPE("span")
#define INSTANT(n, text) KYMO_INSTANT("instant")
#define COUNTER(n, text) KYMO_COUNTER("counter", n)
#define NUMBERS(n, text) KYMO_SCOPE("span", KYMO_INT("row", n), KYMO_INT("next", (n) + 1))
#define STRING(n, text) KYMO_SCOPE("span", KYMO_STR("text", text))
#define NAMED(n, text) KYMO_SCOPE("span", KYMO_NAME(text))
#define FLOW(n, text) KYMO_SCOPE("span", KYMO_FLOW(n))
#define ASYNC(n, text)           \
    KYMO_ASYNC_BEGIN(n, "span"); \
    KYMO_ASYNC_END(n, "span")
#define CATEGORY(n, text) KYMO_SCOPE_IN("category", "span")
#define FUNCTIONS(n, text)  \
    kymo_begin(NULL, text); \
    kymo_end()

#endif
