/*
 * Builds and reads json-c objects. Setters accept a NULL object or value, as a failed allocation
 * leaves, and always take the value.
 */
#pragma once

#include <json-c/json.h>
#include <stdbool.h>

#include "base/macros.h"

#define KYMO_AUTO_JSON KYMO_AUTO(kymo_json_release)

static inline void kymo_json_release(struct json_object **object)
{
    json_object_put(*object);
}

/* A string of valid UTF-8, whatever bytes `text` holds. */
struct json_object *kymo_json_string(const char *text);

void kymo_json_append(struct json_object *array, struct json_object *value);
void kymo_json_set(struct json_object *object, const char *key, struct json_object *value);
void kymo_json_set_text(struct json_object *object, const char *key, const char *text);
void kymo_json_set_uint(struct json_object *object, const char *key, uint64_t number);

/* Written with three decimals. */
void kymo_json_set_fraction(struct json_object *object, const char *key, double number);

/* The text, which the object owns; NULL when out of memory. `flags` are JSON_C_TO_STRING_*. */
const char *kymo_json_print(struct json_object *object, int flags);

/* A member; "" or 0 when it is missing. */
const char *kymo_json_text(struct json_object *object, const char *key);
uint64_t kymo_json_uint(struct json_object *object, const char *key);
