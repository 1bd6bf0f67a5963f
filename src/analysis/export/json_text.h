/* Appends JSON text directly, for exports with too many values to build objects of. */
#pragma once

#include "trace/reader/arguments.h"

#define KYMO_PUT_LITERAL(out, text) kymo_buffer_append(out, "" text, sizeof(text) - 1)

void kymo_json_put_uint(struct kymo_buffer *out, uint64_t number);

/* Infinities and NaN, which JSON lacks, become null. */
void kymo_json_put_real(struct kymo_buffer *out, double number);

/* A quoted string of valid UTF-8, whatever the bytes. */
void kymo_json_put_text(struct kymo_buffer *out, const char *bytes, size_t size);
void kymo_json_put_name(struct kymo_buffer *out, const struct kymo_trace *trace,
                        kymo_string_id name);

/* The members of an object, without its braces. */
void kymo_json_put_arguments(struct kymo_buffer *out, const struct kymo_trace *trace,
                             struct kymo_cursor arguments);
