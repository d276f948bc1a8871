// Holds a nest against the real sizes, and plans its loops for either back end.

#include <string.h>

#include "kernel.h"

static int is_once(const of_nest *nest, int store) {
    for (int pass = 0; pass < nest->passes; pass++)
        if (nest->pass[pass].stores >> store & 1) return nest->pass[pass].once;
    return 0;
}

// A total has no stride along the axes that it reduces.
static unsigned reduced_axes(const of_nest *nest, const of_operand *total) {
    unsigned axes = 0;
    for (int axis = 0; axis < nest->rank; axis++)
        axes |= (unsigned)(total->shape[axis] != 1 && !total->strides[axis]) << axis;
    return axes;
}

// Whether the stores share one box and reduce the same axes, and each is read back just where it was written.
static int agrees(const of_nest *nest, const of_operand *operands) {
    const of_operand *stores = operands + nest->loads;
    const of_role *roles = nest->roles + nest->loads;
    const int64_t *shape = stores[0].shape;
    unsigned reduced = 0, totals = 0;
    for (int k = 0; k < nest->stores; k++) {
        if (roles[k].fold) {
            const unsigned axes = reduced_axes(nest, &stores[k]);
            if (totals++ && axes != reduced) return 0;
            reduced = axes;
        }
        const unsigned single = is_once(nest, k) ? reduced : 0;
        for (int axis = 0; axis < nest->rank; axis++)
            if (stores[k].shape[axis] != (single >> axis & 1 ? 1 : shape[axis])) return 0;
    }
    for (int k = 0; k < nest->loads; k++) {
        if (nest->roles[k].source < 0) continue;
        const of_operand *written = &operands[nest->roles[k].source];
        if (operands[k].start != written->start) return 0;
        for (int axis = 0; axis < nest->rank; axis++)
            if (shape[axis] != 1 && operands[k].strides[axis] != written->strides[axis]) return 0;
    }
    return 1;
}

// The first of the wanted stores has the shape of them all.
static void plan(of_loop *loop, const of_nest *nest, const of_operand *operands) {
    const int64_t *shape = operands[nest->loads + __builtin_ctz(loop->wanted)].shape;
    unsigned reduced = 0;
    for (int k = 0; k < loop->operands; k++) {
        const int needed = nest->roles[k].feeds & loop->wanted;
        loop->start[k] = needed ? operands[k].start : 0;
        if (needed && nest->roles[k].fold) reduced = reduced_axes(nest, &operands[k]);
    }
    int rank = 0;
    for (int axis = nest->rank - 1; axis >= 0; axis--) {
        if (shape[axis] == 1) continue;
        const unsigned is_reduced = reduced >> axis & 1;
        int contiguous = rank && (loop->reduced >> (rank - 1) & 1) == is_reduced;
        for (int k = 0; k < loop->operands; k++) {
            const of_role *role = &nest->roles[k];
            const int64_t stride = role->feeds & loop->wanted && !(role->is_private && loop->together)
                                       ? operands[k].strides[axis]
                                       : 0;
            loop->strides[k][rank] = stride;
            contiguous = contiguous && stride == loop->strides[k][rank - 1] * loop->sizes[rank - 1];
        }
        if (contiguous) {
            loop->sizes[rank - 1] *= shape[axis];
        } else {
            loop->reduced |= is_reduced << rank;
            loop->sizes[rank++] = shape[axis];
        }
        *(is_reduced ? &loop->length : &loop->rows) *= shape[axis];
    }
    for (loop->rank = rank < 2 ? 2 : rank; rank < 2; rank++) {
        loop->sizes[rank] = 1;
        for (int k = 0; k < loop->operands; k++) loop->strides[k][rank] = 0;
    }
}

static int run(of_call *call, const of_nest *nest, const of_operand *operands, unsigned wanted,
               int together) {
    of_loop loop;
    loop.nest = nest, loop.operands = nest->loads + nest->stores;
    loop.wanted = wanted, loop.together = together, loop.reduced = 0, loop.rows = loop.length = 1;
    plan(&loop, nest, operands);
    return call->failed || !loop.rows || (call->on_cuda ? of_run_on_cuda : of_run_on_cpu)(call, &loop);
}

static void find_memory(of_call *call, const of_nest *nest, of_operand *operands) {
    for (int store = nest->loads; store < nest->loads + nest->stores; store++) {
        if (!nest->roles[store].is_private) continue;
        int64_t count = 1;
        for (int axis = 0; axis < nest->rank; axis++)
            if (operands[store].strides[axis]) count *= operands[store].shape[axis];
        operands[store].start = of_scratch(call, count, nest->roles[store].width);
        for (int k = 0; k < nest->loads; k++)
            if (nest->roles[k].source == store) operands[k].start += operands[store].start;
    }
}

void of_run(of_call *call, const of_nest *nest, of_operand *operands) {
    const int agreed = nest->stores == 1 || agrees(nest, operands);
    if (agreed && run(call, nest, operands, (1u << nest->stores) - 1, 1)) return;
    find_memory(call, nest, operands);
    for (int pass = 0; pass < nest->passes; pass++)
        for (unsigned left = nest->pass[pass].stores, wanted; left; left -= wanted)
            run(call, nest, operands, wanted = agreed ? left : left & -left, 0);
}

static void rotate(int64_t *values, int from, int to) {
    const int64_t moved = values[from];
    for (; from > to; from--) values[from] = values[from - 1];
    values[to] = moved;
}

void of_move_axis(of_loop *loop, int from, int to) {
    rotate(loop->sizes, from, to);
    for (int k = 0; k < loop->operands; k++) rotate(loop->strides[k], from, to);
    const unsigned passed = (1u << from) - (1u << to), bits = loop->reduced;
    loop->reduced = (bits & ~(passed | 1u << from)) | (bits & passed) << 1 | (bits >> from & 1) << to;
}

int of_across(const of_loop *loop, int operand) {
    const int64_t *strides = loop->strides[operand];
    if (loop->nest->roles[operand].is_index || (strides[0] >= -1 && strides[0] <= 1)) return 0;
    for (int axis = 1; axis < loop->rank; axis++)
        if (strides[axis] == 1) return axis;
    return 0;
}
