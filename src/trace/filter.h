/*
 * Keeps only the fields of a trace that a list allows. The list is in the bytecode that Perfetto's
 * proto_filter makes. A filter is immutable, so any thread may apply it.
 */
#pragma once

#include "base/buffer.h"
#include "base/cursor.h"
#include "base/error.h"

/* Messages that are nested deeper than this are dropped. */
#define KYMO_FILTER_DEPTH_MAX 100

struct kymo_filter;

struct kymo_error *kymo_filter_create(struct kymo_cursor bytecode, struct kymo_filter **out);
void kymo_filter_destroy(struct kymo_filter *filter);

/* Appends what is allowed of whole packets. A malformed message ends at its first bad field. */
void kymo_filter_apply(const struct kymo_filter *filter, struct kymo_cursor trace,
                       struct kymo_buffer *out);
