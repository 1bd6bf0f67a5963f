#include "import/pt/packets.h"

#define MODE_SIZE 2
#define SHORT_TNT_BITS 6
#define LONG_TNT_BITS 47

/* The low bits of the first byte of the packets that carry an address. */
enum {
    OPCODE_MASK = 0x1f,
    OPCODE_TIP_PGD = 0x01,
    OPCODE_TIP_PGE = 0x11,
};

struct pt_config kymo_pt_config(const struct kymo_pt_recording *recording, uint8_t *bytes,
                                size_t size)
{
    const struct kymo_pt_cpu *cpu = &recording->cpu;
    struct pt_config config;
    pt_config_init(&config);
    config.begin = bytes;
    config.end = bytes + size;
    if (cpu->family) {
        config.cpu = (struct pt_cpu){ pcv_intel, cpu->family, cpu->model, cpu->stepping };
        /* It fails for a CPU newer than itself, which then has no errata. */
        pt_cpu_errata(&config.errata, &config.cpu);
    }
    config.cpuid_0x15_eax = recording->clock.crystal_ticks;
    config.cpuid_0x15_ebx = recording->clock.tsc_ticks;
    config.mtc_freq = recording->clock.mtc_period;
    config.nom_freq = recording->clock.nominal_ratio;
    config.flags.variant.block.end_on_call = 1;
    config.flags.variant.block.end_on_jump = 1;
    return config;
}

bool kymo_pt_scan_init(struct kymo_pt_scan *scan, const struct pt_config *config, size_t offset)
{
    *scan = (struct kymo_pt_scan){ .offset = offset,
                                   .decoder = pt_pkt_alloc_decoder(config),
                                   .config = *config,
                                   .mode = pt_set_exec_mode(ptem_64bit) };
    return scan->decoder && pt_pkt_sync_set(scan->decoder, offset) >= 0;
}

void kymo_pt_scan_deinit(struct kymo_pt_scan *scan)
{
    pt_pkt_free_decoder(scan->decoder);
    scan->decoder = NULL;
}

/* A packet gives the low bits of an address, and the others are those of the last one. */
static void read_address(struct kymo_pt_scan *scan, const struct pt_packet_ip *packet)
{
    static const uint64_t kept[] = {
        [pt_ipc_suppressed] = UINT64_MAX,
        [pt_ipc_update_16] = UINT64_MAX << 16,
        [pt_ipc_update_32] = UINT64_MAX << 32,
        [pt_ipc_update_48] = UINT64_MAX << 48,
        [pt_ipc_full] = 0,
    };
    scan->has_ip = packet->ipc != pt_ipc_suppressed;
    if (packet->ipc == pt_ipc_sext_48)
        scan->ip = (uint64_t)((int64_t)(packet->ip << 16) >> 16);
    else
        scan->ip = (scan->ip & kept[packet->ipc]) | (packet->ip & ~kept[packet->ipc]);
}

static void read_mtc(struct kymo_pt_scan *scan, uint8_t payload)
{
    const struct pt_config *config = &scan->config;
    if (!scan->crystal_mask || !config->cpuid_0x15_eax)
        return;
    uint64_t crystal = (uint64_t)payload << config->mtc_freq;
    uint64_t mask = (UINT64_C(0x100) << config->mtc_freq) - 1;
    uint64_t ticks = (crystal - scan->crystal) & mask & scan->crystal_mask;
    scan->tsc = scan->crystal_tsc += ticks * config->cpuid_0x15_ebx / config->cpuid_0x15_eax;
    scan->crystal = crystal;
    scan->crystal_mask = mask;
}

static void read_packet(struct kymo_pt_scan *scan, const struct pt_packet *packet)
{
    if (packet->type != ppt_tip && packet->type != ppt_cyc && packet->type != ppt_pad)
        scan->may_defer = false;
    switch (packet->type) {
    case ppt_psb:
        scan->ip = 0;
        break;
    case ppt_tnt_8:
    case ppt_tnt_64:
        scan->may_defer = packet->payload.tnt.bit_size ==
                          (packet->type == ppt_tnt_8 ? SHORT_TNT_BITS : LONG_TNT_BITS);
        break;
    case ppt_fup:
    case ppt_tip:
    case ppt_tip_pge:
    case ppt_tip_pgd:
        read_address(scan, &packet->payload.ip);
        break;
    case ppt_mode:
        if (packet->payload.mode.leaf == pt_mol_exec)
            scan->mode = packet->payload.mode.bits.exec;
        break;
    case ppt_tsc:
        scan->tsc = packet->payload.tsc.tsc;
        scan->crystal_mask = 0;
        break;
    case ppt_tma:
        scan->crystal = packet->payload.tma.ctc;
        scan->crystal_tsc = scan->tsc - packet->payload.tma.fc;
        scan->crystal_mask = UINT16_MAX;
        break;
    case ppt_mtc:
        read_mtc(scan, packet->payload.mtc.ctc);
        break;
    case ppt_cbr:
        scan->core_ratio = packet->payload.cbr.ratio;
        break;
    default:
        break;
    }
}

bool kymo_pt_scan_next(struct kymo_pt_scan *scan)
{
    scan->has_ip = false;
    int size = pt_pkt_next(scan->decoder, &scan->packet, sizeof(scan->packet));
    while (size < 0) {
        uint64_t offset;
        /* Searching starts at the last sync point, which may have been overwritten. */
        if (size == -pte_eos || pt_pkt_sync_set(scan->decoder, scan->offset) < 0 ||
            pt_pkt_sync_forward(scan->decoder) < 0 ||
            pt_pkt_get_offset(scan->decoder, &offset) < 0 || offset <= scan->offset)
            return false;
        scan->offset = offset;
        size = pt_pkt_next(scan->decoder, &scan->packet, sizeof(scan->packet));
    }
    scan->offset += (size_t)size;
    read_packet(scan, &scan->packet);
    return true;
}

/* What the packets leave of the range is padding. */
static void overwrite(const struct kymo_pt_scan *scan, size_t offset, size_t size,
                      const struct pt_packet *packets, size_t count)
{
    struct pt_config config = scan->config;
    config.begin = memset(config.begin + offset, 0, size);
    config.end = config.begin + size;
    struct pt_encoder *encoder = pt_alloc_encoder(&config);
    for (size_t i = 0; encoder && i < count; i++)
        pt_enc_next(encoder, &packets[i]);
    pt_free_encoder(encoder);
}

size_t kymo_pt_scan_restart(const struct kymo_pt_scan *scan)
{
    bool has_crystal = scan->crystal_mask;
    const struct pt_packet packets[] = {
        { .type = ppt_psb },
        { scan->tsc ? ppt_tsc : ppt_pad,
          .payload.tsc.tsc = has_crystal ? scan->crystal_tsc : scan->tsc },
        { has_crystal ? ppt_tma : ppt_pad, .payload.tma.ctc = (uint16_t)scan->crystal },
        { scan->core_ratio ? ppt_cbr : ppt_pad, .payload.cbr.ratio = scan->core_ratio },
        { ppt_mode, .payload.mode = { pt_mol_exec, .bits.exec = scan->mode } },
        { ppt_fup, .payload.ip = { pt_ipc_full, scan->ip } },
        { .type = ppt_psbend },
    };
    size_t start = scan->offset - KYMO_PT_RESTART_SIZE;
    overwrite(scan, start, KYMO_PT_RESTART_SIZE, packets, KYMO_COUNT(packets));
    return start;
}

size_t kymo_pt_scan_add_mode(const struct kymo_pt_scan *scan, size_t offset)
{
    const struct pt_packet packets[] = {
        { .type = ppt_psb },
        { ppt_mode, .payload.mode = { pt_mol_exec, .bits.exec = scan->mode } },
    };
    overwrite(scan, offset - MODE_SIZE, KYMO_PT_PSB_SIZE + MODE_SIZE, packets, KYMO_COUNT(packets));
    return offset - MODE_SIZE;
}

static bool is_exec_mode(const struct pt_packet *packet)
{
    return packet->type == ppt_mode && packet->payload.mode.leaf == pt_mol_exec;
}

/* Whether a packet means the same whatever code is running. */
static bool stands_alone(const struct pt_packet *packet)
{
    const unsigned types = 1U << ppt_psb | 1U << ppt_psbend | 1U << ppt_ovf | 1U << ppt_tsc |
                           1U << ppt_tma | 1U << ppt_mtc | 1U << ppt_cyc | 1U << ppt_cbr;
    return types >> packet->type & 1 || is_exec_mode(packet);
}

/*
 * Every packet keeps its size. Addresses stay right, as one in user mode that follows one in the
 * kernel is never compressed.
 */
void kymo_pt_scan_hide_kernel(struct kymo_pt_scan *scan)
{
    /* A MODE.Exec that changes nothing goes with its TIP.PGE: libipt 2.1 refuses it alone. */
    uint8_t *idle_mode = NULL;
    enum pt_exec_mode mode = pt_get_exec_mode(&scan->mode);
    for (bool in_kernel = false; kymo_pt_scan_next(scan);) {
        bool was_in_kernel = in_kernel;
        in_kernel = scan->has_ip ? kymo_pt_is_kernel(scan->ip) : in_kernel;
        uint8_t *bytes = scan->config.begin + scan->offset - scan->packet.size;
        if (scan->packet.type == ppt_tip_pge && in_kernel && idle_mode)
            memset(idle_mode, 0, MODE_SIZE);
        if (is_exec_mode(&scan->packet))
            idle_mode = mode == pt_get_exec_mode(&scan->mode) ? bytes : NULL;
        else if (scan->has_ip || scan->packet.type == ppt_psbend)
            idle_mode = NULL;
        mode = pt_get_exec_mode(&scan->mode);

        if (scan->packet.type == ppt_tip && in_kernel != was_in_kernel)
            *bytes = (*bytes & ~OPCODE_MASK) | (in_kernel ? OPCODE_TIP_PGD : OPCODE_TIP_PGE);
        else if (scan->packet.type == ppt_tip_pgd && !was_in_kernel)
            continue;
        else if (in_kernel && !stands_alone(&scan->packet))
            memset(bytes, 0, scan->packet.size);
    }
}
