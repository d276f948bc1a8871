// Opens the CUDA driver, loads a kernel's code on each GPU that it meets, and launches it.

#include "driver.h"

#include <stdlib.h>

#include "kernel.h"

#ifdef _WIN32
#include <windows.h>
#define open_driver() ((void *)LoadLibraryExA("nvcuda.dll", NULL, LOAD_LIBRARY_SEARCH_SYSTEM32))
#define find(library, name) ((void *)GetProcAddress(library, name))
#else
#include <dlfcn.h>
#define open_driver() dlopen("libcuda.so.1", RTLD_NOW)
#define find dlsym
#endif

// A kernel's code on one GPU. Its handles serve any context there.
struct of_module {
    of_module *next;
    int device;
    void *library, *entries[];
};

static cu_driver *cu;

static int failed(of_call *call, int error, const char *function) {
    const char *name = NULL;
    if (!error || call->failed) return error;
    return of_fail(call, 0, "%s failed: %s", function,
                   cu->cuGetErrorName(error, &name) ? "unknown error" : name);
}
#define FAILS(function, ...) failed(call, cu->function(__VA_ARGS__), #function)

static int connect_driver(of_call *call) {
    if (__atomic_load_n(&cu, __ATOMIC_ACQUIRE)) return 0;
    void *library = open_driver();
    if (!library) return of_fail(call, 0, "the CUDA driver cannot be loaded");
    cu_driver found, *copy, *none = NULL;
#define CU_FIND(name, parameters)                                \
    if (!(found.name = (int(*) parameters)find(library, #name))) \
        return of_fail(call, 0, "the driver is older than CUDA 12");
    CU_FUNCTIONS(CU_FIND)
    const int error = found.cuInit(0);
    if (error) return of_fail(call, 0, "cuInit failed with error %d", error);
    if (!(copy = malloc(sizeof found))) return of_fail(call, 0, "out of memory");
    *copy = found;
    if (!__atomic_compare_exchange_n(&cu, &none, copy, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) free(copy);
    return 0;
}

// A cubin serves its own major version from its minor on. The driver compiles PTX for anything later.
static const of_image *image_for(const of_cuda *code, int major, int minor) {
    for (const of_image *image = code->images; image->data; image++)
        if (image->architecture <= 10 * major + minor && (image->is_ptx || image->architecture / 10 == major))
            return image;
    return NULL;
}

static int load(of_call *call, const of_cuda *code, of_module *module) {
    int major, minor;
    if (FAILS(cuDeviceGetAttribute, &major, CU_MAJOR, module->device) ||
        FAILS(cuDeviceGetAttribute, &minor, CU_MINOR, module->device))
        return 1;
    const of_image *image = image_for(code, major, minor);
    if (!image)
        return of_fail(call, 0, "no code for this GPU; run `onnxfuse build --device cuda --cuda-arch %d%d`",
                       major, minor);
    if (FAILS(cuLibraryLoadData, &module->library, image->data, NULL, NULL, 0, NULL, NULL, 0)) return 1;
    for (size_t k = 0; k < code->count; k++) {
        void *function;  // asking for it loads the code now, rather than in some later run
        if (FAILS(cuLibraryGetKernel, &module->entries[k], module->library, code->entries[k]) ||
            FAILS(cuKernelGetFunction, &function, module->entries[k]))
            return FAILS(cuLibraryUnload, module->library), 1;
    }
    return 0;
}

// The kernel's module on the current context's GPU. If two threads load it at once, both copies stay listed.
static const of_module *current_module(of_call *call) {
    of_cuda *code = call->kernel->cuda;
    int device;
    if (FAILS(cuCtxGetDevice, &device)) return NULL;
    for (of_module *module = __atomic_load_n(&code->loaded, __ATOMIC_ACQUIRE); module; module = module->next)
        if (module->device == device) return module;

    of_module *module = calloc(1, sizeof *module + code->count * sizeof *module->entries);
    if (!module) return of_fail(call, 0, "out of memory"), NULL;
    module->device = device;
    if (load(call, code, module)) return free(module), NULL;
    while (!__atomic_compare_exchange_n(&code->loaded, &module->next, module, 0, __ATOMIC_ACQ_REL,
                                        __ATOMIC_ACQUIRE)) {
    }
    return module;
}

int of_prepare_cuda(of_call *call) {
    void *context;
    if (!connect_driver(call) && !FAILS(cuCtxGetCurrent, &context) && context) current_module(call);
    return call->failed;
}

void of_launch(of_call *call, int entry, int blocks, int threads, void *parameter) {
    // The thread's own context may be another GPU's, or none. cuStreamGetDevice would end a graph capture.
    void *context;
    if (connect_driver(call) || FAILS(cuStreamGetCtx, call->stream, &context) ||
        FAILS(cuCtxPushCurrent_v2, context))
        return;
    const of_module *module = current_module(call);
    if (module)
        FAILS(cuLaunchKernel, module->entries[entry], blocks, 1, 1, threads, 1, 1, 0, call->stream,
              &parameter, NULL);
    FAILS(cuCtxPopCurrent_v2, &context);
}

// If the process is ending, the driver may have shut down. It then refuses, and nothing is lost.
__attribute__((destructor)) static void unload(void) {
    for (const of_kernel *kernel = of_kernels; kernel->name; kernel++)
        for (of_module *module = kernel->cuda ? kernel->cuda->loaded : NULL, *next; module; module = next) {
            next = module->next;
            cu->cuLibraryUnload(module->library);
            free(module);
        }
    free(cu);
}
