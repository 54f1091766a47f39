/* Spares the compilers work that cannot move a buffer, such as writing kernels that will never run.
 */
#include <string.h>

#include "simulator.h"

#define COMPILE_TO_PTX "_ZN3xla3gpu5nvptx12CompileToPtxB5cxx11*"
#define FINGERPRINT "_ZN3xla8emitters25GetComputationFingerprintB5cxx11*"
#define OPTIMISER "_ZN4mlir25makeOptimizingTransformerEjjPN4llvm13TargetMachineE"
#define CHECK_PASS "_ZN3xla15HloPassPipeline20RunInvariantCheckersIPNS_9HloModuleE*"

/* A std::string that is short enough to lie within itself. */
typedef struct {
    char *text;
    size_t length;
    char short_text[16];
} string;

/* absl::StatusOr<std::string> */
typedef struct {
    uintptr_t status;
    string value;
} result;

static string *short_string(string *made, const char *text)
{
    made->text = strcpy(made->short_text, text);
    made->length = strlen(text);
    return made;
}

/* XLA writes one kernel for each fingerprint, so with this it writes one for a whole program. */
static string *same_fingerprint(string *made) { return short_string(made, "any kernel"); }

static result *(*usual_compile)(result *, void *, void *, void *, void *, void *);

static result *compile(result *made, void *module, void *a, void *b, void *c, void *d)
{
    /* Abseil has written success as 0 and as 1, so the first module is compiled to see which. */
    static _Atomic uintptr_t success = UINTPTR_MAX;
    if (success > 1) {
        success = usual_compile(made, module, a, b, c, d)->status;
        return made;
    }
    made->status = success;
    short_string(&made->value, "// no code\n");
    return made;
}

static void *(*usual_optimiser)(void *, unsigned, unsigned, void *);

/* Many of TensorFlow's own kernels are compiled at their first use, with the code that calls them.
 */
static void *no_optimiser(void *made, unsigned level UNUSED, unsigned size, void *machine)
{
    return usual_optimiser(made, 0, size, machine);
}

static uintptr_t *(*usual_check)(uintptr_t *, void *, void *, void *, void *, void *);

/* XLA checks its own work after each pass. Only the first check is made, to see what success is. */
static uintptr_t *check_pass(uintptr_t *status, void *a, void *b, void *c, void *d, void *e)
{
    static _Atomic uintptr_t success = UINTPTR_MAX;
    if (success > 1)
        success = *usual_check(status, a, b, c, d, e);
    else
        *status = success;
    return status;
}

/* tfmem's own entry point. Where TensorFlow has no such call, it compiles as usual. */
EXPORT void tfmemSkipCodeGeneration(void)
{
    static const char *libraries[] = {FRAMEWORK, "libtensorflow_cc.so.2"};
    name_llvm_errors();
    for (size_t i = 0; i < sizeof libraries / sizeof *libraries; i++) {
        void *original = replace_call(libraries[i], COMPILE_TO_PTX, compile);
        usual_compile = original ? original : usual_compile;
        replace_call(libraries[i], FINGERPRINT, same_fingerprint);
        original = replace_call(libraries[i], OPTIMISER, no_optimiser);
        usual_optimiser = original ? original : usual_optimiser;
        original = replace_call(libraries[i], CHECK_PASS, check_pass);
        usual_check = original ? original : usual_check;
    }
}
