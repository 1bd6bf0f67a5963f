#include "base/file.h"
#include "sources/ftrace/codec.h"
#include "sources/ftrace/selection.h"
#include "sources/ftrace/tracefs.h"
#include "sources/wire.h"
#include "trace/fields.h"
#include "unit.h"

/* An event with every kind of field, after a common header of 8 or 12 bytes. */
static struct kymo_format *sample_format(unsigned header)
{
    static const struct {
        const char *declaration;
        unsigned offset, size, is_signed;
    } fields[] = {
        { "s8 tiny", 0, 1, 1 },
        { "bool flag", 1, 1, 0 },
        { "short half", 2, 2, 1 },
        { "unsigned int word", 4, 4, 0 },
        { "long wide", 8, 8, 1 },
        { "struct odd thing", 16, 12, 0 },
        { "char comm[4]", 28, 4, 1 },
        { "__u8 address[4]", 32, 4, 0 },
        { "int pair[2]", 36, 8, 1 },
        { "__data_loc char[] path", 44, 4, 1 },
        { "__rel_loc char[] near", 48, 4, 1 },
        { "__data_loc u16[] list", 52, 4, 0 },
        { "__data_loc char[] outside", 56, 4, 1 },
        { "void * caller", 60, 8, 0 },
        { "char rest[]", 80, 0, 1 },
    };
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    kymo_buffer_printf(
        &text,
        "name: sample\nID: 42\nformat:\n"
        "\tfield:unsigned short common_type;\toffset:0;\tsize:2;\tsigned:0;\n"
        "\tfield:unsigned char common_flags;\toffset:2;\tsize:1;\tsigned:0;\n"
        "\tfield:int common_pid;\toffset:4;\tsize:4;\tsigned:1;\n%s\n",
        header == 8 ? "" : "\tfield:int common_padding;\toffset:8;\tsize:4;\tsigned:1;\n");
    for (size_t i = 0; i < KYMO_COUNT(fields); i++)
        kymo_buffer_printf(&text, "\tfield:%s;\toffset:%u;\tsize:%u;\tsigned:%u;\n",
                           fields[i].declaration, header + fields[i].offset, fields[i].size,
                           fields[i].is_signed);
    kymo_buffer_printf(&text, "\nprint fmt: \"%%d%%%% %%*d at %%pS\", REC->tiny, 3, REC->half, "
                              "(void *)REC->caller\n");
    struct kymo_format *format = NULL;
    assert_ok(kymo_format_parse("test", kymo_buffer_text(&text), text.size, &format));
    return format;
}

static void describe_generic(struct kymo_cursor generic, struct kymo_buffer *out)
{
    for (struct wire_field field; wire_next(&generic, &field);) {
        struct wire_field name = field.number == 1 ? field : wire_find(field.bytes, 1), value;
        kymo_buffer_printf(out, " %.*s", (int)name.value, (const char *)name.bytes.at);
        if (field.number == 1)
            continue;
        if ((value = wire_find(field.bytes, 3)).number)
            kymo_buffer_printf(out, "=%.*s", (int)value.value, (const char *)value.bytes.at);
        else if ((value = wire_find(field.bytes, 4)).number)
            kymo_buffer_printf(out, "=%" PRId64, (int64_t)value.value);
        else
            kymo_buffer_printf(out, "=%" PRIu64, wire_find(field.bytes, 5).value);
    }
}

TEST(every_kind_of_field_is_decoded_and_an_unknown_one_skipped)
{
    for (unsigned header = 8; header <= 12; header += 4) {
        const struct __attribute__((packed)) {
            int8_t tiny, flag;
            int16_t half;
            uint32_t word;
            int64_t wide;
            char thing[12], comm[4];
            uint8_t address[4];
            int32_t pair[2];
            uint32_t path, near, list, outside;
            uint64_t caller;
            char path_text[4], near_text[4];
            uint16_t list_items[2];
            char rest[4];
        } body = { -5,
                   1,
                   -300,
                   4000000000,
                   INT64_MIN,
                   "",
                   { 'f', 'u', 'l', 'l' },
                   { 127, 0, 0, 255 },
                   { -1, 7 },
                   4 << 16 | (header + 68),
                   4 << 16 | 20,
                   4 << 16 | (header + 76),
                   9 << 16 | 4000,
                   0x1234,
                   "/a\xff",
                   "rel",
                   { 65535, 2 },
                   "end" };
        uint8_t data[12 + sizeof(body)] = { 42, 0, 0, 0, 77 };
        memcpy(data + header, &body, sizeof(body));

        struct kymo_format *format = sample_format(header);
        struct kymo_codec *codec = kymo_codec_create(format, false);
        struct kymo_namer namer = { 0 };
        struct kymo_buffer out = { 0 }, text = { 0 };
        kymo_codec_write(codec, &(struct kymo_record){ 99, data, header + sizeof(body), 0 }, &namer,
                         &out);
        struct kymo_cursor event = wire_find(kymo_cursor_over(out.data, out.size), 2).bytes;
        assert_int_equal(format->id, 42);
        assert_int_equal(wire_find(event, PB_FTRACE_TIMESTAMP).value, 99);
        assert_int_equal(wire_find(event, PB_FTRACE_PID).value, 77);
        describe_generic(wire_find(event, PB_FTRACE_GENERIC).bytes, &text);
        assert_string_equal(kymo_buffer_text(&text),
                            " sample tiny=-5 flag=1 half=-300 word=4000000000"
                            " wide=-9223372036854775808 comm=full address={127,0,0,255} pair={-1,7}"
                            " path=/a\xef\xbf\xbd near=rel list={65535,2} outside= caller=0x1234"
                            " rest=end");
        kymo_buffer_deinit(&out);
        kymo_buffer_deinit(&text);
        kymo_namer_deinit(&namer);
        kymo_codec_destroy(codec);
        kymo_format_destroy(format);
    }
}

TEST(a_drawn_event_has_the_id_of_a_name_and_not_the_address)
{
    static const char text[] =
        "name: workqueue_execute_start\nID: 7\nformat:\n"
        "\tfield:unsigned short common_type;\toffset:0;\tsize:2;\tsigned:0;\n"
        "\tfield:unsigned char common_flags;\toffset:2;\tsize:1;\tsigned:0;\n"
        "\tfield:int common_pid;\toffset:4;\tsize:4;\tsigned:1;\n\n"
        "\tfield:void * function;\toffset:8;\tsize:8;\tsigned:0;\n\n"
        "print fmt: \"%ps\", REC->function\n";
    struct kymo_format *format = NULL;
    assert_ok(kymo_format_parse("workqueue", text, strlen(text), &format));
    struct kymo_codec *codec = kymo_codec_create(format, false);
    struct kymo_namer namer = { 0 };
    static const struct {
        uint64_t address, id, announced;
    } rows[] = { { 0x1234, 1, 1 }, { 0x5678, 2, 2 }, { 0x1234, 1, 0 }, { 0, 0, 0 } };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        const uint64_t data[] = { 7, rows[i].address };
        KYMO_AUTO_BUFFER struct kymo_buffer out = { 0 };
        kymo_codec_write(codec, &(struct kymo_record){ 99, (const uint8_t *)data, sizeof(data), 0 },
                         &namer, &out);
        struct kymo_cursor event = wire_find(kymo_cursor_over(out.data, out.size), 2).bytes;
        assert_int_equal(wire_find(wire_find(event, 58).bytes, 2).value, rows[i].id);
        struct kymo_cursor interned = kymo_cursor_over(namer.interned.data, namer.interned.size);
        struct kymo_cursor symbol = wire_find(interned, PB_INTERNED_KERNEL_SYMBOL).bytes;
        assert_int_equal(wire_find(symbol, PB_INTERNED_IID).value, rows[i].announced);
        namer.interned.size = 0;
    }
    kymo_namer_deinit(&namer);
    kymo_codec_destroy(codec);
    kymo_format_destroy(format);
}

TEST(a_malformed_format_is_an_error)
{
    static const char *const rows[] = { "", "name: x\n", "name: x\nID: 1\nformat:\n\tfield:",
                                        "name: x\nID: 1\nformat:\n\nprint fmt: \"\"\n" };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        struct kymo_format *format = NULL;
        assert_error(kymo_format_parse("test", rows[i], strlen(rows[i]), &format), "format");
    }
}

TEST(the_fields_before_one_that_cannot_be_parsed_are_kept)
{
    static const char text[] = "name: x\nID: 1\nformat:\n"
                               "\tfield:char common_flags;\toffset:2;\tsize:1;\tsigned:0;\n"
                               "\tfield:int common_pid;\toffset:4;\tsize:4;\tsigned:1;\n\n"
                               "\tfield:int a;\toffset:8;\tsize:4;\tsigned:1;\n"
                               "\tfield:int b;\toffset:12;\tsize:4;\tsigned:1;\n"
                               "\tfield:int c;\toffset:16;\tsize:4;\tsigned:1;\n"
                               "\tfield:void (*d)(void);\toffset:24;\tsize:8;\tsigned:0;\n\n"
                               "print fmt: \"\"\n";
    struct kymo_format *format;
    assert_ok(kymo_format_parse("test", text, strlen(text), &format));
    assert_int_equal(format->field_count, 3);
    assert_int_equal(kymo_format_field(format, "c")->offset, 16);
    kymo_format_destroy(format);
}

/* libtraceevent 1.7 leaks a token of a print format that it cannot follow. */
const char *__lsan_default_suppressions(void); /* NOLINT: the sanitizer chose the name */
const char *__lsan_default_suppressions(void)  /* NOLINT: as above */
{
    return "leak:libtraceevent";
}

static size_t count_of(const char *text, const char *word)
{
    size_t count = 0;
    for (; (text = strstr(text, word)); text++)
        count++;
    return count;
}

/* The guest's tests run this too. */
TEST(every_format_of_this_kernel_parses)
{
    int root = -1;
    struct kymo_error *err = kymo_tracefs_open(&root);
    if (err) {
        print_message("%s\n", err->message);
        kymo_error_destroy(err);
        skip();
    }
    struct kymo_event_names names = { 0 };
    struct kymo_buffer text = { 0 };
    assert_ok(kymo_event_names_load(&names));
    assert_true(names.count > 100);
    KYMO_ARRAY_FOREACH(name, &names) {
        char path[512];
        snprintf(path, sizeof(path), "events/%s/format", *name);
        assert_ok(kymo_file_read(root, path, 1 << 20, &text));
        struct kymo_format *format = NULL;
        assert_ok(kymo_tracefs_format(root, *name, &format));
        const char *all = kymo_buffer_text(&text), *own = strstr(all, "\n\n");
        if (format->field_count != count_of(own, "\tfield:"))
            fail_msg("%s: %zu fields", *name, format->field_count);
        for (size_t i = 0; i < format->field_count; i++) {
            if (format->fields[i].kind == KYMO_FIELD_UNKNOWN)
                print_message("%s: skips %s\n", *name, format->fields[i].name);
        }
        kymo_format_destroy(format);
    }
    kymo_buffer_deinit(&text);
    kymo_event_names_deinit(&names);
    close(root);
}

TEST(patterns_select_events_or_suggest_the_nearest)
{
    static const char *const rows[][2] = {
        { "irq/softirq_entry", " irq/softirq_entry" },
        { "irq:softirq_e*", " irq/softirq_entry irq/softirq_exit" },
        { "timer,sys_enter", " timer/hrtimer_start raw_syscalls/sys_enter" },
        { "*/*_start,timer", " timer/hrtimer_start" },
        { "@irq", " irq/softirq_entry irq/softirq_exit" },
        { "timer/hrtimer_strat", "did you mean timer/hrtimer_start?" },
        { "syscalls/sys_enter", "did you mean raw_syscalls/sys_enter?" },
        { "sofirq_exit", "did you mean irq/softirq_exit?" },
        { "../../x", "no tracepoint matches" },
        { "irq,", "no tracepoint matches" },
        { "@sycalls", "did you mean @syscalls?" },
        { "@io", "this kernel has no event of @io" },
        { "@marker", "copy_trace_marker" },
    };
    struct kymo_event_names names = { 0 };
    kymo_buffer_printf(&names.text, "timer:hrtimer_start\nirq:softirq_exit\nirq:softirq_entry\n"
                                    "raw_syscalls:sys_enter\n");
    assert_ok(kymo_event_names_index(&names));
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        struct kymo_event_set set = { 0 };
        struct kymo_buffer text = { 0 };
        struct kymo_error *err = kymo_event_set_add(&set, &names, rows[i][0], NULL);
        KYMO_ARRAY_FOREACH(selected, &set)
            kymo_buffer_printf(&text, " %s", selected->name);
        if (rows[i][1][0] == ' ') {
            assert_ok(err);
            assert_string_equal(kymo_buffer_text(&text), rows[i][1]);
        } else {
            assert_error(err, rows[i][1]);
        }
        kymo_buffer_deinit(&text);
        kymo_event_set_deinit(&set);
    }

    struct kymo_event_set set = { 0 };
    assert_ok(kymo_event_set_add(&set, &names, "irq", "vec == 1"));
    assert_ok(kymo_event_set_add(&set, &names, "irq", "vec == 2"));
    assert_ok(kymo_event_set_add(&set, &names, "softirq_exit", NULL));
    assert_string_equal(set.items[0].filter, "(vec == 1) || (vec == 2)");
    assert_null(set.items[1].filter);
    kymo_event_set_deinit(&set);
    kymo_event_names_deinit(&names);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_kind_of_field_is_decoded_and_an_unknown_one_skipped),
        cmocka_unit_test(a_drawn_event_has_the_id_of_a_name_and_not_the_address),
        cmocka_unit_test(a_malformed_format_is_an_error),
        cmocka_unit_test(the_fields_before_one_that_cannot_be_parsed_are_kept),
        cmocka_unit_test(every_format_of_this_kernel_parses),
        cmocka_unit_test(patterns_select_events_or_suggest_the_nearest),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
