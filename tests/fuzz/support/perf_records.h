/*
 * Makes perf's bytes from a protobuf message, so that a mutation keeps sizes and alignment right.
 * Each field adds, in order:
 *
 *     1  a word of 8 bytes
 *     2  bytes, as they are
 *     3  the bytes of a nested message, after their count in a word
 *     4  a record, whose nested message has its type in field 6 and its `misc` in field 7
 *     5  a nested message, as one of perf's compressed records
 *     8  a nested message, as a buffer of hardware trace: four words of its record, then packets
 */
#pragma once

#include "fuzz/support/fuzz.h"

void fuzz_perf_append(struct kymo_buffer *out, struct kymo_cursor message);
