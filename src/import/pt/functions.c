#include "import/pt/functions.h"

#include <fnmatch.h>
#include <inttypes.h>

struct known {
    struct kymo_pt_function function;
    char name[];
};

void kymo_pt_files_deinit(struct kymo_pt_files *files)
{
    for (size_t i = 0; i < files->all.count; i++) {
        struct kymo_pt_file *file = files->all.items[i];
        KYMO_MAP_FOREACH(entry, &file->functions)
            free(entry->pointer);
        kymo_map_deinit(&file->functions);
        kymo_map_deinit(&file->place_numbers);
        free(file->places.items);
        kymo_close_fd(&file->fd);
        kymo_binary_unref(file->binary);
        free(file);
    }
    free(files->all.items);
    kymo_map_deinit(&files->by_serial);
}

struct kymo_pt_file *kymo_pt_files_add(struct kymo_pt_files *files, struct kymo_binary *binary)
{
    struct kymo_pt_file *file = kymo_map_get(&files->by_serial, binary->serial);
    if (file)
        return file;
    file = malloc(sizeof(*file));
    if (!file || !KYMO_ARRAY_PUSH(&files->all, file)) {
        free(file);
        return NULL;
    }
    *file = (struct kymo_pt_file){ .binary = kymo_binary_ref(binary),
                                   .lock = PTHREAD_MUTEX_INITIALIZER,
                                   .fd = -1 };
    return kymo_map_put(&files->by_serial, binary->serial, file) ? file : NULL;
}

int kymo_pt_file_descriptor(struct kymo_pt_file *file)
{
    pthread_mutex_lock(&file->lock);
    if (!file->was_opened)
        file->fd = kymo_binary_descriptor(file->binary);
    file->was_opened = true;
    pthread_mutex_unlock(&file->lock);
    return file->fd;
}

static enum kymo_pt_role role_of(const char *name)
{
    static const struct {
        const char *pattern;
        enum kymo_pt_role role;
    } roles[] = {
        { "*setjmp", KYMO_PT_SETJMP },
        { "_Unwind_RaiseException", KYMO_PT_THROWS },
        { "_Unwind_ForcedUnwind", KYMO_PT_THROWS },
        { "_Unwind_Resume", KYMO_PT_GOES_ON },
        { "gogo", KYMO_PT_SWITCHES_STACK }, /* Go's scheduler */
        { "swapcontext", KYMO_PT_SWITCHES_STACK },
        { "__swapcontext", KYMO_PT_SWITCHES_STACK },
        { "setcontext", KYMO_PT_SWITCHES_STACK },
        { "__setcontext", KYMO_PT_SWITCHES_STACK },
    };
    for (size_t i = 0; i < KYMO_COUNT(roles); i++)
        if (fnmatch(roles[i].pattern, name, 0) == 0)
            return roles[i].role;
    return KYMO_PT_ORDINARY;
}

static struct known *find_function(struct kymo_pt_file *file, struct kymo_buffer *name,
                                   bool is_named)
{
    const char *text = kymo_buffer_text(name);
    if (name->failed)
        return NULL;
    uint64_t key = kymo_hash_bytes(text, name->size);
    struct known *known = kymo_map_get(&file->functions, key);
    if (known)
        return known;
    known = malloc(sizeof(*known) + name->size + 1);
    if (!known || !kymo_map_put(&file->functions, key, known)) {
        free(known);
        return NULL;
    }
    known->function = (struct kymo_pt_function){
        .name = memcpy(known->name, text, name->size + 1),
        .identity = is_named ? (void *)known : file,
        .role = is_named ? role_of(text) : KYMO_PT_UNNAMED,
    };
    return known;
}

/* Returns the number of the place, or 0 when out of memory. */
static size_t add_place(struct kymo_pt_file *file, uint64_t address)
{
    KYMO_AUTO_BUFFER struct kymo_buffer name = { 0 };
    uint64_t start = 0;
    bool is_named = kymo_binary_symbol(file->binary, address, &name, &start);
    bool is_entry = is_named && start == address;
    /* Compilers move a function's rare paths to "NAME.cold" or "NAME.cold.1". */
    const uint8_t *cold = is_named ? memmem(name.data, name.size, ".cold", 5) : NULL;
    if (cold && (cold + 5 == name.data + name.size || cold[5] == '.')) {
        name.size = (size_t)(cold - name.data);
        is_entry = false;
    }
    if (!is_named)
        kymo_buffer_printf(&name, "%s+0x%" PRIx64, basename(file->binary->path), address);

    struct known *known = find_function(file, &name, is_named);
    if (!known)
        return 0;
    struct kymo_range range = kymo_binary_symbol_range(file->binary, address);
    struct kymo_pt_place place = { &known->function, is_entry,
                                   (uint16_t)KYMO_MIN(address - range.start, UINT16_MAX),
                                   (uint16_t)KYMO_MIN(range.end - address, UINT16_MAX) };
    bool is_kept = KYMO_ARRAY_PUSH(&file->places, place) &&
                   kymo_map_put_number(&file->place_numbers, address, file->places.count);
    return is_kept ? file->places.count : 0;
}

bool kymo_pt_file_place(struct kymo_pt_file *file, uint64_t address, struct kymo_pt_place *out)
{
    *out = (struct kymo_pt_place){ 0 };
    if (kymo_pt_file_descriptor(file) < 0) {
        file->was_missed = true;
        return true;
    }
    pthread_mutex_lock(&file->lock);
    size_t number = kymo_map_get_number(&file->place_numbers, address);
    number = number ? number : add_place(file, address);
    if (number)
        *out = file->places.items[number - 1];
    pthread_mutex_unlock(&file->lock);
    return number;
}
