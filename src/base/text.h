/* Outside text: making it safe to show, and matching what a user mistyped. */
#pragma once

#include "base/buffer.h"

/* Borrowed bytes, with no NUL after them. */
struct kymo_text {
    const uint8_t *bytes;
    size_t size;
};

static inline struct kymo_text kymo_text_of(const char *string)
{
    return (struct kymo_text){ (const uint8_t *)string, strlen(string) };
}

bool kymo_text_is_utf8(struct kymo_text text);

/* Appends `bytes` as valid UTF-8: each byte that is not becomes U+FFFD. */
void kymo_text_append_utf8(struct kymo_buffer *out, const void *bytes, size_t size);

/* Appends `bytes` for a terminal: control characters and invalid bytes become \xNN. */
void kymo_text_append_printable(struct kymo_buffer *out, const void *bytes, size_t size);

/* Appends JSON for a terminal. json-c leaves the controls from DEL up unescaped; this does not. */
void kymo_text_append_json(struct kymo_buffer *out, const char *json);

/* Appends `word` so that a shell reads it back as one word, quoted only where it needs to be. */
void kymo_text_append_shell_word(struct kymo_buffer *out, const char *word);

/* Finds the name nearest to `wanted`. Set that field, offer each name, then read `best`. */
struct kymo_nearest {
    const char *wanted;
    const char *best; /* borrowed from the offer; NULL while none was made */
    size_t distance;  /* of `best`, in edits */
};

void kymo_nearest_offer(struct kymo_nearest *nearest, const char *name);
