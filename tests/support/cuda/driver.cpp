// A stand-in for libcuda.so.1 with two GPUs. It finds each kernel by name among those compiled for the host,
// and refuses what the real driver's documentation says that it refuses.

#include <dlfcn.h>
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <map>
#include <mutex>
#include <vector>

void shim_launch(void (*entry)(void *), unsigned blocks, unsigned threads, void *argument);

enum { INVALID_VALUE = 1, NOT_INITIALIZED = 3, INVALID_CONTEXT = 201, NO_BINARY_FOR_GPU = 209 };
enum { NOT_FOUND = 500, LAUNCH_FAILED = 719 };

// A context and a stream are each the address of their GPU's number. Library and kernel are as below.
struct library {
    const char *image;
    size_t bytes;
    int architecture;
    bool is_ptx;
    std::map<void *, library *> kernels;
};
typedef std::pair<void *const, library *> kernel;

static int contexts[] = {0, 1};
static thread_local int *stack[8], depth;
static std::recursive_mutex lock;
static bool initialised;

// Device memory can be touched only during a copy or a launch, so the host's slips are faults.
static const size_t ARENA = 1ull << 36;
static char *arena, *unused;
static size_t blocks_in_use;
struct opened {
    std::lock_guard<std::recursive_mutex> held{lock};
    opened() { protect(PROT_READ | PROT_WRITE); }
    ~opened() { protect(PROT_NONE); }
    void protect(int how) { arena && mprotect(arena, ARENA, how); }
};

#pragma GCC visibility push(default)
extern "C" {

// What tests set and read. standin.py mirrors it.
struct {
    int architectures[2] = {90, 86};
    char failing[64];
    long loads, unloads, launches, copies, allocations;
    int last_device, last_architecture, last_was_ptx, last_grid, last_block;
    void *last_stream;
    char last_kernel[128];
} standin;

#define ENTER                                                         \
    std::lock_guard<std::recursive_mutex> held(lock);                 \
    if (!strcmp(standin.failing, __func__)) return LAUNCH_FAILED;     \
    if (!initialised) return NOT_INITIALIZED
#define IN_CONTEXT \
    ENTER;         \
    if (!depth) return INVALID_CONTEXT

int cuInit(unsigned flags) { return initialised = true, flags ? INVALID_VALUE : 0; }

int cuGetErrorName(int error, const char **name) {
    *name = error == LAUNCH_FAILED ? "CUDA_ERROR_LAUNCH_FAILED" : error == INVALID_CONTEXT ? "CUDA_ERROR_INVALID_CONTEXT" : NULL;
    return *name ? 0 : INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(int **context, int device) { ENTER; return *context = &contexts[device], 0; }
int cuCtxSetCurrent(int *context) { ENTER; return stack[0] = context, depth = context != NULL, 0; }
int cuCtxGetCurrent(int **context) { ENTER; return *context = depth ? stack[depth - 1] : NULL, 0; }
int cuCtxPushCurrent_v2(int *context) { ENTER; return stack[depth++] = context, 0; }
int cuCtxPopCurrent_v2(int **context) { IN_CONTEXT; return *context = stack[--depth], 0; }
int cuCtxGetDevice(int *device) { IN_CONTEXT; return *device = *stack[depth - 1], 0; }
int cuCtxSynchronize() { IN_CONTEXT; return 0; }
int cuStreamCreate(int **stream, unsigned) { IN_CONTEXT; return *stream = new int(*stack[depth - 1]), 0; }
int cuStreamDestroy_v2(int *stream) { ENTER; return delete stream, 0; }

int cuStreamGetCtx(int *stream, int **context) {
    ENTER;
    if (!stream && !depth) return INVALID_CONTEXT;
    return *context = stream ? &contexts[*stream] : stack[depth - 1], 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    ENTER;
    const int architecture = standin.architectures[device];
    *value = attribute == 75 ? architecture / 10 : architecture % 10;
    return attribute == 75 || attribute == 76 ? 0 : INVALID_VALUE;
}

int cuMemAlloc_v2(void **data, size_t bytes) {
    IN_CONTEXT;
    if (!arena) unused = arena = (char *)mmap(NULL, ARENA, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    standin.allocations++, blocks_in_use++;
    *data = unused, unused += (bytes + 255) / 256 * 256;
    return bytes ? 0 : INVALID_VALUE;
}

int cuMemFree_v2(void *) {
    IN_CONTEXT;
    if (!--blocks_in_use) madvise(unused = arena, ARENA, MADV_DONTNEED);
    return 0;
}

int cuMemcpy(void *to, const void *from, size_t bytes) {
    IN_CONTEXT;
    opened memory;
    return standin.copies++, memcpy(to, from, bytes), 0;
}

int cuLibraryLoadData(library **loaded, const char *image, void *, void **, unsigned, void *, void **, unsigned) {
    ENTER;
    const Elf64_Ehdr *elf = (const Elf64_Ehdr *)image;
    const char *target = strstr(image, ".target sm_");
    if (!memcmp(image, ELFMAG, SELFMAG) && elf->e_machine == EM_CUDA) {
        const int architecture = (elf->e_ident[EI_ABIVERSION] >= 8 ? elf->e_flags >> 8 : elf->e_flags) & 0xFF;
        *loaded = new library{image, elf->e_shoff, architecture, false, {}};
    } else if (target) {
        *loaded = new library{image, strlen(image), atoi(target + 11), true, {}};
    } else {
        return INVALID_VALUE;
    }
    return standin.loads++, 0;
}

int cuLibraryUnload(library *loaded) { return standin.unloads++, delete loaded, 0; }

int cuLibraryGetKernel(kernel **found, library *loaded, const char *name) {
    ENTER;
    void *entry = dlsym(RTLD_DEFAULT, name);
    if (!entry || !memmem(loaded->image, loaded->bytes, name, strlen(name))) return NOT_FOUND;
    return *found = &*loaded->kernels.emplace(entry, loaded).first, 0;
}

int cuKernelGetFunction(kernel **function, kernel *given) {
    IN_CONTEXT;
    const int has = standin.architectures[*stack[depth - 1]], needs = given->second->architecture;
    *function = given;
    return needs <= has && (given->second->is_ptx || needs / 10 == has / 10) ? 0 : NO_BINARY_FOR_GPU;
}

int cuLaunchKernel(kernel *given, unsigned grid, unsigned grid_y, unsigned grid_z, unsigned block, unsigned block_y,
                   unsigned block_z, unsigned shared, int *stream, void **parameters, void **extra) {
    IN_CONTEXT;
    if (!grid || grid > INT32_MAX || !block || block > 1024 || block % 32) return INVALID_VALUE;
    if (grid_y * grid_z * block_y * block_z != 1 || shared || extra) return INVALID_VALUE;
    if (stream && *stream != *stack[depth - 1]) return INVALID_CONTEXT;
    if (const int error = cuKernelGetFunction(&given, given)) return error;
    Dl_info symbol;
    dladdr(given->first, &symbol);
    snprintf(standin.last_kernel, sizeof standin.last_kernel, "%s", symbol.dli_sname);
    standin.launches++, standin.last_device = *stack[depth - 1], standin.last_stream = stream;
    standin.last_architecture = given->second->architecture, standin.last_was_ptx = given->second->is_ptx;
    standin.last_grid = grid, standin.last_block = block;
    opened memory;
    return shim_launch((void (*)(void *))given->first, grid, block, parameters[0]), 0;
}
}
