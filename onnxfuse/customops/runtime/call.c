// A kernel's plain C entry, and what its prologue calls: errors, scratch memory, and the plan of a nest.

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
    return of_fail(call, step, "an input has %d axes, but the model declares %d", (int)tensor->rank, (int)rank);
}

// Each block starts with the address of the one before it.
void *of_scratch(of_call *call, int64_t count, int64_t width) {
    enum { LINE = 64 };
    char *block = malloc((size_t)(count * width) + 2 * LINE);
    if (!block) return of_fail(call, 0, "out of memory"), NULL;
    *(void **)block = call->scratch;
    call->scratch = block;
    return block + 2 * LINE - (uintptr_t)block % LINE;
}

// Plans the pass that writes the stores in the bit set `wanted`, which all have this shape.
static void plan(of_loop *loop, const of_nest *nest, const of_operand *operands, const int64_t *shape,
                 unsigned wanted) {
    loop->nest = nest;
    loop->operands = nest->loads + nest->stores;
    for (int k = 0; k < loop->operands; k++) {
        const unsigned stores = k < nest->loads ? nest->roles[k].feeds : 1u << (k - nest->loads);
        loop->data[k] = stores & wanted ? operands[k].data : NULL;
    }
    int rank = 0;
    int64_t total = 1;
    for (int axis = nest->rank - 1; axis >= 0; axis--) {
        if (shape[axis] == 1) continue;
        int contiguous = rank > 0;
        for (int k = 0; k < loop->operands; k++) {
            const int64_t elements = !loop->data[k] ? 0 : k < nest->loads ? operands[k].axes[axis] : total;
            loop->strides[rank][k] = elements * nest->roles[k].width;
            if (contiguous)
                contiguous = loop->strides[rank][k] == loop->strides[rank - 1][k] * loop->sizes[rank - 1];
        }
        if (contiguous)
            loop->sizes[rank - 1] *= shape[axis];
        else
            loop->sizes[rank++] = shape[axis];
        total *= shape[axis];
    }
    loop->total = total;
    loop->rank = rank ? rank : 1;
    for (; rank < 2; rank++) {
        loop->sizes[rank] = 1;
        for (int k = 0; k < loop->operands; k++) loop->strides[rank][k] = nest->roles[k].width;
    }
}

int64_t of_period(const of_loop *loop, int operand) {
    int64_t elements = 1, period = 1;
    int dense = loop->data[operand] != NULL;
    for (int axis = 0; axis < loop->rank; axis++) {
        dense &= loop->strides[axis][operand] == elements * loop->nest->roles[operand].width;
        elements *= loop->sizes[axis];
        if (loop->strides[axis][operand]) period = elements;
    }
    return dense ? 0 : period;
}

void of_run(of_call *call, const of_nest *nest, const of_operand *operands) {
    const of_operand *stores = operands + nest->loads;
    unsigned left = (1u << nest->stores) - 1;
    while (left && !call->failed) {
        const int64_t *shape = stores[__builtin_ctz(left)].axes;
        unsigned wanted = 0;
        uint64_t traps = 0;
        int empty = 0;
        for (int axis = 0; axis < nest->rank; axis++) empty |= shape[axis] == 0;
        for (int k = 0; k < nest->stores; k++)
            if (stores[k].axes == shape || !memcmp(stores[k].axes, shape, nest->rank * sizeof *shape)) {
                wanted |= 1u << k;
                traps |= nest->roles[nest->loads + k].traps;
            }
        left &= ~wanted;
        if (empty) continue;

        of_loop loop;
        plan(&loop, nest, operands, shape, wanted);
        if (call->on_cuda) {
            of_run_on_cuda(call, &loop);
            continue;
        }
        const uint64_t faults = of_run_on_cpu(call, &loop) & traps;
        if (faults) of_fail(call, __builtin_ctzll(faults), "%s", nest->errors[__builtin_ctzll(faults)]);
    }
}
