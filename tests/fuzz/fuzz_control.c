/*
 * A message on the control socket, read as `watch` reads a request and as `kymo status` reads a
 * reply. Root may ask a recorder of any user, so a reply is as little trusted as a request.
 */
#include "cli/command.h"
#include "cli/control_protocol.h"
#include "cli/watchers.h"
#include "fuzz/support/fuzz.h"

extern const struct kymo_command kymo_command_status;

static struct json_object *message;

FUZZ_REPLACE(kymo_watchers_find);

struct kymo_error *fake_kymo_watchers_find(struct kymo_watchers *watchers)
{
    CHECK(KYMO_ARRAY_PUSH(watchers, (struct kymo_watcher){ .status = json_object_get(message) }));
    return NULL;
}

static void print_status(bool as_json)
{
    KYMO_AUTO_FREE char *text = NULL;
    size_t size;
    FILE *real = stdout;
    CHECK((stdout = open_memstream(&text, &size)));
    *(bool *)kymo_command_status.options[0]->place = as_json;
    CHECK_OK(kymo_command_status.run((char *[]){ NULL }, &(int){ 0 }));
    fclose(stdout);
    stdout = real;
    fuzz_check_printable(text, size);
}

void fuzz_one(struct kymo_cursor input)
{
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    CHECK(send(ends[0], input.at, kymo_cursor_left(&input), 0) >= 0);
    message = kymo_control_receive(ends[1]);
    if (message) {
        CHECK(kymo_json_text(message, "request") && kymo_json_text(message, "reason"));
        print_status(false);
        print_status(true);
    }
    json_object_put(message);
    close(ends[0]);
    close(ends[1]);
}
