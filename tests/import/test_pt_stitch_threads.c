/* Runs a small program at random on a model of the hardware, and decodes what that writes. */
#include "slices.h"

#ifdef KYMO_PT_OBSTACLE

TEST(test_stitching)
{
    skip();
}

int main(void)
{
    const struct CMUnitTest tests[] = { cmocka_unit_test(test_stitching) };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#else

#include <sys/mman.h>

#include "base/file.h"
#include "import/import.h"
#include "import/pt/decode.h"
#include "import/pt/stitch.h"

#define BASE UINT64_C(0x400000)
#define KERNEL UINT64_C(0xffffffff81000000)
#define FUNCTIONS 6
#define FUNCTION_SIZE 32
#define RETURNS_KEPT 64

/* Every function is the same. Its direct call is of the `ret` that ends it. */
static const uint8_t body[FUNCTION_SIZE] = {
    0x74, 0x09,             /*  0: jz 11 */
    0xff, 0xd0,             /*  2: call *%rax */
    0xe8, 0x06, 0, 0, 0x00, /*  4: call 15 */
    0xeb, 0xf5,             /*  9: jmp 0 */
    0x74, 0x02,             /* 11: jz 15 */
    0x0f, 0x05,             /* 13: syscall */
    0xc3,                   /* 15: ret */
    0xeb, 0xfe,             /* 16: jmp 16 */
};

struct machine {
    uint64_t seed;
    bool traces_kernel;
    struct pt_encoder *encoder;
    struct pt_packet_tnt taken;
    unsigned returns; /* that could be compressed */
    uint64_t instructions, calls;
    struct kymo_buffer truth;
    uint8_t bytes[1 << 20];
    size_t size;
};

static int code_fd;
static char code_path[32];

static void put(struct machine *machine, struct pt_packet packet)
{
    if (machine->taken.bit_size)
        pt_enc_next(machine->encoder,
                    &(struct pt_packet){ ppt_tnt_8, .payload.tnt = machine->taken });
    machine->taken = (struct pt_packet_tnt){ 0 };
    assert_true(pt_enc_next(machine->encoder, &packet) > 0);
}

static void put_ip(struct machine *machine, enum pt_packet_type type, uint64_t ip)
{
    put(machine, (struct pt_packet){ type, .payload.ip = { ip ? pt_ipc_sext_48 : 0, ip } });
}

static bool branch(struct machine *machine, bool is_taken)
{
    if (machine->taken.bit_size == 6)
        put(machine, (struct pt_packet){ .type = ppt_pad });
    machine->taken.payload = machine->taken.payload << 1 | is_taken;
    machine->taken.bit_size++;
    return is_taken;
}

static void put_sync_point(struct machine *machine, uint64_t ip)
{
    put(machine, (struct pt_packet){ .type = ppt_psb });
    if (ip) {
        put(machine, (struct pt_packet){ ppt_mode, .payload.mode.bits.exec.csl = 1 });
        put_ip(machine, ppt_fup, ip);
    }
    put(machine, (struct pt_packet){ .type = ppt_psbend });
    machine->returns = 0;
}

static void note(struct machine *machine, const char *name)
{
    slices_put(&machine->truth, true, name, machine->instructions);
}

static void visit_kernel(struct machine *machine, uint64_t resume)
{
    note(machine, "[kernel]");
    put_ip(machine, machine->traces_kernel ? ppt_tip : ppt_tip_pgd,
           machine->traces_kernel * KERNEL);
    for (int i = 0; machine->traces_kernel && i < 3; i++) {
        branch(machine, random_below(&machine->seed, 2));
        if (random_below(&machine->seed, 2))
            put_ip(machine, ppt_fup, KERNEL + 8);
        put_ip(machine, ppt_tip, KERNEL + 16);
    }
    if (random_below(&machine->seed, 8) == 0)
        put_sync_point(machine, machine->traces_kernel * KERNEL);
    put_ip(machine, machine->traces_kernel ? ppt_tip : ppt_tip_pge, resume);
    note(machine, NULL);
}

/* Before any instruction there may be a sync point or an interrupt. */
static void execute(struct machine *machine, uint64_t ip)
{
    if (random_below(&machine->seed, 25) == 0)
        put_sync_point(machine, ip);
    if (random_below(&machine->seed, 100) == 0) {
        put_ip(machine, ppt_fup, ip);
        visit_kernel(machine, ip);
    }
    machine->instructions++;
}

static void enter(struct machine *machine, uint64_t target)
{
    char name[64];
    (void)snprintf(name, sizeof(name), "%d+0x%" PRIx64, code_fd, target - BASE);
    note(machine, name);
    machine->calls++;
    machine->returns = KYMO_MIN(machine->returns + 1, RETURNS_KEPT);
}

static void leave(struct machine *machine, uint64_t ip, uint64_t target)
{
    execute(machine, ip);
    if (machine->returns && branch(machine, true))
        machine->returns--;
    else
        put_ip(machine, ppt_tip, target);
    note(machine, NULL);
}

/* NOLINTNEXTLINE(misc-no-recursion): the model's stack is the real one. */
static void run_function(struct machine *machine, uint64_t start, unsigned depth, uint64_t budget)
{
    for (;;) {
        execute(machine, start);
        bool is_done =
            depth ? depth > 8 || random_below(&machine->seed, 2) : machine->instructions > budget;
        if (branch(machine, is_done))
            break;
        execute(machine, start + 2);
        uint64_t callee = BASE + FUNCTION_SIZE * random_below(&machine->seed, FUNCTIONS);
        put_ip(machine, ppt_tip, callee);
        enter(machine, callee);
        run_function(machine, callee, depth + 1, budget);
        leave(machine, callee + 15, start + 4);
        execute(machine, start + 4);
        enter(machine, start + 15);
        leave(machine, start + 15, start + 9);
        execute(machine, start + 9);
    }
    execute(machine, start + 11);
    if (!branch(machine, random_below(&machine->seed, 10))) {
        execute(machine, start + 13);
        visit_kernel(machine, start + 15);
    }
}

static struct machine *power_on(uint64_t seed)
{
    struct machine *machine = calloc(1, sizeof(*machine));
    assert_non_null(machine);
    machine->seed = seed;
    machine->traces_kernel = seed % 2;
    struct pt_config config = { sizeof(config), machine->bytes,
                                .end = machine->bytes + sizeof(machine->bytes) };
    machine->encoder = pt_alloc_encoder(&config);
    return machine;
}

static void power_off(struct machine *machine)
{
    pt_enc_get_offset(machine->encoder, &machine->size);
    pt_free_encoder(machine->encoder);
}

static struct machine *record(uint64_t seed, uint64_t budget)
{
    struct machine *machine = power_on(seed);
    put_sync_point(machine, BASE);
    enter(machine, BASE);
    machine->calls = machine->returns = 0;
    run_function(machine, BASE, 0, budget);
    put_ip(machine, ppt_fup, BASE + 15);
    put_ip(machine, ppt_tip_pgd, 0);
    note(machine, "[kernel]");
    note(machine, NULL);
    note(machine, NULL);
    power_off(machine);
    return machine;
}

static const struct kymo_pt_raw *raw_options(void)
{
    static const char *const images[] = { code_path };
    static const struct kymo_pt_raw raw = { images, .image_count = 1 };
    return &raw;
}

static void assert_true_slices(struct machine *machine, struct kymo_pt_recording *recording,
                               uint64_t piece_size)
{
    struct kymo_pt_pieces pieces;
    struct kymo_pt_spool spool;
    struct kymo_pt_stitcher stitcher;
    struct kymo_pt_view view = { 0 };
    assert_true(kymo_pt_cut(recording, piece_size, &pieces));
    assert_true(pieces.all.count >= machine->size / (piece_size + 400));
    assert_ok(kymo_pt_spool_init(&spool));
    assert_true(kymo_pt_stitcher_init(&stitcher, &recording->tasks, false, &spool, 0));
    KYMO_ARRAY_FOREACH(piece, &pieces.all)
        assert_ok(kymo_pt_stitcher_add(&stitcher, kymo_pt_decode(recording, piece, false, &view),
                                       stitcher.instructions, UINT64_MAX));
    assert_ok(kymo_pt_stitcher_finish(&stitcher));

    struct kymo_buffer text = slices_of(&spool, stitcher.threads[0].stack.lane.track_uuid, true);
    assert_same_slices(&text, kymo_buffer_text(&machine->truth), "piece size", piece_size);
    assert_int_equal(stitcher.instructions, machine->instructions);
    assert_int_equal(stitcher.calls, machine->calls);
    kymo_pt_stitcher_deinit(&stitcher);
    kymo_pt_spool_deinit(&spool);
    kymo_pt_view_deinit(&view);
    free(pieces.all.items);
}

/* Frees the machine. */
static void check(struct machine *machine, uint64_t piece_size)
{
    struct kymo_image_cache *cache;
    struct kymo_catalog *catalog;
    assert_ok(kymo_image_cache_create(NULL, &cache));
    assert_ok(kymo_catalog_create_offline(&catalog));
    struct kymo_pt_recording recording = { .tasks.catalog = catalog };
    assert_ok(kymo_pt_raw_read(raw_options(), kymo_cursor_over(machine->bytes, machine->size),
                               cache, &recording));
    assert_true_slices(machine, &recording, piece_size);
    kymo_pt_recording_deinit(&recording);
    kymo_catalog_destroy(catalog);
    kymo_image_cache_destroy(cache);
    kymo_buffer_deinit(&machine->truth);
    free(machine);
}

TEST(test_pieces_of_any_size_stitch_to_the_truth)
{
    static const uint64_t piece_sizes[] = { 1, 300, 1 << 20 };
    for (uint64_t seed = 1; seed <= 30; seed++)
        check(record(seed, 3000), piece_sizes[seed % KYMO_COUNT(piece_sizes)]);
}

TEST(test_a_loop_that_takes_no_packet_is_a_gap)
{
    struct machine *machine = power_on(1);
    put_sync_point(machine, BASE + 16);
    for (int i = 0; i < 1000; i++)
        put_ip(machine, ppt_tip, BASE + 16);
    power_off(machine);
    enter(machine, BASE + 16);
    machine->calls = 0;
    machine->instructions = 27648; /* the first check past what the 91 bytes read so far allow */
    note(machine, NULL);
    note(machine, "[gap: bad trace]");
    note(machine, NULL);
    check(machine, 1 << 20);
}

static int trace_fd;

static struct kymo_error *open_trace(KYMO_UNUSED struct kymo_destination *destination, int *fd,
                                     const char **name)
{
    *fd = trace_fd = memfd_create("trace", 0);
    *name = "trace";
    return NULL;
}

static struct kymo_error *close_trace(KYMO_UNUSED struct kymo_destination *destination,
                                      KYMO_UNUSED bool is_whole)
{
    return NULL;
}

static void say_nothing(KYMO_UNUSED const char *format, ...)
{
}

static struct kymo_buffer import(int fd, unsigned threads)
{
    struct kymo_destination destination = { .open = open_trace, .close = close_trace };
    struct kymo_import_options options = { .fd = fd,
                                           .name = "packets",
                                           .raw = raw_options(),
                                           .pt = { .threads = threads, .piece_size = 2000 },
                                           .destination = &destination,
                                           .say = say_nothing };
    assert_ok(kymo_import_perf(&options));
    char path[32];
    (void)snprintf(path, sizeof(path), "/proc/self/fd/%d", trace_fd);
    struct kymo_buffer trace = { 0 };
    assert_ok(kymo_file_read(AT_FDCWD, path, KYMO_GIB, &trace));
    close(trace_fd);
    return trace;
}

TEST(test_threads_do_not_change_the_trace_even_of_damaged_packets)
{
    struct machine *machine = record(2, 200000);
    for (int i = 0; i < 200; i++)
        machine->bytes[100 + random_below(&machine->seed, machine->size - 100)] ^= 0x55;
    KYMO_AUTO_CLOSE int fd = memfd_create("packets", 0);
    assert_true(kymo_fd_write_all(fd, machine->bytes, machine->size));

    KYMO_AUTO_BUFFER struct kymo_buffer alone = import(fd, 1), shared = import(fd, 4);
    assert_true(alone.size > machine->calls);
    assert_int_equal(alone.size, shared.size);
    assert_int_equal(memcmp(alone.data, shared.data, alone.size), 0);
    kymo_buffer_deinit(&machine->truth);
    free(machine);
}

TEST(test_a_view_with_too_many_sections_starts_afresh)
{
    struct kymo_image_cache *cache;
    struct kymo_binary *binary;
    struct kymo_pt_files files = { 0 };
    struct kymo_pt_view view = { 0 };
    assert_ok(kymo_image_cache_create(NULL, &cache));
    assert_ok(kymo_binary_open(cache, "/proc/self/exe", &binary));
    struct kymo_pt_mapping mapping = { BASE, BASE + 1, .file = kymo_pt_files_add(&files, binary) };

    /* Each program has a layout of its own. The last one comes after the view's fresh start. */
    static struct kymo_pt_layout layouts[4098];
    for (size_t i = 0; i < KYMO_COUNT(layouts); i++) {
        assert_true(kymo_pt_view_prepare(&view));
        assert_int_equal(view.images.count, i <= 4096 ? i : 0);
        layouts[i].mappings.items = &mapping;
        layouts[i].mappings.count = 1;
        assert_non_null(kymo_pt_view_image(&view, &layouts[i]));
    }
    uint8_t magic = 0;
    assert_int_equal(pt_iscache_read(view.sections, &magic, 1, 1, BASE), 1);
    assert_int_equal(magic, 0x7f);

    kymo_pt_view_deinit(&view);
    kymo_pt_files_deinit(&files);
    kymo_binary_unref(binary);
    kymo_image_cache_destroy(cache);
}

int main(void)
{
    code_fd = memfd_create("code", 0);
    for (int i = 0; i < FUNCTIONS; i++)
        kymo_fd_write_all(code_fd, body, sizeof(body));
    (void)snprintf(code_path, sizeof(code_path), "/proc/self/fd/%d@%#" PRIx64, code_fd, BASE);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_pieces_of_any_size_stitch_to_the_truth),
        cmocka_unit_test(test_a_loop_that_takes_no_packet_is_a_gap),
        cmocka_unit_test(test_threads_do_not_change_the_trace_even_of_damaged_packets),
        cmocka_unit_test(test_a_view_with_too_many_sections_starts_afresh),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#endif
