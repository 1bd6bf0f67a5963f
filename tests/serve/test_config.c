#include "serve/config.h"
#include "unit.h"

/* The config in wire format, or the error's message. */
static bool parse(const void *text, size_t size, struct kymo_buffer *out,
                  struct kymo_intern *warnings)
{
    struct kymo_buffer contents = { 0 };
    kymo_buffer_append(&contents, text, size);
    Kymo__Tc__TraceConfig *config = NULL;
    struct kymo_error *err = kymo_config_parse("c", &contents, warnings, &config);
    out->size = 0;
    if (err) {
        kymo_buffer_printf(out, "%s", err->message);
    } else {
        kymo_message_append(out, 0, &config->base);
        kymo_config_find_gaps(&config->base, warnings);
    }
    bool parsed = !err;
    kymo_error_destroy(err);
    kymo_config_destroy(config);
    kymo_buffer_deinit(&contents);
    return parsed;
}

#define BYTES(literal) literal, sizeof(literal) - 1

static void test_forms(KYMO_UNUSED void **state)
{
    static const struct {
        const char *text, *wire;
        size_t size;
    } rows[] = {
        { "", BYTES("") },
        { "duration_ms: 16", BYTES("\x18\x10") },
        { "\xef\xbb\xbf# note\r\nduration_ms : 0x10 ; # note", BYTES("\x18\x10") },
        { "# note\rduration_ms 020,", BYTES("\x18\x10") },
        { "\x18\x10", BYTES("\x18\x10") },
        { "buffers: [{size_kb: 1}, <fill_policy: DISCARD>] buffers {fill_policy: 1} buffers: []",
          BYTES("\x0a\x02\x08\x01\x0a\x02\x20\x02\x0a\x02\x20\x01") },
        { "write_into_file: True deferred_start: f", BYTES("\x40\x01\x60\x00") },
        { "output_path: 'a\"' # note\n \"\\101\\x42\\n\\u00e9\\ud83d\\ude00#\"",
          BYTES("\xea\x01\x0c"
                "a\"AB\n\xc3\xa9\xf0\x9f\x98\x80#") },
        { "trace_uuid_msb: -9223372036854775808",
          BYTES("\xd8\x01\x80\x80\x80\x80\x80\x80\x80\x80\x80\x01") },
        { "trigger_config { triggers { skip_probability: 5e-1f } }",
          BYTES("\x8a\x01\x0b\x12\x09\x29\0\0\0\0\0\0\xe0\x3f") },
        { "trace_filter { bytecode: '\\000\\X41' }", BYTES("\x8a\x02\x04\x0a\x02\0A") },
        { "statsd_metadata { a: -1 b { c: [X, 'y'] } }", BYTES("\x3a\x00") },
    };
    struct kymo_buffer out = { 0 };
    struct kymo_intern warnings = { 0 };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++)
        if (!parse(rows[i].text, strlen(rows[i].text), &out, &warnings) ||
            out.size != rows[i].size || memcmp(out.data, rows[i].wire, out.size))
            fail_msg("%s: %s", rows[i].text, kymo_buffer_text(&out));
    kymo_buffer_deinit(&out);
    kymo_intern_deinit(&warnings);
}

static void test_mistakes(KYMO_UNUSED void **state)
{
    static const char *const rows[][2] = {
        { "buffers {\r\n  size_mb: 1 }",
          "c:2:3: buffers has no field 'size_mb'; did you mean size_kb?" },
        { "buffers { fill_policy: RINGBUFFER }",
          "c:1:24: fill_policy has no value 'RINGBUFFER'; did you mean RING_BUFFER?" },
        { "duration_ms: 4294967296", "c:1:14: duration_ms holds at most 4294967295" },
        { "duration_ms: 10s",
          "c:1:14: expected a whole number from 0 for duration_ms, but found '10s'" },
        { "duration_ms: -1",
          "c:1:14: expected a whole number from 0 for duration_ms, but found '-'" },
        { "duration_ms: 1 duration_ms: 2", "c:1:16: duration_ms is given twice; keep one" },
        { "\nbuffers { size_kb: 1", "c:2:9: this '{' is never closed" },
        { "output_path: \"é\" }", "c:1:18: expected the name of a field, but found '}'" },
        { "output_path: “a”",
          "c:1:14: expected a string in quotes for output_path, but found '“'" },
        { "output_path: \"a\n\"", "c:1:14: this string does not end on its line; add a \"" },
        { "output_path: \"\\", "c:1:15: this is no escape; write a backslash as \\\\" },
        { "output_path: 'a\\0b'", "c:1:14: output_path cannot hold a NUL; remove it" },
        { "write_into_file:",
          "c:1:17: expected true or false for write_into_file, but the text ends" },
    };
    struct kymo_buffer out = { 0 };
    struct kymo_intern warnings = { 0 };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        assert_false(parse(rows[i][0], strlen(rows[i][0]), &out, &warnings));
        assert_string_equal(kymo_buffer_text(&out), rows[i][1]);
    }
    kymo_buffer_deinit(&out);
}

static const char sample[] =
    "buffers { size_kb: 4 transfer_on_clone: true clear_before_clone: false }\n"
    "data_sources { config { name: \"a\\x41\" heapprofd_config { pid: [1, 2] }\n"
    "  ftrace_config { atrace_apps: 'read by a producer, perhaps' } } }";

static void test_gaps(KYMO_UNUSED void **state)
{
    struct kymo_buffer out = { 0 };
    struct kymo_intern warnings = { 0 };
    assert_true(parse(BYTES(sample), &out, &warnings));
    assert_int_equal(warnings.starts.count, 2);
    assert_non_null(strstr(kymo_intern_get(&warnings, 1, NULL), "heapprofd_config"));
    assert_non_null(strstr(kymo_intern_get(&warnings, 2, NULL), "buffers.transfer_on_clone"));
    kymo_buffer_deinit(&out);
    kymo_intern_deinit(&warnings);
}

/* Damaged text is refused with its place, or gives a config that reads back the same in binary. */
static void test_damage(KYMO_UNUSED void **state)
{
    static const char noise[] = "{}<>[]\"'\\#:,-0x \n";
    struct kymo_buffer out = { 0 }, again = { 0 };
    struct kymo_intern warnings = { 0 };
    unsigned seed = 1;
    for (int round = 0; round < 20000; round++) {
        char text[sizeof(sample)];
        memcpy(text, sample, sizeof(text));
        size_t size = sizeof(text) - 1 - (round % 4 ? 0 : rand_r(&seed) % 100);
        text[rand_r(&seed) % size] = noise[rand_r(&seed) % (sizeof(noise) - 1)];
        if (parse(text, size, &out, &warnings)) {
            assert_true(parse(out.data, out.size, &again, &warnings));
            assert_int_equal(again.size, out.size);
            assert_memory_equal(again.data, out.data, out.size);
        } else {
            assert_in_range(strtol(kymo_buffer_text(&out) + 2, NULL, 10), 1, 4);
        }
    }
    kymo_buffer_deinit(&out);
    kymo_buffer_deinit(&again);
    kymo_intern_deinit(&warnings);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_forms),
        cmocka_unit_test(test_mistakes),
        cmocka_unit_test(test_gaps),
        cmocka_unit_test(test_damage),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
