#include "base/cursor.h"
#include "base/text.h"
#include "base/varint.h"
#include "unit.h"

#define BAD "\xef\xbf\xbd"

TEST(outside_text_is_made_safe)
{
    static const struct {
        const char *text, *utf8, *printable;
    } rows[] = {
        { "plain", "plain", "plain" },
        { "é→😀", "é→😀", "é→😀" },
        { "a\033[2J\n", "a\033[2J\n", "a\\x1b[2J\\x0a" },
        { "\xc2\x9b", "\xc2\x9b", "\\xc2\\x9b" }, /* a C1 control */
        { "x\xff!", "x" BAD "!", "x\\xff!" },
        { "\xc0\xaf", BAD BAD, "\\xc0\\xaf" },                           /* overlong */
        { "\xed\xa0\x80", BAD BAD BAD, "\\xed\\xa0\\x80" },              /* a surrogate */
        { "\xf4\x90\x80\x80", BAD BAD BAD BAD, "\\xf4\\x90\\x80\\x80" }, /* past U+10FFFF */
        { "cut\xe2\x86", "cut" BAD BAD, "cut\\xe2\\x86" },
    };
    struct kymo_buffer out = { 0 };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        out.size = 0;
        kymo_text_append_utf8(&out, rows[i].text, strlen(rows[i].text));
        assert_string_equal(kymo_buffer_text(&out), rows[i].utf8);
        out.size = 0;
        kymo_text_append_printable(&out, rows[i].text, strlen(rows[i].text));
        assert_string_equal(kymo_buffer_text(&out), rows[i].printable);
    }
    kymo_buffer_deinit(&out);
}

TEST(one_bad_sequence_is_found_anywhere_in_long_text)
{
    static const char *const good[] = { "a", "é", "→", "😀" };
    static const char *const bad[][2] = {
        { "", "" },
        { "\xff", BAD },
        { "\xe2\x86", BAD BAD },
        { "\xc0\xaf", BAD BAD },
        { "\xed\xa0\x80", BAD BAD BAD },
        { "\xf4\x90\x80\x80", BAD BAD BAD BAD },
    };
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 }, expected = { 0 }, out = { 0 };
    uint64_t seed = 1;
    for (int round = 0; round < 20000; round++) {
        text.size = expected.size = out.size = 0;
        size_t count = 1 + random_below(&seed, 220), place = random_below(&seed, count);
        for (size_t i = 0; i < count; i++) {
            const char *piece = good[random_below(&seed, KYMO_COUNT(good))];
            const char *const *pair =
                i == place ? bad[round % KYMO_COUNT(bad)] : (const char *[]){ piece, piece };
            kymo_buffer_append(&text, pair[0], strlen(pair[0]));
            kymo_buffer_append(&expected, pair[1], strlen(pair[1]));
        }
        assert_int_equal(kymo_text_is_utf8((struct kymo_text){ text.data, text.size }),
                         round % KYMO_COUNT(bad) == 0);
        kymo_text_append_utf8(&out, text.data, text.size);
        assert_string_equal(kymo_buffer_text(&out), kymo_buffer_text(&expected));
    }
}

TEST(a_high_byte_is_seen_anywhere)
{
    for (size_t size = 0; size < 50; size++) {
        for (size_t at = 0; at <= size; at++) {
            uint8_t text[50] = { 0 };
            text[at] = 0x80;
            assert_int_equal(kymo_text_is_utf8((struct kymo_text){ text, size }), at == size);
        }
    }
}

TEST(shell_words_are_quoted_where_needed)
{
    static const char *const rows[][2] = {
        { "a/b-1.c", "a/b-1.c" },
        { "", "''" },
        { "$(x) y", "'$(x) y'" },
        { "it's", "'it'\\''s'" },
    };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        struct kymo_buffer out = { 0 };
        kymo_text_append_shell_word(&out, rows[i][0]);
        assert_string_equal(kymo_buffer_text(&out), rows[i][1]);
        kymo_buffer_deinit(&out);
    }
}

TEST(the_nearest_name_wins)
{
    struct kymo_nearest nearest = { .wanted = "kitten" };
    kymo_nearest_offer(&nearest, "report");
    kymo_nearest_offer(&nearest, "sitting");
    kymo_nearest_offer(&nearest, "");
    assert_string_equal(nearest.best, "sitting");
    assert_int_equal(nearest.distance, 3);
}

TEST(varints_read_back_and_fail_when_cut)
{
    uint64_t seed = 3;
    for (int i = 0; i < 2000; i++) {
        uint64_t value = random_below(&seed, UINT64_MAX) >> random_below(&seed, 64);
        uint8_t bytes[KYMO_VARINT_MAX];
        size_t size = (size_t)(kymo_varint_put(bytes, value) - bytes);
        assert_int_equal(size, kymo_varint_size(value));
        uint8_t same[KYMO_VARINT_MAX];
        assert_int_equal(kymo_varint_put_large(same, value) - same, size);
        assert_memory_equal(same, bytes, size);

        struct kymo_cursor whole = kymo_cursor_over(bytes, size);
        assert_int_equal(kymo_cursor_varint(&whole), value);
        assert_false(whole.failed);
        struct kymo_cursor cut = kymo_cursor_over(bytes, size - 1);
        assert_int_equal(kymo_cursor_varint(&cut), 0);
        assert_true(cut.failed);
    }
}

TEST(a_cursor_stays_failed)
{
    struct kymo_cursor cursor = kymo_cursor_over("\x01\x02ok\0no", 7);
    assert_int_equal(kymo_cursor_u16(&cursor), 0x201);
    assert_string_equal(kymo_cursor_string(&cursor), "ok");
    assert_string_equal(kymo_cursor_string(&cursor), "");
    assert_true(cursor.failed);
    assert_int_equal(kymo_cursor_u8(&cursor), 0);
    assert_true(kymo_cursor_slice(&cursor, 1).failed);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(outside_text_is_made_safe),
        cmocka_unit_test(one_bad_sequence_is_found_anywhere_in_long_text),
        cmocka_unit_test(a_high_byte_is_seen_anywhere),
        cmocka_unit_test(shell_words_are_quoted_where_needed),
        cmocka_unit_test(the_nearest_name_wins),
        cmocka_unit_test(varints_read_back_and_fail_when_cut),
        cmocka_unit_test(a_cursor_stays_failed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
