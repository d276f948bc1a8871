// A plugin execution provider that calls itself CUDAExecutionProvider. With it, CPU-only onnxruntime picks a
// library's CUDA kernels, copies their tensors and passes them a stream. It works on whichever driver is
// libcuda.so.1. onnxruntime's structs are a version and then function pointers, given here by their places.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "ort.h"

typedef struct {
    uint32_t version;
    void *slots[48];
    void *own;
} object;

enum { NVIDIA = 0x10DE, GPU = 1 };

static ort_api *api, *ep_api;
static void *driver, *context, *memory_info;

// Exported for tests.
__attribute__((visibility("default"))) void *provider_stream;

#define API(table, slot, ...) ((void *(*)())(table)[slot])(__VA_ARGS__)
#define CU(name, ...) (((int (*)())dlsym(driver, #name))(__VA_ARGS__) ? fputs(#name " failed\n", stderr), abort() : (void)0)
#define IN_CONTEXT(name, ...) (CU(cuCtxSetCurrent, context), CU(name, __VA_ARGS__))

static void *nothing(void) { return NULL; }
static int yes(void) { return 1; }
static const char *name(void) { return "CUDAExecutionProvider"; }
static const char *vendor(void) { return "onnxfuse's tests"; }
static uint32_t vendor_id(void) { return NVIDIA; }
static const char *version(void) { return "1.0.0"; }
static void *synchronise(void) { return IN_CONTEXT(cuCtxSynchronize, 0), NULL; }

static void *allocate(object *self, size_t bytes) {
    void *data = NULL;
    if (bytes) IN_CONTEXT(cuMemAlloc_v2, &data, bytes);
    return data;
}
static void release(object *self, void *data) {
    if (data) synchronise(), CU(cuMemFree_v2, data);
}
static void *info(void) { return memory_info; }
static object allocator = {ORT_VERSION, {allocate, release, info, allocate}};

static int can_copy(object *self, void *from, void *to) {
    enum { MemoryDevice_GetDeviceType = 9 };
    int (*type)(void *) = (int (*)(void *))ep_api[MemoryDevice_GetDeviceType];
    return type(from) == GPU || type(to) == GPU;
}
static void *copy(object *self, void **from, void **to, void **streams, size_t count) {
    enum { GetTensorSizeInBytes = 318 };
    for (size_t k = 0, bytes; k < count; k++) {
        void *source, *target;
        API(api, GetTensorSizeInBytes, from[k], &bytes);
        ORT(api, GetTensorData)(from[k], &source);
        ORT(api, GetTensorMutableData)(to[k], &target);
        if (bytes) synchronise(), CU(cuMemcpy, target, source, bytes);
    }
    return synchronise();
}
static object transfer = {ORT_VERSION, {nothing, can_copy, copy}};

static object notification = {ORT_VERSION, {nothing, nothing, synchronise, synchronise}};
static void *notify(object *self, object **made) { return *made = &notification, NULL; }
static void *handle(object *self) { return self->own; }
static void release_stream(object *self) { IN_CONTEXT(cuStreamDestroy_v2, self->own), free(self); }
static void *create_stream(object *self, void *device, void *options, object **made) {
    *made = malloc(sizeof **made);
    **made = (object){ORT_VERSION, {release_stream, handle, notify, synchronise, nothing}};
    IN_CONTEXT(cuStreamCreate, &(*made)->own, 0u);
    provider_stream = (*made)->own;
    return NULL;
}

// Takes each node that has a kernel registered under this provider's name.
static void *capability(object *self, void *graph, void *support) {
    enum { Graph_GetNumNodes = 344, Graph_GetNodes = 345, AddSingleNode = 3, LookUpKernel = 41 };
    size_t count;
    API(api, Graph_GetNumNodes, graph, &count);
    void **nodes = calloc(count + 1, sizeof *nodes), *status = API(api, Graph_GetNodes, graph, nodes, count);
    for (size_t k = 0; k < count && !status; k++) {
        void *kernel = NULL;
        status = API(ep_api, LookUpKernel, support, nodes[k], &kernel);
        if (kernel) status = API(ep_api, AddSingleNode, support, nodes[k]);
    }
    return free(nodes), status;
}
static object provider = {ORT_VERSION, {name, capability}};

static void *devices(object *self, void **hardware, size_t count, void **found, size_t room, size_t *number) {
    enum { CreateEpDevice = 0, EpDevice_AddAllocatorInfo = 5 };
    *number = 1;
    void *status = API(ep_api, CreateEpDevice, self, hardware[0], NULL, NULL, found);
    return status ? status : API(ep_api, EpDevice_AddAllocatorInfo, *found, memory_info);
}
static void *create_provider(object *self, void *a, void *b, size_t c, void *d, void *e, object **made) {
    return CU(cuCtxSetCurrent, context), *made = &provider, NULL;
}
static void *create_allocator(object *self, void *a, void *b, object **made) { return *made = &allocator, NULL; }
static void *create_transfer(object *self, object **made) { return *made = &transfer, NULL; }
static object factory = {
    ORT_VERSION,
    {name, vendor, devices, create_provider, nothing, vendor_id, version, NULL, create_allocator, nothing,
     create_transfer, yes, create_stream},
};

__attribute__((visibility("default"))) void *CreateEpFactories(const char *registered, const ort_api_base *base,
                                                               void *logger, object **made, size_t room, size_t *count) {
    enum { GetEpApi = 317, CreateMemoryInfo_V2 = 320 };
    api = base->GetApi(ORT_VERSION);
    ep_api = API(api, GetEpApi, 0);
    driver = dlopen("libcuda.so.1", RTLD_NOW);
    CU(cuInit, 0u);
    CU(cuDevicePrimaryCtxRetain, &context, 0);
    *made = &factory, *count = 1;
    return API(api, CreateMemoryInfo_V2, "Cuda", GPU, NVIDIA, 0, 0, (size_t)0, 0, &memory_info);
}

__attribute__((visibility("default"))) void *ReleaseEpFactory(object *self) { return NULL; }
