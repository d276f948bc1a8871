// The little of the CUDA driver's API that the runtime uses. A test holds it against NVIDIA's header.
#pragma once

enum { CU_MAJOR = 75, CU_MINOR = 76 };

// Each returns 0 or an error. All are in CUDA 12.0, and may be called while a stream is being captured.
#define CU_FUNCTIONS(X)                                                                                   \
    X(cuInit, (unsigned flags))                                                                           \
    X(cuGetErrorName, (int error, const char **name))                                                     \
    X(cuStreamGetCtx, (void *stream, void **context))                                                     \
    X(cuCtxGetCurrent, (void **context))                                                                  \
    X(cuCtxPushCurrent_v2, (void *context))                                                               \
    X(cuCtxPopCurrent_v2, (void **context))                                                               \
    X(cuCtxGetDevice, (int *device))                                                                      \
    X(cuDeviceGetAttribute, (int *value, int attribute, int device))                                      \
    X(cuLibraryLoadData, (void **library, const void *image, void *jit_options, void **jit_values,        \
                          unsigned jit_count, void *options, void **values, unsigned count))              \
    X(cuLibraryGetKernel, (void **kernel, void *library, const char *name))                               \
    X(cuKernelGetFunction, (void **function, void *kernel))                                               \
    X(cuLibraryUnload, (void *library))                                                                   \
    X(cuLaunchKernel, (void *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, \
                       unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream,           \
                       void **parameters, void **extra))

typedef struct {
#define CU_DECLARE(name, parameters) int(*name) parameters;
    CU_FUNCTIONS(CU_DECLARE)
} cu_driver;
