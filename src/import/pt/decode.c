#include "import/pt/decode.h"

#include "import/pt/packets.h"
#include "import/pt/trail.h"

/*
 * Code such as `jmp .` or `call .` needs no packet, and would never end. Real code takes a few
 * branches for each bit of its packets.
 */
#define BRANCHES_PER_BYTE_MAX 256
#define BRANCHES_ALLOWANCE 4096
#define BRANCHES_BETWEEN_CHECKS 256
#define DIRECT_CALL_SIZE 5

/* Reasons to stop, besides libipt's errors. */
enum {
    AT_SEAM = -1000, /* the next piece takes over */
    ENDLESS,
};

/* The instruction that ended the last block, whose target is known only from what follows. */
struct branch {
    enum pt_insn_class class; /* ptic_other if there is none */
    int section;
    uint64_t address;
};

struct decoding {
    struct kymo_pt_trail trail;
    struct kymo_pt_view *view;
    struct pt_block_decoder *decoder;
    struct kymo_pt_scan scan; /* follows behind the decoder, to take over after errors */
    size_t seam;              /* the offset of the next piece */
    uint64_t branches;
    struct branch branch;
    const struct kymo_pt_function *function; /* that is running */
    uint64_t near_start, near_size;          /* addresses that are known to be in it */
    bool has_aborted; /* a transaction, so that the next branch is to its fallback */
};

static uint64_t offset_of(const struct decoding *decoding)
{
    uint64_t offset = 0;
    pt_blk_get_offset(decoding->decoder, &offset);
    return offset;
}

static void read_time(struct decoding *decoding)
{
    uint64_t tsc;
    if (decoding->trail.is_timed && pt_blk_time(decoding->decoder, &tsc, NULL, NULL) >= 0)
        kymo_pt_trail_tick(&decoding->trail, tsc);
}

static const struct kymo_pt_place *place_of(struct decoding *decoding, uint64_t address)
{
    return kymo_pt_view_place(decoding->view, decoding->trail.layout, address);
}

/* Most jumps stay close to the last place that was entered, and need no look-up. */
static const struct kymo_pt_place *enter(struct decoding *decoding, uint64_t address)
{
    const struct kymo_pt_place *place = place_of(decoding, address);
    decoding->near_start = address - place->before;
    decoding->near_size = (uint64_t)place->before + place->after;
    return place;
}

static void move(struct decoding *decoding, enum kymo_pt_move_kind kind, uint64_t address,
                 const struct kymo_pt_place *place)
{
    kymo_pt_trail_move(&decoding->trail, kind, address, place);
    decoding->function = place->function;
}

static void jump(struct decoding *decoding, uint64_t target, const struct kymo_pt_place *place)
{
    const struct branch *branch = &decoding->branch;
    /* With no symbols, a switch statement's jump into its function's cold part looks like a leap.
     */
    bool is_unclear = place->function->role == KYMO_PT_UNNAMED ||
                      (place->function->role == KYMO_PT_STRIPPED &&
                       place->function->file == decoding->function->file);
    if (kymo_pt_is_kernel(target) && !kymo_pt_is_kernel(branch->address))
        move(decoding, KYMO_PT_CALL, branch->address, place);
    else if (place->is_entry || branch->class == ptic_cond_jump || is_unclear ||
             kymo_pt_view_is_direct(decoding->view, branch->section, branch->address))
        move(decoding, KYMO_PT_JUMP, target, place);
    else
        move(decoding, KYMO_PT_LEAP, target, place);
}

/* Control has reached `target`, by the last branch if there was one. */
KYMO_ALWAYS_INLINE int arrive(struct decoding *decoding, uint64_t target)
{
    const struct branch *branch = &decoding->branch;
    /* Where a block ends with no branch depends on what libipt has cached. */
    if (branch->class == ptic_other)
        return 0;
    bool is_jump = branch->class != ptic_call && branch->class != ptic_return;
    if (is_jump && target - decoding->near_start < decoding->near_size)
        return 0;
    const struct kymo_pt_place *place = enter(decoding, target);
    /* A call of the next instruction only reads its address. */
    bool is_call = branch->class == ptic_call && target != branch->address + DIRECT_CALL_SIZE;
    decoding->trail.path->calls += is_call;
    if (KYMO_UNLIKELY(!place->function))
        return -pte_nomap;
    if (is_call)
        move(decoding, KYMO_PT_CALL, branch->address, place);
    else if (branch->class == ptic_return)
        move(decoding, KYMO_PT_RETURN, target, place);
    else if (place->function->identity != decoding->function->identity)
        jump(decoding, target, place);
    return 0;
}

static int arrive_at_event(struct decoding *decoding, uint64_t target)
{
    int result = arrive(decoding, target);
    decoding->branch.class = ptic_other;
    return result;
}

static int resume(struct decoding *decoding, uint64_t address)
{
    struct kymo_pt_trail *trail = &decoding->trail;
    decoding->branch.class = ptic_other;
    kymo_pt_trail_start_run(trail);
    const struct kymo_pt_place *place = enter(decoding, address);
    if (!place->function)
        return -pte_nomap;
    pt_blk_set_image(decoding->decoder, kymo_pt_view_image(decoding->view, trail->layout));
    move(decoding, KYMO_PT_RESUME, address, place);
    trail->is_paused = false;
    return 0;
}

static void stop(struct decoding *decoding)
{
    enum pt_insn_class class = decoding->branch.class;
    bool is_near = class == ptic_call || class == ptic_jump || class == ptic_cond_jump;
    decoding->trail.path->calls += class == ptic_call;
    kymo_pt_trail_pause(&decoding->trail,
                        class == ptic_return ? KYMO_PT_RETURN_OUT
                        : is_near            ? KYMO_PT_CALL_OUT
                                             : KYMO_PT_SYSCALL,
                        decoding->branch.address);
    decoding->branch.class = ptic_other;
}

/* An interrupt in traced code, or an aborted transaction. */
static int divert(struct decoding *decoding, uint64_t from, uint64_t to)
{
    int result = arrive_at_event(decoding, from);
    const struct kymo_pt_place *place = enter(decoding, to);
    if (result < 0 || !place->function)
        return -pte_nomap;
    if (!decoding->has_aborted)
        move(decoding, KYMO_PT_CALL, from, place);
    else if (place->function->identity != decoding->function->identity)
        move(decoding, KYMO_PT_LEAP, to, place);
    decoding->has_aborted = false;
    return 0;
}

/* The decoder has reached the address in a sync point. */
static int pass_sync_point(struct decoding *decoding, uint64_t address)
{
    const struct kymo_pt_piece *piece = decoding->trail.piece;
    if (!piece->seam_size || address != piece->seam_ip || offset_of(decoding) <= decoding->seam)
        return 0;
    int result = arrive_at_event(decoding, address);
    return result < 0 ? result : AT_SEAM;
}

static int take_event(struct decoding *decoding, const struct pt_event *event)
{
    struct kymo_pt_trail *trail = &decoding->trail;
    int result = 0;
    switch (event->type) {
    case ptev_enabled:
        /* Since libipt 2.1, a sync point also says that tracing is on. */
        return event->status_update && !trail->is_paused
                   ? 0
                   : resume(decoding, event->variant.enabled.ip);
    case ptev_disabled:
        stop(decoding);
        return 0;
    case ptev_async_disabled:
        result = arrive_at_event(decoding, event->variant.async_disabled.at);
        if (result == 0)
            kymo_pt_trail_pause(trail, KYMO_PT_INTERRUPT, event->variant.async_disabled.at);
        return result;
    case ptev_async_branch:
        return divert(decoding, event->variant.async_branch.from, event->variant.async_branch.to);
    case ptev_tsx:
        decoding->has_aborted = event->variant.tsx.aborted;
        return 0;
    case ptev_exec_mode:
        if (event->status_update && !event->ip_suppressed && !trail->is_paused)
            return pass_sync_point(decoding, event->variant.exec_mode.ip);
        return 0;
    default:
        return 0;
    }
}

static int next_event(struct decoding *decoding)
{
    struct kymo_pt_trail *trail = &decoding->trail;
    struct pt_event event;
    int status = pt_blk_event(decoding->decoder, &event, sizeof(event));
    if (status < 0)
        return status;
    /* An overflow has the time at which it ended. */
    if (event.type == ptev_overflow)
        kymo_pt_trail_pause(trail, KYMO_PT_OVERFLOW, 0);
    if (event.has_tsc)
        kymo_pt_trail_tick(trail, event.tsc);
    int result = event.type == ptev_overflow && !event.ip_suppressed
                     ? resume(decoding, event.variant.overflow.ip)
                     : take_event(decoding, &event);
    return result < 0 ? result : status;
}

/* Follows blocks up to the next event or error. This is where the time goes. */
static int follow_blocks(struct decoding *decoding)
{
    for (;;) {
        struct pt_block block;
        int status = pt_blk_next(decoding->decoder, &block, sizeof(block));
        if (KYMO_UNLIKELY(!block.ninsn)) {
            /* The code may be missing, which is worth knowing of which file. */
            if (status == -pte_nomap)
                arrive(decoding, block.ip);
            return status;
        }
        if (KYMO_UNLIKELY(arrive(decoding, block.ip) < 0))
            return -pte_nomap;
        decoding->trail.path->instructions += block.ninsn;
        enum pt_insn_class class = block.iclass == ptic_ptwrite ? ptic_other : block.iclass;
        decoding->branch = (struct branch){ class, block.isid, block.end_ip };
        if (class != ptic_cond_jump && class != ptic_other)
            read_time(decoding);
        if (KYMO_UNLIKELY(status < 0 || status & (pts_event_pending | pts_eos)))
            return status;
        if (class != ptic_other &&
            KYMO_UNLIKELY(++decoding->branches % BRANCHES_BETWEEN_CHECKS == 0) &&
            decoding->branches > BRANCHES_ALLOWANCE + BRANCHES_PER_BYTE_MAX * offset_of(decoding))
            return ENDLESS;
    }
}

/* The packets have ended. Nothing shows that the code at the last branch's target ever ran. */
static int finish_last_branch(struct decoding *decoding)
{
    struct pt_block block;
    pt_blk_next(decoding->decoder, &block, sizeof(block));
    if (!decoding->trail.is_paused)
        arrive(decoding, block.ip);
    return -pte_eos;
}

/* Decodes from the sync point at `offset`, which has `address`, until something is wrong. */
static int follow(struct decoding *decoding, size_t offset, uint64_t address)
{
    errno = 0;
    int status = pt_blk_sync_set(decoding->decoder, offset);
    if (status >= 0 && !(status & pts_ip_suppressed) && resume(decoding, address) < 0)
        return -pte_nomap;
    while (status >= 0 && !decoding->trail.failed) {
        if (status & pts_event_pending)
            status = next_event(decoding);
        else
            status = status & pts_eos ? finish_last_branch(decoding) : follow_blocks(decoding);
    }
    /* libipt says the same when more events wait than any CPU writes, which is damage. */
    return status == -pte_nomem && errno != ENOMEM ? -pte_bad_context : status;
}

/* Scans to the end of the sync point that the scan is in, and returns its address. */
static uint64_t read_sync_point(struct kymo_pt_scan *scan)
{
    while (kymo_pt_scan_next(scan) && scan->packet.type != ppt_psbend &&
           scan->packet.type != ppt_ovf)
        continue;
    return scan->ip;
}

/*
 * Scans on to the next packet that leads into code which is at hand. libipt itself could go on only
 * at the next sync point, many thousands of instructions later.
 */
static bool find_way_back(struct decoding *decoding)
{
    struct kymo_pt_trail *trail = &decoding->trail;
    struct kymo_pt_scan *scan = &decoding->scan;
    for (uint64_t failed_at = offset_of(decoding); scan->offset < failed_at;)
        if (!kymo_pt_scan_next(scan))
            return false;

    bool may_be_another_thread = false;
    while (kymo_pt_scan_next(scan) && scan->offset <= decoding->seam) {
        enum pt_packet_type type = scan->packet.type;
        may_be_another_thread |= type == ppt_psb || type == ppt_ovf || type == ppt_tip_pge;
        bool is_target = (type == ppt_tip && !scan->may_defer) || type == ppt_tip_pge;
        if (type == ppt_psb ? !read_sync_point(scan) : !scan->has_ip || !is_target)
            continue;
        /* Trying a place is what finds its thread, and marks that thread's gap. */
        if (may_be_another_thread || place_of(decoding, scan->ip)->function) {
            kymo_pt_trail_tick(trail, scan->tsc);
            return true;
        }
    }
    return false;
}

static void follow_piece(struct decoding *decoding)
{
    struct kymo_pt_trail *trail = &decoding->trail;
    uint64_t address = read_sync_point(&decoding->scan);
    size_t start = address ? KYMO_PT_RESTART_SIZE
                           : kymo_pt_scan_add_mode(&decoding->scan, KYMO_PT_RESTART_SIZE);
    int status = follow(decoding, start, address);
    while (status < 0 && status != AT_SEAM && status != -pte_eos && status != -pte_nomem) {
        /* Some CPUs put an address in a sync point while tracing is off (erratum BDM70). */
        if (status != -pte_nomap && trail->is_paused && offset_of(decoding) > decoding->seam)
            return;
        /* A return to before an earlier gap has an address that only the hardware knew. */
        bool is_missing = status == -pte_nomap || status == -pte_retstack_empty;
        kymo_pt_trail_pause(trail, is_missing ? KYMO_PT_MISSING_CODE : KYMO_PT_BAD_TRACE, 0);
        /* Each later packet could lead into the same loop, at the same cost. */
        if (status == ENDLESS || !find_way_back(decoding))
            return;
        status = follow(decoding, kymo_pt_scan_restart(&decoding->scan), decoding->scan.ip);
    }
    trail->failed |= status == -pte_nomem;
}

static bool hide_kernel(const struct pt_config *config)
{
    KYMO_AUTO(kymo_pt_scan_deinit) struct kymo_pt_scan scan;
    if (!kymo_pt_scan_init(&scan, config, KYMO_PT_RESTART_SIZE))
        return false;
    kymo_pt_scan_hide_kernel(&scan);
    return true;
}

struct kymo_pt_path *kymo_pt_decode(const struct kymo_pt_recording *recording,
                                    const struct kymo_pt_piece *piece, bool is_timed,
                                    struct kymo_pt_view *view)
{
    struct decoding decoding = {
        .trail = { .recording = recording, .piece = piece, .is_timed = is_timed },
        .view = view,
        .branch.class = ptic_other,
        .seam = KYMO_PT_RESTART_SIZE + piece->size,
    };
    size_t size = decoding.seam + piece->seam_size;
    KYMO_AUTO_FREE uint8_t *bytes = calloc(1, size);
    if (!bytes || !kymo_pt_view_prepare(view) || !kymo_pt_trail_start(&decoding.trail))
        return NULL;
    kymo_pt_stream_read(piece->stream, piece->position, piece->size + piece->seam_size,
                        bytes + KYMO_PT_RESTART_SIZE);

    struct pt_config config = kymo_pt_config(recording, bytes, size);
    decoding.decoder = pt_blk_alloc_decoder(&config);
    if (decoding.decoder && (!recording->hides_kernel || hide_kernel(&config)) &&
        kymo_pt_scan_init(&decoding.scan, &config, KYMO_PT_RESTART_SIZE))
        follow_piece(&decoding);
    else
        decoding.trail.failed = true;
    kymo_pt_scan_deinit(&decoding.scan);
    pt_blk_free_decoder(decoding.decoder);
    decoding.trail.failed |= view->failed;
    return kymo_pt_trail_finish(&decoding.trail);
}
