#include "base/text.h"

#include <ctype.h>
#include <unistr.h>

/* The length of the character at `at`, or 0 if the bytes are not UTF-8. */
static size_t decode(const uint8_t *at, size_t left, ucs4_t *character)
{
    *character = *at;
    int length = *at < 0x80 ? 1 : u8_mbtoucr(character, at, left);
    return length < 0 ? 0 : (size_t)length;
}

static inline bool is_ascii(const uint8_t *text, size_t size)
{
    uint64_t all = 0, words[2];
    if (size < sizeof(words)) {
        while (size)
            all |= text[--size];
        return all < 0x80;
    }
    for (size_t done = 0; done < size; done += sizeof(words)) {
        memcpy(words, text + KYMO_MIN(done, size - sizeof(words)), sizeof(words));
        all |= words[0] | words[1];
    }
    return !(all & 0x8080808080808080);
}

/* The first byte that is not UTF-8, or NULL. */
static inline const uint8_t *find_invalid(const uint8_t *text, size_t size)
{
    return is_ascii(text, size) ? NULL : u8_check(text, size);
}

bool kymo_text_is_utf8(struct kymo_text text)
{
    return !find_invalid(text.bytes, text.size);
}

void kymo_text_append_utf8(struct kymo_buffer *out, const void *bytes, size_t size)
{
    const uint8_t *text = bytes;
    for (const uint8_t *bad = find_invalid(text, size); bad; bad = u8_check(text, size)) {
        kymo_buffer_append(out, text, (size_t)(bad - text));
        kymo_buffer_append(out, "\xef\xbf\xbd", 3);
        size -= (size_t)(bad + 1 - text);
        text = bad + 1;
    }
    kymo_buffer_append(out, text, size);
}

/* C0 and C1 controls, and those that reorder the text after them. */
static bool is_control(ucs4_t c)
{
    return c < 0x20 || (c >= 0x7f && c < 0xa0) || (c >= 0x2028 && c <= 0x202e) ||
           (c >= 0x2066 && c <= 0x2069);
}

void kymo_text_append_printable(struct kymo_buffer *out, const void *bytes, size_t size)
{
    const uint8_t *text = bytes;
    for (size_t i = 0; i < size;) {
        ucs4_t character;
        size_t length = decode(text + i, size - i, &character);
        if (length && !is_control(character)) {
            kymo_buffer_append(out, text + i, length);
            i += length;
        } else {
            kymo_buffer_printf(out, "\\x%02x", text[i++]);
        }
    }
}

void kymo_text_append_json(struct kymo_buffer *out, const char *json)
{
    const uint8_t *at = (const uint8_t *)json, *end = at + strlen(json), *copied = at;
    while (at < end) {
        ucs4_t character;
        size_t length = decode(at, (size_t)(end - at), &character);
        if (!length || (character >= 0x7f && is_control(character))) {
            kymo_buffer_append(out, copied, (size_t)(at - copied));
            kymo_buffer_printf(out, "\\u%04x", length ? (unsigned)character : 0xfffd);
            copied = at + KYMO_MAX(length, 1);
        }
        at += KYMO_MAX(length, 1);
    }
    kymo_buffer_append(out, copied, (size_t)(end - copied));
}

void kymo_text_append_shell_word(struct kymo_buffer *out, const char *word)
{
    bool plain = *word;
    for (const char *c = word; *c; c++)
        plain &= isalnum((unsigned char)*c) || strchr("%+,-./:=@_", *c);

    kymo_buffer_append(out, "'", !plain);
    for (const char *c = word; *c; c++) {
        if (*c == '\'')
            kymo_buffer_append(out, "'\\''", 4);
        else
            kymo_buffer_append(out, c, 1);
    }
    kymo_buffer_append(out, "'", !plain);
}

void kymo_nearest_offer(struct kymo_nearest *nearest, const char *name)
{
    /* Edit distance over the first characters; no name that a user types is longer. */
    enum {
        COMPARED = 127
    };
    size_t row[COMPARED + 1], length = strnlen(name, COMPARED);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;

    for (size_t i = 0; i < COMPARED && nearest->wanted[i]; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 0; j < length; j++) {
            size_t replaced = diagonal + (nearest->wanted[i] != name[j]);
            diagonal = row[j + 1];
            row[j + 1] = KYMO_MIN(replaced, KYMO_MIN(row[j], diagonal) + 1);
        }
    }
    if (!nearest->best || row[length] < nearest->distance) {
        nearest->best = name;
        nearest->distance = row[length];
    }
}
