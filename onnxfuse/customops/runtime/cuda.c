// Runs a planned nest on a GPU: chooses among device.cuh's loops, and writes out their parameter.

#include "kernel.h"

enum { PACKS, ELEMENTS, ELEMENTS64, VARIANTS };
enum {
    THREADS = 128,   // as in device.cuh
    SHORT_ROW = 32,  // in packs; in shorter rows, too many would run over a row's end
    PARAMETER_BYTES = 4096,
};

static int64_t stride(const of_loop *loop, int axis, int operand) {
    return axis < loop->rank ? loop->strides[axis][operand] / loop->nest->roles[operand].width : 0;
}

static int fits_32_bits(const of_loop *loop) {
    for (int k = 0; k < loop->operands; k++) {
        int64_t reach = 0;
        for (int axis = 0; axis < loop->rank; axis++) reach += __builtin_llabs(stride(loop, axis, k)) * (loop->sizes[axis] - 1);
        if (reach > INT32_MAX) return 0;
    }
    return loop->total <= INT32_MAX;
}

// Whether the operands lie as the loop over packs takes them to.
static int fits_packs(const of_loop *loop, int lanes) {
    for (int k = 0; k < loop->operands; k++) {
        const of_role *role = &loop->nest->roles[k];
        if (!loop->data[k] || (role->uniform && loop->strides[0][k])) return 0;
        if (role->dense && (of_period(loop, k) || (uintptr_t)loop->data[k] % (lanes * role->width))) return 0;
    }
    return loop->rank == 1 || loop->sizes[0] % lanes == 0 || loop->sizes[0] >= SHORT_ROW * lanes;
}

// Writes an of_axis: floor(2**bits * (2**shift - size) / size) + 1 is the magic number.
static uint64_t *write_axis(uint64_t *word, uint64_t size, int bits) {
    const int shift = size > 1 ? 64 - __builtin_clzll(size - 1) : 0;
    *word++ = size;
    *word++ = (uint64_t)((((unsigned __int128)((1ull << shift) - size)) << bits) / size) + 1;
    *word++ = shift;
    return word;
}

void of_run_on_cuda(of_call *call, const of_loop *loop) {
    const of_nest *nest = loop->nest;
    int widest = 1;
    for (int k = 0; k < loop->operands; k++)
        if (nest->roles[k].width > widest) widest = nest->roles[k].width;
    const int lanes = 16 / widest;
    const int variant = !fits_32_bits(loop) ? ELEMENTS64 : fits_packs(loop, lanes) ? PACKS : ELEMENTS;

    // device.cuh's of_plan.
    uint64_t plan[PARAMETER_BYTES / 8], *word = plan;
    const int axes = nest->rank ? nest->rank : 1;
    *word++ = loop->total;
    *word++ = loop->rank;
    for (int axis = 0; axis < axes; axis++)
        word = write_axis(word, axis < loop->rank ? loop->sizes[axis] : 1, variant == ELEMENTS64 ? 64 : 32);
    for (int k = 0; k < loop->operands; k++) *word++ = (uintptr_t)loop->data[k];
    for (int axis = 0; axis < axes; axis++)
        for (int k = 0; k < loop->operands; k++) *word++ = stride(loop, axis, k);

    const int64_t each = THREADS * nest->depth * (variant == PACKS ? lanes : 2);
    of_launch(call, VARIANTS * nest->number + variant, (loop->total - 1) / each + 1, THREADS, plan);
}
