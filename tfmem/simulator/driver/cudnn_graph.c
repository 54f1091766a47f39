/* libcudnn: the graph API, through which convolutions and fused attention go.
 *
 * Each is offered one engine. A convolution's workspace is the card model's, and what TensorFlow
 * says of it is kept as JSON, [type, [attribute, kind, count, values], ...], for NVIDIA's cuDNN to
 * be asked later.
 */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cudnn.h"

enum { HEURISTICS = 4, VARIANT_PACK = 16 };
enum { HEURISTIC_RESULTS = 202, CONFIG_ENGINE = 300, CONFIG_WORKSPACE = 303, PLAN_CONFIG = 401 };
enum { PLAN_AS_TEXT = 405, PLAN_TEXT_SIZE = 24 };
enum { CONFIG_SHARED_MEMORY = 304, PLAN_WORKSPACE = 402, ENGINE_COUNT = 802, ENGINE_INDEX = 1301 };

typedef struct descriptor {
    int type;
    char *text;  /* its attributes */
    char *graph; /* the text of the operation graph that it serves */
    bool chosen; /* by heuristics, as in TensorFlow's own kernels; XLA names its engine */
    attention_part attention;
} descriptor;

const attention_part *part_of(const descriptor *kept) { return &kept->attention; }

static void (*listener)(const char *graph, bool compiled, int ordinal);

/* tfmem's own entry point. */
EXPORT void tfmemOnConvolution(void *function) { listener = function; }

EXPORT int cudnnBackendCreateDescriptor(int type, descriptor **made)
{
    *made = calloc(1, sizeof **made);
    if (!*made || asprintf(&(*made)->text, "%d", type) < 0)
        return OUT_OF_MEMORY;
    (*made)->type = type;
    (*made)->chosen = type == HEURISTICS;
    return OK;
}

EXPORT int cudnnBackendDestroyDescriptor(descriptor *kept)
{
    if (kept) {
        free(kept->text);
        free(kept->graph);
    }
    free(kept);
    return OK;
}

static void inherit(descriptor *heir, const descriptor *from)
{
    if (from->graph && !heir->graph)
        heir->graph = strdup(from->graph);
    heir->chosen |= from->chosen;
    if (from->attention.workspace)
        heir->attention.workspace = from->attention.workspace;
}

static void write_values(FILE *text, int kind, int64_t count, const void *values)
{
    if (kind == DESCRIPTOR) {
        for (int64_t i = 0; i < count; i++)
            fprintf(text, "%s[%s]", i ? "," : "[", ((descriptor *const *)values)[i]->text);
        fputc(']', text);
        return;
    }
    int width = kind == BOOLEAN || kind == CHAR ? 1 : kind == INT64 || kind == DOUBLE ? 8 : 4;
    fputc('"', text);
    for (int64_t i = 0; i < count * width; i++)
        fprintf(text, "%02x", ((const unsigned char *)values)[i]);
    fputc('"', text);
}

EXPORT int cudnnBackendSetAttribute(descriptor *kept, int attribute, int kind, int64_t count,
                                    const void *values)
{
    if (kept->type == VARIANT_PACK || kind == HANDLE || kind == POINTER || count < 1)
        return OK;
    if (kind == DESCRIPTOR)
        inherit(kept, *(descriptor *const *)values);
    if (attribute == PLAN_AS_TEXT && count == PLAN_TEXT_SIZE)
        kept->attention.workspace = strtoull(values, NULL, 10);
    note_for_attention(&kept->attention, attribute, count, values);
    char *longer;
    size_t length;
    FILE *text = open_memstream(&longer, &length);
    if (!text)
        return OUT_OF_MEMORY;
    fprintf(text, "%s,[%d,%d,%ld,", kept->text, attribute, kind, count);
    write_values(text, kind, count, values);
    fputc(']', text);
    fclose(text);
    free(kept->text);
    kept->text = longer;
    return OK;
}

EXPORT int cudnnBackendFinalize(descriptor *kept)
{
    if (kept->type == OPERATION_GRAPH && asprintf(&kept->graph, "[%s]", kept->text) < 0)
        return OUT_OF_MEMORY;
    return OK;
}

EXPORT int cudnnBackendExecute(void *handle UNUSED, descriptor *plan)
{
    if (listener && plan->graph)
        listener(plan->graph, !plan->chosen, current_ordinal());
    return OK;
}

EXPORT int cudnnBackendGetAttribute(descriptor *kept, int attribute, int kind UNUSED,
                                    int64_t wanted, int64_t *count, void *values)
{
    int64_t found = 1, number = 0;
    bool is_number = true, has_room = values && wanted > 0;
    switch (attribute) {
    case CONFIG_WORKSPACE:
    case PLAN_WORKSPACE:
        number = (int64_t)(model()->workspace_bytes + kept->attention.workspace);
        break;
    case CONFIG_SHARED_MEMORY: /* without which cuDNN's front end passes the engine over */
        is_number = false;
        if (has_room)
            *(int32_t *)values = 0;
        break;
    case PLAN_AS_TEXT: /* XLA saves a plan as it compiles, and needs its workspace back */
        is_number = false;
        found = PLAN_TEXT_SIZE;
        if (has_room)
            snprintf(values, (size_t)wanted, "%*zu", PLAN_TEXT_SIZE - 1, kept->attention.workspace);
        break;
    case ENGINE_COUNT:
        number = 1;
        break;
    case ENGINE_INDEX:
        break;
    case HEURISTIC_RESULTS: /* the caller made these descriptors */
    case CONFIG_ENGINE:
    case PLAN_CONFIG:
        is_number = false;
        if (has_room)
            inherit(*(descriptor **)values, kept);
        break;
    default: /* knobs and notes: the engine has none */
        found = 0;
    }
    if (count)
        *count = found;
    if (found && is_number && has_room)
        memcpy(values, &number, sizeof number);
    return OK;
}
