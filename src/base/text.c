#include "base/text.h"

#include <ctype.h>
#include <locale.h>
#include <pthread.h>
#include <wchar.h>

#define CHARACTER_MAX 0x10ffff /* glibc decodes higher ones too */

static locale_t utf8;

static void load_utf8(void)
{
    utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
}

/* Returns the locale to go back to. */
static locale_t use_utf8(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_utf8);
    return uselocale(utf8);
}

/* The length of the character at `at`, or 0 if the bytes are not UTF-8. */
static size_t decode(const uint8_t *at, size_t left, wchar_t *character)
{
    *character = *at;
    if (*at < 0x80)
        return 1;

    locale_t previous = use_utf8();
    size_t length = mbrtowc(character, (const char *)at, left, &(mbstate_t){ 0 });
    uselocale(previous);
    return length <= 4 && *character <= CHARACTER_MAX ? length : 0;
}

/* Much quicker than decoding each character. It also says no to text with a NUL in it. */
static bool is_utf8(const char *text, size_t size)
{
    locale_t previous = use_utf8();
    mbstate_t state = { 0 };
    bool is_valid = true;
    wchar_t wide[256];
    for (size_t done = 0; is_valid && done < size; done += KYMO_COUNT(wide)) {
        const char *at = text + done;
        size_t count = mbsnrtowcs(wide, &at, KYMO_MIN(size - done, KYMO_COUNT(wide)),
                                  KYMO_COUNT(wide), &state);
        is_valid = count != (size_t)-1 && at;
        for (size_t i = 0; is_valid && i < count; i++)
            is_valid = wide[i] <= CHARACTER_MAX;
    }
    uselocale(previous);
    return is_valid && mbsinit(&state);
}

size_t kymo_text_ascii_size(const void *bytes, size_t size)
{
    const uint8_t *text = bytes;
    size_t done = 0;
    for (uint64_t words[2]; size - done >= sizeof(words); done += sizeof(words)) {
        memcpy(words, text + done, sizeof(words));
        if ((words[0] | words[1]) & 0x8080808080808080)
            break;
    }
    while (done < size && text[done] < 0x80)
        done++;
    return done;
}

void kymo_text_append_utf8(struct kymo_buffer *out, const void *bytes, size_t size)
{
    const uint8_t *text = bytes;
    size_t copied = 0, ascii = kymo_text_ascii_size(text, size);
    bool is_valid = ascii == size || is_utf8((const char *)text + ascii, size - ascii);
    for (size_t i = ascii; !is_valid && i < size;) {
        wchar_t character;
        size_t length = decode(text + i, size - i, &character);
        if (!length) {
            kymo_buffer_append(out, text + copied, i - copied);
            kymo_buffer_append(out, "\xef\xbf\xbd", 3);
            copied = ++i;
        }
        i += length;
    }
    if (copied < size)
        kymo_buffer_append(out, text + copied, size - copied);
}

/* C0 and C1 controls, and those that reorder the text after them. */
static bool is_control(wchar_t c)
{
    return c < 0x20 || (c >= 0x7f && c < 0xa0) || (c >= 0x2028 && c <= 0x202e) ||
           (c >= 0x2066 && c <= 0x2069);
}

void kymo_text_append_printable(struct kymo_buffer *out, const void *bytes, size_t size)
{
    const uint8_t *text = bytes;
    for (size_t i = 0; i < size;) {
        wchar_t character;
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
        wchar_t character;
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
