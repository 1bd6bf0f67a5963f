#include "image/debug_files.h"

#include <fts.h>
#include <libdeflate.h>
#include <lzma.h>
#include <sys/mman.h>

#include "base/cursor.h"
#include "base/file.h"
#include "base/intern.h"

#define DEBUG_FOLDER "/usr/lib/debug"
#define MAX_CHECKSUMMED_FILE KYMO_GIB
#define CHUNK (32 * KYMO_KIB)

struct kymo_folders {
    pthread_mutex_t lock;
    KYMO_ARRAY(char *) unwalked; /* ends with NULL, as fts_open() wants */
    struct kymo_intern paths;
    struct kymo_map files; /* from file_key() to an id in `paths` */
};

struct kymo_error *kymo_folders_create(const char *const *paths, struct kymo_folders **out)
{
    struct kymo_folders *folders = *out = calloc(1, sizeof(*folders));
    if (!folders)
        return kymo_error_no_memory();
    pthread_mutex_init(&folders->lock, NULL);

    for (; paths && *paths; paths++) {
        if (access(*paths, R_OK) < 0)
            return kymo_error_from_errno(errno, "cannot look for symbols in %s", *paths);
        char *copy = KYMO_ARRAY_RESERVE(&folders->unwalked, 2) ? strdup(*paths) : NULL;
        if (!copy)
            return kymo_error_no_memory();
        folders->unwalked.items[folders->unwalked.count++] = copy;
        folders->unwalked.items[folders->unwalked.count] = NULL;
    }
    return NULL;
}

static void forget_unwalked(struct kymo_folders *folders)
{
    while (folders->unwalked.count)
        free(folders->unwalked.items[--folders->unwalked.count]);
}

void kymo_folders_destroy(struct kymo_folders *folders)
{
    if (!folders)
        return;
    forget_unwalked(folders);
    free(folders->unwalked.items);
    kymo_intern_deinit(&folders->paths);
    kymo_map_deinit(&folders->files);
    free(folders);
}

static uint64_t file_key(const struct kymo_build_id *build_id, enum kymo_want want)
{
    return kymo_hash_bytes(build_id->bytes, build_id->size) + want;
}

static void index_file(struct kymo_folders *folders, const char *path)
{
    KYMO_AUTO_CLOSE int fd = kymo_open_regular(path, 0);
    struct kymo_build_id build_id = kymo_elf_build_id(fd);
    uint32_t id = build_id.size ? kymo_intern_add(&folders->paths, path, strlen(path), NULL) : 0;
    if (!id)
        return;

    KYMO_AUTO_ELF Elf *elf = kymo_elf_open(fd);
    bool has_symbols = false, has_code = true;
    GElf_Shdr header;
    const char *name;
    for (Elf_Scn *at = NULL; (at = kymo_elf_next_section(elf, at, &header, &name));) {
        has_symbols |= header.sh_type == SHT_SYMTAB;
        has_code &= header.sh_type != SHT_NOBITS || !(header.sh_flags & SHF_EXECINSTR);
    }
    uint64_t symbols_key = file_key(&build_id, KYMO_WANT_SYMBOLS);
    if (has_symbols || !kymo_map_get_number(&folders->files, symbols_key))
        kymo_map_put_number(&folders->files, symbols_key, id);
    if (has_code)
        kymo_map_put_number(&folders->files, file_key(&build_id, KYMO_WANT_CODE), id);
}

static void walk(struct kymo_folders *folders)
{
    FTS *tree = fts_open(folders->unwalked.items, FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, NULL);
    if (!tree)
        return;
    for (const FTSENT *entry; (entry = fts_read(tree));)
        if (entry->fts_info == FTS_F || entry->fts_info == FTS_SL)
            index_file(folders, entry->fts_path);
    fts_close(tree);
    forget_unwalked(folders);
}

/* Consumes `fd`, and gives it back if it has this build id. */
static int with_build_id(int fd, const struct kymo_build_id *build_id)
{
    struct kymo_build_id found = kymo_elf_build_id(fd);
    if (!kymo_build_id_equal(&found, build_id))
        kymo_close_fd(&fd);
    return fd;
}

static const char *build_id_path(const struct kymo_build_id *build_id, struct kymo_buffer *path)
{
    path->size = 0;
    kymo_buffer_printf(path, DEBUG_FOLDER "/.build-id/");
    for (size_t i = 0; i < build_id->size; i++)
        kymo_buffer_printf(path, "%02x%s", build_id->bytes[i], i ? "" : "/");
    kymo_buffer_printf(path, ".debug");
    return kymo_buffer_text(path);
}

int kymo_folders_open(struct kymo_folders *folders, const struct kymo_build_id *build_id,
                      enum kymo_want want, struct kymo_buffer *path)
{
    if (!build_id->size)
        return -1;
    pthread_mutex_lock(&folders->lock);
    if (folders->unwalked.count)
        walk(folders);
    pthread_mutex_unlock(&folders->lock);

    uint32_t id = (uint32_t)kymo_map_get_number(&folders->files, file_key(build_id, want));
    if (id) {
        path->size = 0;
        kymo_buffer_printf(path, "%s", kymo_intern_get(&folders->paths, id, NULL));
    } else if (want == KYMO_WANT_SYMBOLS) {
        build_id_path(build_id, path);
    } else {
        return -1;
    }
    return with_build_id(kymo_open_regular(kymo_buffer_text(path), 0), build_id);
}

/* Consumes `fd`, and gives it back if its contents have this CRC-32. */
static int with_checksum(int fd, uint32_t wanted)
{
    KYMO_AUTO_CLOSE int owned = fd;
    KYMO_AUTO_ELF Elf *elf = kymo_elf_open(fd);
    struct stat info;
    if (!elf || fstat(fd, &info) < 0 || (size_t)info.st_size > MAX_CHECKSUMMED_FILE)
        return -1;

    uint8_t chunk[CHUNK];
    uint32_t checksum = 0;
    ssize_t got;
    for (off_t at = 0; at < info.st_size && (got = pread(fd, chunk, CHUNK, at)) > 0; at += got)
        checksum = libdeflate_crc32(checksum, chunk, (size_t)got);
    return checksum == wanted ? kymo_take_fd(&owned) : -1;
}

static int open_beside(const struct kymo_image *image, const char *path)
{
    return image->origin ? kymo_origin_open(image->origin, path) : kymo_open_regular(path, 0);
}

static int open_linked(const struct kymo_image *image, Elf *elf)
{
    const Elf_Data *data = kymo_elf_data_named(elf, ".gnu_debuglink");
    if (!data)
        return -1;
    struct kymo_cursor link = kymo_cursor_over(data->d_buf, data->d_size);
    const char *name = kymo_cursor_string(&link);
    kymo_cursor_bytes(&link, 3 - strlen(name) % 4);
    uint32_t checksum = kymo_cursor_u32(&link);
    if (link.failed || strchr(name, '/'))
        return -1;

    static const struct {
        const char *before, *after;
    } places[] = { { "", "" }, { "", ".debug/" }, { DEBUG_FOLDER, "" } };
    const char *slash = strrchr(image->path, '/');
    int folder_length = slash ? (int)(slash + 1 - image->path) : 0;

    for (size_t i = 0; i < KYMO_COUNT(places); i++) {
        KYMO_AUTO_BUFFER struct kymo_buffer path = { 0 };
        kymo_buffer_printf(&path, "%s%.*s%s%s", places[i].before, folder_length, image->path,
                           places[i].after, name);
        if (strcmp(kymo_buffer_text(&path), image->path) == 0)
            continue;
        int fd = open_beside(image, kymo_buffer_text(&path));
        fd = image->binary.build_id.size ? with_build_id(fd, &image->binary.build_id)
                                         : with_checksum(fd, checksum);
        if (fd >= 0)
            return fd;
    }
    return -1;
}

int kymo_debug_file_open(struct kymo_image *image, Elf *elf)
{
    const struct kymo_build_id *build_id = &image->binary.build_id;
    KYMO_AUTO_BUFFER struct kymo_buffer path = { 0 };
    int fd = -1;
    if (build_id->size)
        fd = with_build_id(open_beside(image, build_id_path(build_id, &path)), build_id);
    if (fd < 0)
        fd = open_linked(image, elf);
    if (fd < 0)
        fd = kymo_folders_open(image->cache->folders, build_id, KYMO_WANT_SYMBOLS, &path);
    return fd;
}

int kymo_debug_data_open(Elf *elf)
{
    const Elf_Data *data = kymo_elf_data_named(elf, ".gnu_debugdata");
    KYMO_AUTO_CLOSE int fd = data ? memfd_create("debugdata", MFD_CLOEXEC) : -1;
    KYMO_AUTO(lzma_end) lzma_stream stream = LZMA_STREAM_INIT;
    if (fd < 0 || lzma_stream_decoder(&stream, KYMO_ELF_MAX_TABLE, 0) != LZMA_OK)
        return -1;

    stream.next_in = data->d_buf;
    stream.avail_in = data->d_size;
    lzma_ret result = LZMA_OK;
    while (result == LZMA_OK && stream.total_out <= KYMO_ELF_MAX_TABLE) {
        uint8_t chunk[CHUNK];
        stream.next_out = chunk;
        stream.avail_out = CHUNK;
        result = lzma_code(&stream, LZMA_FINISH);
        if (!kymo_fd_write_all(fd, chunk, CHUNK - stream.avail_out))
            return -1;
    }
    return result == LZMA_STREAM_END ? kymo_take_fd(&fd) : -1;
}
