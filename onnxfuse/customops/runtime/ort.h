// The little of onnxruntime's C API that the glue uses. No wheel ships the real header; a test holds these
// declarations against it.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { ORT_VERSION = 24, ORT_ERROR_FAIL = 1, ORT_ERROR_INVALID_ARGUMENT = 2 };
enum { ORT_MEMORY_OF_HOST = -2, ORT_MEMORY_OF_PROVIDER = 0 };

typedef struct ort_status ort_status;
typedef struct ort_op ort_op;

// The API is an append-only table of functions: slot, result, name, parameters.
#define ORT_FUNCTIONS(X)                                                                                     \
    X(0, ort_status *, CreateStatus, (int code, const char *message))                                        \
    X(26, ort_status *, CreateCustomOpDomain, (const char *name, void **domain))                             \
    X(27, ort_status *, CustomOpDomain_Add, (void *domain, const ort_op *op))                                \
    X(28, ort_status *, AddCustomOpDomain, (void *options, void *domain))                                    \
    X(51, ort_status *, GetTensorMutableData, (void *value, void **data))                                    \
    X(76, ort_status *, AllocatorFree, (void *allocator, void *data))                                        \
    X(77, ort_status *, AllocatorGetInfo, (const void *allocator, const void **memory))                      \
    X(87, ort_status *, KernelInfoGetAttribute_string, (const void *info, const char *name, char *text,      \
                                                        size_t *size))                                       \
    X(90, ort_status *, KernelContext_GetInput, (const void *context, size_t index, const void **value))     \
    X(91, ort_status *, KernelContext_GetOutput, (void *context, size_t index, const int64_t *shape,         \
                                                  size_t rank, void **value))                                \
    X(93, void, ReleaseStatus, (ort_status *status))                                                         \
    X(101, void, ReleaseCustomOpDomain, (void *domain))                                                      \
    X(132, void, ReleaseAllocator, (void *allocator))                                                        \
    X(193, ort_status *, KernelContext_GetGPUComputeStream, (const void *context, void **stream))            \
    X(274, ort_status *, KernelContext_ParallelFor, (const void *context, void (*task)(void *, size_t),      \
                                                     size_t count, size_t batches, void *argument))          \
    X(277, ort_status *, KernelContext_GetScratchBuffer, (const void *context, const void *memory,           \
                                                          size_t bytes, void **data))                        \
    X(278, ort_status *, KernelInfoGetAllocator, (const void *info, int memory_type, void **allocator))      \
    X(378, ort_status *, GetTensorData, (const void *value, void **data))                                    \
    X(414, ort_status *, GetTensorElementTypeAndShapeDataReference, (const void *value, int *type,           \
                                                                     const int64_t **shape, size_t *rank))

typedef void (*const ort_api)(void);

#define ORT_DECLARE(slot, result, name, parameters) \
    enum { ort_slot_##name = slot };                \
    typedef result(*ort_type_##name) parameters;
ORT_FUNCTIONS(ORT_DECLARE)
#define ORT(api, name) ((ort_type_##name)(api)[ort_slot_##name])

typedef struct {
    ort_api *(*GetApi)(uint32_t version);
    const char *(*GetVersionString)(void);
} ort_api_base;

struct ort_op {
    uint32_t version;
    void *CreateKernel;
    const char *(*GetName)(const ort_op *op);
    const char *(*GetExecutionProviderType)(const ort_op *op);
    int (*GetInputType)(const ort_op *op, size_t index);
    size_t (*GetInputTypeCount)(const ort_op *op);
    int (*GetOutputType)(const ort_op *op, size_t index);
    size_t (*GetOutputTypeCount)(const ort_op *op);
    void *KernelCompute;
    void (*KernelDestroy)(void *kernel);
    int (*GetInputCharacteristic)(const ort_op *op, size_t index);
    int (*GetOutputCharacteristic)(const ort_op *op, size_t index);
    int (*GetInputMemoryType)(const ort_op *op, size_t index);
    void *GetVariadicInputMinArity, *GetVariadicInputHomogeneity;
    void *GetVariadicOutputMinArity, *GetVariadicOutputHomogeneity;
    ort_status *(*CreateKernelV2)(const ort_op *op, ort_api *api, const void *info, void **kernel);
    ort_status *(*KernelComputeV2)(void *kernel, void *context);
    void *InferOutputShapeFn, *GetStartVersion, *GetEndVersion;
    size_t (*GetMayInplace)(int **inputs, int **outputs);
    void (*ReleaseMayInplace)(int *inputs, int *outputs);
    void *GetAliasMap, *ReleaseAliasMap;
};
