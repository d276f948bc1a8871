// A kernel's plain C entry, and what its prologue calls: errors, scratch memory and strides.

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

const char *onnxfuse_domain(void) { return of_domain; }

int onnxfuse_has_cuda(void) { return of_kernels[0].cuda != NULL; }

const of_kernel *onnxfuse_find(const char *name) {
    for (const of_kernel *kernel = of_kernels; kernel->name; kernel++)
        if (strcmp(kernel->name, name) == 0) return kernel;
    return NULL;
}

int onnxfuse_run(of_call *call) {
    const of_kernel *kernel = call->kernel;
    if (call->on_cuda && !kernel->cuda) return of_fail(call, 0, "the library has no CUDA kernels");
    const int failed = call->on_cuda ? kernel->cuda->prologue(call) : kernel->prologue(call);
    while (call->scratch) {
        void *block = call->scratch;
        call->scratch = *(void **)block;
        free(block);
    }
    return failed;
}

int of_fail(of_call *call, int step, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(call->message, sizeof call->message, format, arguments);
    va_end(arguments);
    call->step = step;
    return call->failed = 1;
}

int of_wrong_rank(of_call *call, size_t input, size_t rank, int step) {
    const of_tensor *tensor = &call->inputs[input];
    // onnxruntime lets a one-element vector stand for a scalar.
    if (rank == 0 && tensor->rank == 1 && tensor->shape[0] == 1) return 0;
    return of_fail(call, step, "an input has %d axes, but the model declares %d", (int)tensor->rank,
                   (int)rank);
}

int64_t of_scratch(of_call *call, int64_t count, int64_t width) {
    // Past this size malloc may go to the system, whose fresh pages are slow. The caller's pool keeps its
    // own.
    enum { SMALL = 64 * 1024 };
    if (call->failed) return 0;
    if (count > INT64_MAX / 2 / width) return of_fail(call, 0, "out of memory"), 0;
    if (call->on_cuda || count * width > SMALL)
        return count ? (intptr_t)call->reserve(call, (size_t)(count * width)) : 0;
    // Each block starts with the address of the one before it.
    char *block = malloc((size_t)(count * width) + 2 * OF_LINE);
    if (!block) return of_fail(call, 0, "out of memory"), 0;
    *(void **)block = call->scratch;
    call->scratch = block;
    return (intptr_t)(block + 2 * OF_LINE - (uintptr_t)block % OF_LINE);
}

// From the innermost axis outwards, each new size is cut from a run of old axes that must be contiguous.
int64_t of_restride(int axis, int rank, int new_rank, const int64_t *facts) {
    const int64_t *sizes = facts, *strides = facts + rank, *new_sizes = facts + 2 * rank;
    for (int k = 0; k < rank; k++)
        if (!sizes[k]) return axis < 0;
    int64_t left = 1, stride = 0;
    for (int k = new_rank - 1; k >= 0; k--) {
        while (left != new_sizes[k] && left % new_sizes[k]) {
            if (sizes[--rank] == 1) continue;
            if (left == 1)
                stride = strides[rank];
            else if (strides[rank] != stride * left)
                return 0;
            left *= sizes[rank];
        }
        if (k == axis) return new_sizes[k] > 1 ? stride : 0;
        left /= new_sizes[k];
        stride *= new_sizes[k];
    }
    return 1;
}
