/* Reads and checks a TraceConfig (config.proto), and finds what kymo will not act on. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "base/intern.h"
#include "base/units.h"
#include "config.pb-c.h"
#include "trace/filter.h"
#include "trace/writer.h"

#define KYMO_CONFIG_BYTES_MAX KYMO_MIB
#define KYMO_CONFIG_SOURCES_MAX 256
#define KYMO_CONFIG_TRIGGERS_MAX 256
#define KYMO_CONFIG_PATTERNS_MAX 64   /* among data sources, and as many among triggers */
#define KYMO_CONFIG_PERIOD_MS_MIN 100 /* of writes, flushes and clearing */
#define KYMO_WARNINGS_MAX 64

/* Adds one line to a set of warnings. A repeated one is kept once. */
void kymo_warn(struct kymo_intern *warnings, const char *format, ...) KYMO_PRINTF(2, 3);

/* Takes text or binary. `name` is for errors. */
struct kymo_error *kymo_config_parse(const char *name, struct kymo_buffer *contents,
                                     struct kymo_intern *warnings, Kymo__Tc__TraceConfig **out);
struct kymo_error *kymo_config_unpack(const void *bytes, size_t size, Kymo__Tc__TraceConfig **out);
void kymo_config_destroy(Kymo__Tc__TraceConfig *config);

/* Refuses a config that cannot be recorded. The functions below take only one that can. */
struct kymo_error *kymo_config_check(const Kymo__Tc__TraceConfig *config);

/* The part of that check that bounds the patterns of data sources. */
struct kymo_error *kymo_config_check_patterns(const Kymo__Tc__TraceConfig *config);

/* Leaves `*out` alone if there is no trace_filter. */
struct kymo_error *kymo_config_filter(const Kymo__Tc__TraceConfig *config,
                                      struct kymo_filter **out);

/* The index of the buffer that a data source writes to. */
size_t kymo_config_buffer_of(const Kymo__Tc__TraceConfig *config, const Kymo__Tc__Source *source);

uint64_t kymo_config_memory(const Kymo__Tc__TraceConfig *config);
uint32_t kymo_config_write_period_ms(const Kymo__Tc__TraceConfig *config);
enum kymo_compression kymo_config_compression(const Kymo__Tc__TraceConfig *config);
Kymo__Tc__Triggers__Mode kymo_config_trigger_mode(const Kymo__Tc__TraceConfig *config);

/*
 * Warns of each field that is set and that kymo does not act on. The sections of data sources are
 * looked at only when `message` is the source itself, since a producer may be the one to read them.
 */
void kymo_config_find_gaps(const ProtobufCMessage *message, struct kymo_intern *warnings);

/* Appends a protobuf-c message as a field, or bare if `field` is 0. */
void kymo_message_append(struct kymo_buffer *out, uint32_t field, const ProtobufCMessage *message);
