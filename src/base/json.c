#include "base/json.h"

#include <stdio.h>

#include "base/shortage.h"
#include "base/text.h"

struct json_object *kymo_json_string(const char *text)
{
    KYMO_AUTO_BUFFER struct kymo_buffer valid = { 0 };
    kymo_text_append_utf8(&valid, text, strlen(text));
    return json_object_new_string(kymo_buffer_text(&valid));
}

/* A NULL value is JSON's null, unless it is what a failed allocation left. */
static void check(struct json_object *value, bool was_added)
{
    if (!was_added)
        json_object_put(value);
    if (!was_added || (!value && errno == ENOMEM))
        kymo_shortage_note(ENOMEM);
}

void kymo_json_append(struct json_object *array, struct json_object *value)
{
    check(value, array && json_object_array_add(array, value) == 0);
}

void kymo_json_set(struct json_object *object, const char *key, struct json_object *value)
{
    check(value, object && json_object_object_add(object, key, value) == 0);
}

void kymo_json_set_text(struct json_object *object, const char *key, const char *text)
{
    kymo_json_set(object, key, kymo_json_string(text));
}

void kymo_json_set_uint(struct json_object *object, const char *key, uint64_t number)
{
    kymo_json_set(object, key, json_object_new_uint64(number));
}

void kymo_json_set_fraction(struct json_object *object, const char *key, double number)
{
    char text[64];
    snprintf(text, sizeof(text), "%.3f", number);
    kymo_json_set(object, key, json_object_new_double_s(number, text));
}

const char *kymo_json_print(struct json_object *object, int flags)
{
    /* json-c leaves out what it has no memory for, and says nothing. */
    errno = 0;
    const char *text = object ? json_object_to_json_string_ext(object, flags) : NULL;
    kymo_shortage_note(errno);
    return errno == ENOMEM ? NULL : text;
}

const char *kymo_json_text(struct json_object *object, const char *key)
{
    const char *text = json_object_get_string(json_object_object_get(object, key));
    return text ? text : "";
}

uint64_t kymo_json_uint(struct json_object *object, const char *key)
{
    return json_object_get_uint64(json_object_object_get(object, key));
}
