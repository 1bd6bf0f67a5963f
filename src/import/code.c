#include "import/code.h"

#include "base/file.h"
#include "base/units.h"

#define KERNEL "[kernel.kallsyms]"
#define NAMES_SHOWN 3

struct kymo_error *kymo_import_code_init(struct kymo_import_code *code,
                                         const struct kymo_perf_file *file, const char *symfs)
{
    *code = (struct kymo_import_code){ .file = file };
    struct kymo_error *err =
        kymo_image_cache_create(&(struct kymo_image_options){ .root = symfs }, &code->cache);
    if (err)
        return err;
    code->vdso = kymo_binary_vdso(code->cache);
    code->mappings = kymo_mappings_create(code->cache, NULL);
    if (!code->mappings)
        return kymo_error_no_memory();
    if (!symfs)
        kymo_mappings_check_inodes(code->mappings);
    return NULL;
}

void kymo_import_code_deinit(struct kymo_import_code *code)
{
    kymo_mappings_destroy(code->mappings);
    if (code->vdso)
        kymo_binary_unref(code->vdso);
    kymo_image_cache_destroy(code->cache);
    kymo_missing_files_deinit(&code->missing);
}

static bool names_this_system(const struct utsname *theirs)
{
    struct utsname ours;
    return uname(&ours) == 0 && strcmp(ours.release, theirs->release) == 0 &&
           strcmp(ours.nodename, theirs->nodename) == 0;
}

static void apply_mmap(struct kymo_import_code *code, struct kymo_perf_record record)
{
    struct kymo_perf_mmap *mmap = &record.mmap;
    /* The kernel's "offset" is the address of the symbol that follows its name. */
    if (record.pid == -1 &&
        (strcmp(mmap->path, KERNEL "_text") == 0 || strcmp(mmap->path, KERNEL "_stext") == 0))
        code->kernel_text = mmap->offset;

    const struct kymo_build_id *id = kymo_perf_file_build_id(code->file, mmap->path);
    if (!id && code->vdso && mmap->start > UINT32_MAX && strcmp(mmap->path, "[vdso]") == 0 &&
        names_this_system(&code->file->system))
        id = &code->vdso->build_id;
    if (id && !kymo_cursor_left(&mmap->build_id))
        mmap->build_id = kymo_cursor_over(id->bytes, id->size);
    kymo_mappings_apply(code->mappings, &record);
}

void kymo_import_code_apply(struct kymo_import_code *code, const struct kymo_perf_record *record)
{
    if (record->type == PERF_RECORD_MMAP || record->type == PERF_RECORD_MMAP2)
        apply_mmap(code, *record);
    else if (record->type != PERF_RECORD_FORK || !(record->misc & KYMO_PERF_MISC_FORK_EXEC))
        kymo_mappings_apply(code->mappings, record);
}

static bool is_running_build(const struct kymo_perf_file *file)
{
    const struct kymo_build_id *id = kymo_perf_file_build_id(file, KERNEL);
    if (!id)
        return names_this_system(&file->system);
    KYMO_AUTO_BUFFER struct kymo_buffer notes = { 0 };
    kymo_error_destroy(kymo_file_read(AT_FDCWD, "/sys/kernel/notes", KYMO_MIB, &notes));
    return notes.size && memmem(notes.data, notes.size, id->bytes, id->size);
}

struct kymo_binary *kymo_import_code_kernel(struct kymo_import_code *code)
{
    if (!code->kernel_text || !is_running_build(code->file))
        return NULL;
    /* Each boot puts the kernel somewhere else. */
    struct kymo_binary *kernel = kymo_binary_kernel(code->cache);
    KYMO_AUTO_BUFFER struct kymo_buffer name = { 0 };
    uint64_t start = 0;
    bool begins_there = kymo_binary_symbol(kernel, code->kernel_text, &name, &start) &&
                        start == code->kernel_text &&
                        !kymo_binary_symbol(kernel, code->kernel_text - 1, &name, NULL);
    return begins_there ? kernel : NULL;
}

void kymo_missing_files_add(struct kymo_missing_files *missing, const char *path)
{
    uint64_t key = kymo_hash_bytes(path, strlen(path));
    if (kymo_map_get_number(&missing->seen, key) || !kymo_map_put_number(&missing->seen, key, 1))
        return;
    size_t before = missing->seen.count - 1;
    if (before <= NAMES_SHOWN)
        kymo_buffer_printf(&missing->names, "%s%s", before ? ", " : "",
                           before < NAMES_SHOWN ? path : "...");
}

void kymo_missing_files_deinit(struct kymo_missing_files *missing)
{
    kymo_map_deinit(&missing->seen);
    kymo_buffer_deinit(&missing->names);
}

void kymo_import_code_note_missing(struct kymo_import_code *code, const struct kymo_stack *stack)
{
    for (size_t i = 0; i < stack->depth; i++) {
        const struct kymo_stack_module *module = stack->frames[i]->module;
        if (module->kind == KYMO_BINARY_MISSING && module->path[0] == '/')
            kymo_missing_files_add(&code->missing, module->path);
    }
}
