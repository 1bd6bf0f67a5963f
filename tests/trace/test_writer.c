#include <sys/stat.h>

#include "trace/writer.h"
#include "unit.h"

TEST(space_taken_ahead_is_never_part_of_the_file_and_is_freed)
{
    FILE *file = tmpfile();
    assert_non_null(file);
    struct kymo_writer writer;
    assert_ok(kymo_writer_init(&writer, fileno(file), "test", KYMO_COMPRESS_NONE));
    static const uint8_t packet[100000];
    struct stat status;
    while (writer.bytes_written < 5 * KYMO_MIB) {
        kymo_proto_bytes(&writer.packets, PB_TRACE_PACKET, packet, sizeof(packet));
        kymo_writer_commit(&writer);
        assert_int_equal(fstat(fileno(file), &status), 0);
        assert_int_equal(status.st_size, writer.bytes_written);
    }
    assert_ok(kymo_writer_flush(&writer));
    assert_int_equal(fstat(fileno(file), &status), 0);
    assert_int_equal(status.st_size, writer.bytes_written);
    assert_in_range(status.st_blocks * 512, 0, writer.bytes_written + 256 * KYMO_KIB);
    kymo_writer_deinit(&writer);
    fclose(file);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(space_taken_ahead_is_never_part_of_the_file_and_is_freed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
