// Plays onnxruntime to a library, so that all of the program can be built with a sanitiser: host LIBRARY LOADS
// Each load registers the library from several threads at once, and those share one node of its first op.

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ort.h"

enum { THREADS = 4, FLOAT = 1 };

typedef struct {
    int64_t shape[2];
    size_t rank;
    float *data;
} tensor;

typedef struct {
    tensor input, output;
} context;

typedef struct {
    const ort_op *first;
} domain;

static void *fine(void) { return NULL; }
static void *create_status(int code, const char *message) { return strdup(message); }
static void *create_domain(const char *name, domain **made) { return *made = calloc(1, sizeof **made), NULL; }
static void *add_op(domain *to, const ort_op *op) { return to->first = to->first ? to->first : op, NULL; }
static void *add_domain(const ort_op **options, domain *from) { return *options = from->first, NULL; }
static void *get_attribute(void *info, const char *name, char *text, size_t *size) {
    return text ? strcpy(text, "a") : NULL, *size = 2, NULL;
}
static void *get_input(context *run, size_t k, tensor **value) { return *value = &run->input, NULL; }
static void *get_output(context *run, size_t k, const int64_t *shape, size_t rank, tensor **value) {
    run->output.data = malloc(sizeof(float) * shape[0] * shape[1]);
    return *value = &run->output, NULL;
}
static void *get_data(tensor *value, float **data) { return *data = value->data, NULL; }
static void *get_shape(tensor *value, int *type, int64_t **shape, size_t *rank) {
    return *type = FLOAT, *shape = value->shape, *rank = value->rank, NULL;
}
static void *get_allocator(void *info, int memory, void **made) { return *made = malloc(1), NULL; }
static void *get_scratch(void *run, void *memory, size_t bytes, void **data) { return *data = malloc(bytes), NULL; }
static void *free_scratch(void *allocator, void *data) { return free(data), NULL; }

typedef struct {
    void (*task)(void *, size_t);
    void *argument;
    size_t first, count;
} share;

static void *every_other(void *argument) {
    const share *mine = argument;
    for (size_t k = mine->first; k < mine->count; k += 2) mine->task(mine->argument, k);
    return NULL;
}

static void *parallel_for(void *run, void (*task)(void *, size_t), size_t count, size_t batches, void *argument) {
    pthread_t helper;
    pthread_create(&helper, NULL, every_other, &(share){task, argument, 1, count});
    every_other(&(share){task, argument, 0, count});
    return pthread_join(helper, NULL), NULL;
}

static void *const api[] = {
    [ort_slot_CreateStatus] = create_status,
    [ort_slot_ReleaseStatus] = free,
    [ort_slot_CreateCustomOpDomain] = create_domain,
    [ort_slot_ReleaseCustomOpDomain] = free,
    [ort_slot_CustomOpDomain_Add] = add_op,
    [ort_slot_AddCustomOpDomain] = add_domain,
    [ort_slot_KernelInfoGetAttribute_string] = get_attribute,
    [ort_slot_KernelInfoGetAllocator] = get_allocator,
    [ort_slot_ReleaseAllocator] = free,
    [ort_slot_AllocatorGetInfo] = fine,
    [ort_slot_AllocatorFree] = free_scratch,
    [ort_slot_KernelContext_GetScratchBuffer] = get_scratch,
    [ort_slot_KernelContext_GetInput] = get_input,
    [ort_slot_KernelContext_GetOutput] = get_output,
    [ort_slot_KernelContext_ParallelFor] = parallel_for,
    [ort_slot_GetTensorData] = get_data,
    [ort_slot_GetTensorMutableData] = get_data,
    [ort_slot_GetTensorElementTypeAndShapeDataReference] = get_shape,
};
static ort_api *get_api(uint32_t version) { return (ort_api *)api; }

static ort_status *(*register_ops)(void *, const ort_api_base *);
static const ort_op *op;
static void *node;
static int load;

static void *registration(void *options) { return register_ops(options, &(ort_api_base){get_api}); }

// The first load runs rows that are shared among tasks, and one so long that it is split. A wrong rank fails.
static void *runs(void *unused) {
    static const tensor inputs[] = {{{3, 40}, 2}, {{1, 1}, 1}, {{300, 200}, 2}, {{1, 90000}, 2}};
    for (int k = 0; k < (load ? 2 : 4); k++) {
        context run = {inputs[k]};
        run.input.data = calloc(run.input.shape[0] * run.input.shape[1], sizeof(float));
        ort_status *status = op->KernelComputeV2(node, &run);
        if (run.input.rank == 2 ? status || run.output.data[7] != 1.0f / run.input.shape[1] : !status) abort();
        free(status), free(run.input.data), free(run.output.data);
    }
    return NULL;
}

int main(int count, char **arguments) {
    for (; load < atoi(arguments[2]); load++) {
        void *library = dlopen(arguments[1], RTLD_NOW);
        if (!library) return puts(dlerror());
        register_ops = dlsym(library, "RegisterCustomOps");
        pthread_t threads[THREADS];
        const ort_op *options[THREADS];
        for (int k = 0; k < THREADS; k++) pthread_create(&threads[k], NULL, registration, &options[k]);
        for (int k = 0; k < THREADS; k++) pthread_join(threads[k], NULL);
        op = options[load % THREADS];
        if (op->CreateKernelV2(op, (ort_api *)api, NULL, &node)) abort();
        for (int k = 0; k < THREADS; k++) pthread_create(&threads[k], NULL, runs, NULL);
        for (int k = 0; k < THREADS; k++) pthread_join(threads[k], NULL);
        op->KernelDestroy(node);
        dlclose(library);
    }
    return puts("done") < 0;
}
