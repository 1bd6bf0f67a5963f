#include "packets.h"

#include <err.h>

#define TICKS_PER_MTC ((uint64_t)TICKS_PER_CRYSTAL << MTC_PERIOD)
#define SHORT_TNT_BITS 6
#define KERNEL_IP 0xffffffff81000000

void packets_init(struct packets *packets, const struct packet_options *options)
{
    *packets = (struct packets){ .options = options };
    struct pt_config config;
    pt_config_init(&config);
    config.begin = packets->scratch;
    config.end = packets->scratch + sizeof(packets->scratch);
    packets->encoder = pt_alloc_encoder(&config);
    if (!packets->encoder)
        errx(1, "out of memory");
}

static void put(struct packets *packets, struct pt_packet packet)
{
    pt_enc_sync_set(packets->encoder, 0);
    int size = pt_enc_next(packets->encoder, &packet);
    if (size < 0)
        errx(1, "cannot encode a packet of type %d: %s", packet.type, pt_errstr(pt_errcode(size)));
    kymo_buffer_append(&packets->bytes, packets->scratch, (size_t)size);
    packets->since_sync += (uint64_t)size;
}

static void put_cycles(struct packets *packets, uint64_t at)
{
    if (packets->options->timing == TIMING_CYC && at > packets->cycles_at)
        put(packets, (struct pt_packet){ ppt_cyc, .payload.cyc = { at - packets->cycles_at } });
    packets->cycles_at = at;
}

static void flush_bits(struct packets *packets)
{
    if (!packets->bits.bit_size)
        return;
    put_cycles(packets, packets->first_bit_at);
    put(packets, (struct pt_packet){ ppt_tnt_8, .payload.tnt = packets->bits });
    packets->bits = (struct pt_packet_tnt){ 0 };
}

static void put_bit(struct packets *packets, bool is_taken)
{
    if (!packets->bits.bit_size)
        packets->first_bit_at = packets->now;
    packets->bits.payload = packets->bits.payload << 1 | is_taken;
    if (++packets->bits.bit_size == SHORT_TNT_BITS)
        flush_bits(packets);
}

static void put_mode(struct packets *packets)
{
    put(packets,
        (struct pt_packet){ ppt_mode, .payload.mode = { pt_mol_exec, .bits.exec.csl = 1 } });
}

/* An `ip` of 0 is left out. */
static void put_ip(struct packets *packets, enum pt_packet_type type, uint64_t ip)
{
    flush_bits(packets);
    if (type != ppt_fup)
        put_cycles(packets, packets->now);
    /* The two are one event, which no sync point may split. */
    if (type == ppt_tip_pge && packets->owes_mode) {
        put_mode(packets);
        packets->owes_mode = false;
    }
    uint64_t changed = ip ^ packets->last_ip;
    enum pt_ip_compression form = !ip                                  ? pt_ipc_suppressed
                                  : !packets->last_ip || changed >> 32 ? pt_ipc_sext_48
                                  : changed >> 16                      ? pt_ipc_update_32
                                                                       : pt_ipc_update_16;
    put(packets, (struct pt_packet){ type, .payload.ip = { form, ip } });
    if (ip)
        packets->last_ip = ip;
}

static void put_time(struct packets *packets)
{
    uint64_t now = packets->now;
    struct pt_packet_tma crystal = { (uint16_t)(now / TICKS_PER_CRYSTAL), now % TICKS_PER_CRYSTAL };
    put_cycles(packets, now);
    if (packets->options->timing >= TIMING_TSC)
        put(packets, (struct pt_packet){ ppt_tsc, .payload.tsc = { now } });
    if (packets->options->timing >= TIMING_MTC)
        put(packets, (struct pt_packet){ ppt_tma, .payload.tma = crystal });
    put(packets, (struct pt_packet){ ppt_cbr, .payload.cbr = { BUS_RATIO } });
}

static void put_sync(struct packets *packets, uint64_t ip)
{
    flush_bits(packets);
    packets->since_sync = packets->last_ip = packets->return_count = 0;
    packets->has_synced = true;
    put(packets, (struct pt_packet){ .type = ppt_psb });
    if (packets->is_in_user || packets->is_in_kernel) {
        put_mode(packets);
        put_ip(packets, ppt_fup, packets->is_in_user ? ip : KERNEL_IP);
    }
    put_time(packets);
    put(packets, (struct pt_packet){ .type = ppt_psbend });
}

static void pass_time(struct packets *packets, uint64_t now)
{
    bool ticks = packets->options->timing >= TIMING_MTC && !packets->has_overflowed;
    for (uint64_t n = packets->now / TICKS_PER_MTC + 1; ticks && n * TICKS_PER_MTC <= now; n++) {
        flush_bits(packets);
        put_cycles(packets, n * TICKS_PER_MTC);
        put(packets, (struct pt_packet){ ppt_mtc, .payload.mtc = { (uint8_t)n } });
    }
    packets->now = now;
}

static void end_overflow(struct packets *packets, uint64_t ip)
{
    if (!packets->has_overflowed)
        return;
    packets->has_overflowed = false;
    packets->last_ip = packets->return_count = 0;
    packets->cycles_at = packets->now;
    put(packets, (struct pt_packet){ .type = ppt_ovf });
    if (packets->is_in_user || packets->is_in_kernel)
        put_ip(packets, ppt_fup, packets->is_in_user ? ip : KERNEL_IP);
}

static void enter_kernel(struct packets *packets, enum pt_packet_type type)
{
    packets->is_in_user = false;
    packets->is_in_kernel = packets->options->traces_kernel;
    if (!packets->is_in_kernel) {
        put_ip(packets, ppt_tip_pgd, 0);
        return;
    }
    put_ip(packets, type, KERNEL_IP);
    for (unsigned i = 0; i < 9; i++) {
        put_bit(packets, i % 3);
        if (i == 4)
            put_ip(packets, ppt_tip, KERNEL_IP + 0x123456);
    }
}

void packets_turn_on(struct packets *packets, uint64_t now)
{
    if (packets->is_on)
        return;
    packets->is_on = true;
    packets->now = packets->cycles_at = now;
    packets->return_count = 0;
    if (packets->has_synced)
        put_time(packets);
    else
        put_sync(packets, 0);
    packets->owes_mode = true;
    if (packets->options->traces_kernel)
        enter_kernel(packets, ppt_tip_pge);
}

void packets_turn_off(struct packets *packets, uint64_t now)
{
    if (packets->is_on)
        pass_time(packets, now);
    end_overflow(packets, 0);
    if (packets->is_in_kernel) {
        put_ip(packets, ppt_fup, KERNEL_IP);
        put_ip(packets, ppt_tip_pgd, 0);
    }
    packets->is_on = packets->is_in_kernel = false;
}

void packets_join(struct packets *packets, uint64_t ip, uint64_t now)
{
    packets->is_on = packets->is_in_user = true;
    packets->now = packets->cycles_at = now;
    put_sync(packets, ip);
}

static void put_return(struct packets *packets, uint64_t to)
{
    if (packets->return_count && !packets->options->plain_returns &&
        packets->returns[--packets->return_top % RETURN_STACK_SIZE] == to) {
        packets->return_count--;
        put_bit(packets, true);
        return;
    }
    /* Decoders disagree on whether such a return pops their stack, so nothing older is used. */
    packets->return_count = 0;
    put_ip(packets, ppt_tip, to);
}

void packets_run(struct packets *packets, const struct path_step *instruction, uint64_t now)
{
    pass_time(packets, now);
    end_overflow(packets, instruction->from);
    if (packets->since_sync >= packets->options->sync_period)
        put_sync(packets, instruction->from);
    if (!packets->is_in_user)
        put_ip(packets, packets->is_in_kernel ? ppt_tip : ppt_tip_pge, instruction->from);
    packets->is_in_user = true;
    packets->is_in_kernel = false;

    enum path_kind kind = instruction->kind;
    uint64_t next = instruction->from + instruction->size;
    if (kind == PATH_INDIRECT_CALL || (kind == PATH_CALL && instruction->to != next)) {
        packets->returns[packets->return_top++ % RETURN_STACK_SIZE] = next;
        packets->return_count += packets->return_count < RETURN_STACK_SIZE;
    }
    if (kind == PATH_TAKEN || kind == PATH_NOT_TAKEN)
        put_bit(packets, kind == PATH_TAKEN);
    else if (kind == PATH_INDIRECT_CALL || kind == PATH_INDIRECT_JUMP)
        put_ip(packets, ppt_tip, instruction->to);
    else if (kind == PATH_RETURN)
        put_return(packets, instruction->to);
    else if (kind == PATH_SYSCALL)
        enter_kernel(packets, ppt_tip);
}

void packets_interrupt(struct packets *packets, uint64_t ip, uint64_t now)
{
    if (!packets->is_in_user)
        return;
    pass_time(packets, now);
    end_overflow(packets, ip);
    put_ip(packets, ppt_fup, ip);
    enter_kernel(packets, ppt_tip);
}

void packets_lose(struct packets *packets, const struct path_step *instruction, uint64_t now)
{
    flush_bits(packets);
    packets->has_overflowed = true;
    packets->is_in_user = instruction->kind != PATH_SYSCALL;
    packets->is_in_kernel = !packets->is_in_user && packets->options->traces_kernel;
    packets->now = now;
}
