/* Standing in for a function that a framework's libraries call through their linkage tables. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "simulator.h"

void replace_calls(void *handle, chooser *choose, void *data)
{
    struct link_map *library;
    if (!handle || dlinfo(handle, RTLD_DI_LINKMAP, &library))
        return;
    address_t values[DT_NUM] = {0};
    for (const ElfW(Dyn) *entry = library->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag < DT_NUM)
            values[entry->d_tag] = entry->d_un.d_ptr;
    if (values[DT_JMPREL] < library->l_addr)
        return; /* this loader has left them as offsets */
    const ElfW(Rela) *calls = (void *)values[DT_JMPREL];
    const ElfW(Sym) *symbols = (void *)values[DT_SYMTAB];
    for (size_t i = 0; i < values[DT_PLTRELSZ] / sizeof *calls; i++) {
        const char *name =
            (char *)values[DT_STRTAB] + symbols[ELF64_R_SYM(calls[i].r_info)].st_name;
        void **slot = (void **)(library->l_addr + calls[i].r_offset);
        void *page = (void *)((address_t)slot & -(address_t)getpagesize());
        void *replacement = choose(handle, name, data);
        if (replacement && !mprotect(page, 1, PROT_READ | PROT_WRITE))
            *slot = replacement;
    }
}

typedef struct {
    const char *symbol;
    void *replacement, *original;
} one_call;

static void *if_named(void *library, const char *name, void *data)
{
    one_call *call = data;
    size_t length = strcspn(call->symbol, "*") + !strchr(call->symbol, '*');
    if (call->original || strncmp(name, call->symbol, length))
        return NULL;
    call->original = dlsym(library, name);
    return call->original ? call->replacement : NULL;
}

/* In JAX's plugin, and in each of its libraries of kernels. */
void replace_call_in_jax(const char *symbol, void *replacement)
{
    struct link_map *library;
    if (dlinfo(dlopen(NULL, RTLD_LAZY), RTLD_DI_LINKMAP, &library))
        return;
    for (; library; library = library->l_next)
        if (strstr(library->l_name, "/jax_plugins/") || strstr(library->l_name, "/jax_cuda"))
            replace_call(library->l_name, symbol, replacement);
}

void *replace_call(const char *library, const char *symbol, void *replacement)
{
    one_call call = {symbol, replacement, NULL};
    replace_calls(dlopen(library, RTLD_LAZY | RTLD_NOLOAD), if_named, &call);
    return call.original;
}
