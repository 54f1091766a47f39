/* Standing in for a function that TensorFlow's libraries call through their linkage tables. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "simulator.h"

static void *replace_in(void *handle, const char *symbol, void *replacement)
{
    struct link_map *library;
    if (!handle || dlinfo(handle, RTLD_DI_LINKMAP, &library))
        return NULL;
    address_t values[DT_NUM] = {0};
    for (const ElfW(Dyn) *entry = library->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag < DT_NUM)
            values[entry->d_tag] = entry->d_un.d_ptr;
    if (values[DT_JMPREL] < library->l_addr)
        return NULL; /* this loader has left them as offsets */
    const ElfW(Rela) *calls = (void *)values[DT_JMPREL];
    const ElfW(Sym) *symbols = (void *)values[DT_SYMTAB];
    for (size_t i = 0; i < values[DT_PLTRELSZ] / sizeof *calls; i++) {
        const char *name =
            (char *)values[DT_STRTAB] + symbols[ELF64_R_SYM(calls[i].r_info)].st_name;
        if (strncmp(name, symbol, strcspn(symbol, "*") + !strchr(symbol, '*')))
            continue;
        void **slot = (void **)(library->l_addr + calls[i].r_offset);
        void *page = (void *)((address_t)slot & -(address_t)getpagesize());
        void *original = dlsym(handle, name);
        if (!original || mprotect(page, 1, PROT_READ | PROT_WRITE))
            return NULL;
        *slot = replacement;
        return original;
    }
    return NULL;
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
    return replace_in(dlopen(library, RTLD_LAZY | RTLD_NOLOAD), symbol, replacement);
}
