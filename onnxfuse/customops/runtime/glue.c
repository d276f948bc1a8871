// Registers each kernel with onnxruntime as one exactly typed custom op for each provider.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"
#include "ort.h"

// Handing work to one of onnxruntime's threads, which spin between tasks, costs about this many additions.
enum { GRAIN = 100000 };

#define TRY(expression)                        \
    do {                                       \
        ort_status *const status = expression; \
        if (status) return status;             \
    } while (0)

typedef struct {
    ort_op op;
    const of_kernel *kernel;
    int isa, on_cuda;
} custom_op;

// One node of one session.
typedef struct {
    ort_api *api;
    const custom_op *op;
    void *allocator;
    char names[];  // of the original nodes: quoted, one to a line, in the order of the steps
} node;

typedef struct block {
    struct block *next;
    void *data;
} block;

typedef struct {
    of_call call;
    ort_api *api;
    void *allocator;
    block *reserved;
    void *context;
    ort_status *status;
} run;

static void note(run *state, ort_status *status) {
    if (status) state->status = status, state->call.failed = 1;
}

static void *allocate(of_call *call, size_t output, const int64_t *shape, size_t rank) {
    run *state = (run *)call;
    void *value, *data = NULL;
    note(state, ORT(state->api, KernelContext_GetOutput)(state->context, output, shape, rank, &value));
    if (!call->failed) note(state, ORT(state->api, GetTensorMutableData)(value, &data));
    return data;
}

// On a GPU the memory is tied to the run's stream, so it can be freed while kernels are still to use it.
static void *reserve(of_call *call, size_t bytes) {
    run *state = (run *)call;
    block *held = calloc(1, sizeof *held);
    if (!held) return of_fail(call, 0, "out of memory"), NULL;
    held->next = state->reserved;
    state->reserved = held;
    const void *memory;
    note(state, ORT(state->api, AllocatorGetInfo)(state->allocator, &memory));
    if (!call->failed)
        note(state,
             ORT(state->api, KernelContext_GetScratchBuffer)(state->context, memory, bytes, &held->data));
    if (!call->failed && !held->data) of_fail(call, 0, "out of memory");
    return held->data;
}

static void free_reserved(run *state) {
    for (block *held = state->reserved, *next; held; held = next) {
        next = held->next;
        if (held->data)
            ORT(state->api, ReleaseStatus)(ORT(state->api, AllocatorFree)(state->allocator, held->data));
        free(held);
    }
}

static void parallel(of_call *call, void (*task)(void *, size_t), void *argument, size_t count) {
    run *state = (run *)call;
    note(state, ORT(state->api, KernelContext_ParallelFor)(state->context, task, count, 0, argument));
}

static ort_status *blame(const node *self, const of_call *call) {
    const char *name = self->names;
    for (int step = 0; step < call->step && strchr(name, '\n'); step++) name = strchr(name, '\n') + 1;
    char message[1024];
    const size_t length = strcspn(name, "\n");
    snprintf(message, sizeof message, "node %.*s: %s", length < 800 ? (int)length : 800, name, call->message);
    return ORT(self->api, CreateStatus)(ORT_ERROR_INVALID_ARGUMENT, message);
}

static ort_status *compute(void *instance, void *context) {
    const node *self = instance;
    const of_kernel *kernel = self->op->kernel;
    of_tensor inputs[OF_MAX_INPUTS];
    for (size_t k = 0; k < kernel->inputs; k++) {
        const void *value;
        int type;
        TRY(ORT(self->api, KernelContext_GetInput)(context, k, &value));
        TRY(ORT(self->api, GetTensorElementTypeAndShapeDataReference)(value, &type, &inputs[k].shape,
                                                                      &inputs[k].rank));
        if (type != kernel->types[k])
            return ORT(self->api, CreateStatus)(ORT_ERROR_INVALID_ARGUMENT,
                                                "an input's type is not the kernel's");
        TRY(ORT(self->api, GetTensorData)(value, &inputs[k].data));
    }
    run state = {.api = self->api, .allocator = self->allocator, .context = context};
    state.call = (of_call){kernel,   inputs,         allocate,          reserve,
                           parallel, .grain = GRAIN, self->op->on_cuda, self->op->isa};
    if (state.call.on_cuda)
        TRY(ORT(self->api, KernelContext_GetGPUComputeStream)(context, &state.call.stream));
    const int failed = onnxfuse_run(&state.call);
    free_reserved(&state);
    if (!failed) return NULL;
    return state.status ? state.status : blame(self, &state.call);
}

static ort_status *create(const ort_op *op, ort_api *api, const void *info, void **instance) {
    const custom_op *own = (const custom_op *)op;
    of_call call = {.kernel = own->kernel};
    if (own->on_cuda && of_prepare_cuda(&call)) return ORT(api, CreateStatus)(ORT_ERROR_FAIL, call.message);
    size_t size = 0;
    TRY(ORT(api, KernelInfoGetAttribute_string)(info, "nodes", NULL, &size));
    node *self = malloc(sizeof *self + size);
    if (!self) return ORT(api, CreateStatus)(ORT_ERROR_FAIL, "out of memory");
    self->api = api;
    self->op = own;
    ort_status *status = ORT(api, KernelInfoGetAttribute_string)(info, "nodes", self->names, &size);
    if (!status) status = ORT(api, KernelInfoGetAllocator)(info, ORT_MEMORY_OF_PROVIDER, &self->allocator);
    if (status)
        free(self);
    else
        *instance = self;
    return status;
}

static const of_kernel *kernel_of(const ort_op *op) { return ((const custom_op *)op)->kernel; }
static const char *name(const ort_op *op) { return kernel_of(op)->name; }
static const char *provider(const ort_op *op) {
    return ((const custom_op *)op)->on_cuda ? "CUDAExecutionProvider" : "CPUExecutionProvider";
}
static size_t input_count(const ort_op *op) { return kernel_of(op)->inputs; }
static size_t output_count(const ort_op *op) { return kernel_of(op)->outputs; }
static int input_type(const ort_op *op, size_t k) { return kernel_of(op)->types[k]; }
static int output_type(const ort_op *op, size_t k) { return kernel_of(op)->types[input_count(op) + k]; }
static int required(const ort_op *op, size_t k) { return (void)op, (void)k, 0; }
static int input_memory(const ort_op *op, size_t k) {
    return ((const custom_op *)op)->on_cuda && kernel_of(op)->on_host >> k & 1 ? ORT_MEMORY_OF_HOST
                                                                               : ORT_MEMORY_OF_PROVIDER;
}
static void keep(int *inputs, int *outputs) { (void)inputs, (void)outputs; }
static void destroy(void *instance) {
    node *self = instance;
    ORT(self->api, ReleaseAllocator)(self->allocator);
    free(self);
}

// onnxruntime keeps pointers to the domain and its ops until it unloads the library.
typedef struct {
    ort_api *api;
    void *domain;
    custom_op ops[];
} registry;

static registry *shared;

static void release(registry *self) {
    if (self && self->domain) ORT(self->api, ReleaseCustomOpDomain)(self->domain);
    free(self);
}

__attribute__((destructor)) static void unload(void) { release(shared); }

static ort_status *fill(registry *self) {
    TRY(ORT(self->api, CreateCustomOpDomain)(of_domain, &self->domain));
    const int isa = onnxfuse_isa();
    for (size_t k = 0; of_kernels[k].name; k++) {
        const ort_op op = {
            .version = ORT_VERSION,
            .GetName = name,
            .GetExecutionProviderType = provider,
            .GetInputType = input_type,
            .GetInputTypeCount = input_count,
            .GetOutputType = output_type,
            .GetOutputTypeCount = output_count,
            .GetInputCharacteristic = required,
            .GetOutputCharacteristic = required,
            .GetInputMemoryType = input_memory,
            .CreateKernelV2 = create,
            .KernelComputeV2 = compute,
            .KernelDestroy = destroy,
            .GetMayInplace = of_kernels[k].in_place,
            .ReleaseMayInplace = keep,
        };
        for (int on_cuda = 0; on_cuda <= onnxfuse_has_cuda(); on_cuda++) {
            self->ops[2 * k + on_cuda] = (custom_op){op, &of_kernels[k], isa, on_cuda};
            TRY(ORT(self->api, CustomOpDomain_Add)(self->domain, &self->ops[2 * k + on_cuda].op));
        }
    }
    return NULL;
}

OF_EXPORT ort_status *RegisterCustomOps(void *options, const ort_api_base *base) {
    size_t count = 0;
    while (of_kernels[count].name) count++;
    if (!count) return NULL;

    ort_api *api = base->GetApi(ORT_VERSION);
    if (!api) {
        char message[128];
        snprintf(message, sizeof message,
                 "onnxfuse's libraries need onnxruntime 1.%d or newer; this is %.20s", ORT_VERSION,
                 base->GetVersionString());
        return ORT(base->GetApi(1), CreateStatus)(ORT_ERROR_FAIL, message);
    }
    registry *self = __atomic_load_n(&shared, __ATOMIC_ACQUIRE);
    if (!self) {
        registry *made = calloc(1, sizeof *made + 2 * count * sizeof *made->ops);
        if (!made) return ORT(api, CreateStatus)(ORT_ERROR_FAIL, "out of memory");
        made->api = api;
        ort_status *status = fill(made);
        if (!status &&
            __atomic_compare_exchange_n(&shared, &self, made, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
            self = made;
        else
            release(made);
        if (status) return status;
    }
    return ORT(api, AddCustomOpDomain)(options, self->domain);
}
