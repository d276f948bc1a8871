// Walks a loop's tiles on the CPU, and feeds them to the generated blocks.

#include <stdlib.h>
#include <string.h>

#include "folds.h"
#include "tiling.h"

enum { STACK_BYTES = 80 * 1024, TINY_RECTANGLE = 64 };

extern const of_rectangles of_rectangles_baseline, of_rectangles_avx2, of_rectangles_avx512;
static const of_rectangles *const RECTANGLES[] = {
    &of_rectangles_baseline,
#ifdef __x86_64__
    &of_rectangles_avx2,
    &of_rectangles_avx512,
#endif
};

typedef struct {
    const of_loop *loop;
    const of_rectangles *rectangles;
    of_tiling tiling;
    char *partials;  // each task's accumulators, if groups are split
    uint64_t faults;
    int out_of_memory;
} job;

// One task, at one tile.
typedef struct {
    const job *job;
    char *memory;
    int64_t origin[OF_MAX_RANK], extents[OF_MAX_RANK];
    uint64_t faults;
} cursor;

typedef struct {
    int64_t start;
    const int64_t *strides;
} view;

static void place(cursor *at, int axis, int64_t origin) {
    at->origin[axis] = origin;
    at->extents[axis] = of_least(at->job->tiling.extents[axis], at->job->loop->sizes[axis] - origin);
}

// Goes to a tile, by its number among those along a set of axes.
static void seek(cursor *at, unsigned axes, int64_t number) {
    const of_tiling *tiling = &at->job->tiling;
    for (int axis = 0; axis < at->job->loop->rank; axis++) {
        if (!(axes >> axis & 1)) continue;
        place(at, axis, number ? number % tiling->counts[axis] * tiling->extents[axis] : 0);
        if (number) number /= tiling->counts[axis];
    }
}

static void advance(cursor *at, unsigned axes) {
    for (int axis = 0; axis < at->job->loop->rank; axis++) {
        if (!(axes >> axis & 1)) continue;
        const int64_t next = at->origin[axis] + at->extents[axis];
        place(at, axis, next < at->job->loop->sizes[axis] ? next : 0);
        if (at->origin[axis]) return;
    }
}

// Shrinks the tile to one element for each of its rows.
static void collapse(cursor *at) {
    for (int axis = 0; axis < at->job->loop->rank; axis++)
        if (at->job->loop->reduced >> axis & 1) at->origin[axis] = 0, at->extents[axis] = 1;
}

static int64_t unit(const of_role *role) { return role->is_index ? 1 : role->width; }

static view operand_view(const cursor *at, int k) {
    const of_loop *loop = at->job->loop;
    const of_role *role = &loop->nest->roles[k];
    int64_t start = loop->start[k], offset = 0;
    unsigned axes = ~0u;
    if (role->is_private && loop->together) {
        start = (intptr_t)at->memory +
                at->job->tiling.place[(k < loop->nest->loads ? role->source : k) - loop->nest->loads];
        axes = loop->reduced;
    }
    for (int axis = 0; axis < loop->rank; axis++)
        offset += axes >> axis & 1 ? at->origin[axis] * loop->strides[k][axis] : 0;
    return (view){start + offset * unit(role), loop->strides[k]};
}

static view accumulators(const cursor *at, int store) {
    const of_tiling *tiling = &at->job->tiling;
    return (view){(intptr_t)at->memory + tiling->place[store - at->job->loop->nest->loads],
                  tiling->row_strides};
}

// Copies a tile, or folds it if the role is a total's. A narrow one has one element in each row.
static void transfer(const cursor *at, view to, view from, const of_role *role, int narrow) {
    const int rank = at->job->loop->rank;
    const int64_t to_unit = role->fold ? 8 : role->width, from_unit = unit(role);
    // Rectangles that would be tiny run along the longest axis instead.
    int down = 1;
    int64_t index[OF_MAX_RANK];
    for (int axis = 1; axis < rank; axis++) {
        index[axis] = 0;
        if (at->extents[axis] > at->extents[down] && at->extents[0] * at->extents[1] < TINY_RECTANGLE)
            down = axis;
    }
    for (int axis = 0; axis < rank;) {
        const of_grid target = {to.start, to.strides[0], to.strides[down]},
                      source = {from.start, from.strides[0], from.strides[down]};
        (role->fold ? at->job->rectangles->fold : at->job->rectangles->copy)(
            &target, &source, at->extents[down], narrow ? 1 : at->extents[0], role);
        for (axis = 1; axis < rank; axis++) {
            if (axis == down) continue;
            const int64_t step = ++index[axis] < at->extents[axis] ? 1 : 1 - index[axis];
            to.start += step * to.strides[axis] * to_unit;
            from.start += step * from.strides[axis] * from_unit;
            if (step == 1) break;
            index[axis] = 0;
        }
    }
}

// The strides of a staged tile. Returns its elements.
static int64_t dense(const cursor *at, int64_t *strides) {
    int64_t elements = 1;
    for (int axis = 0; axis < at->job->loop->rank; axis++)
        strides[axis] = elements, elements *= at->extents[axis];
    return elements;
}

// What a staged tile was last filled from.
typedef struct {
    int64_t start, n, elements;
} contents;

static void stage(const cursor *at, const of_port *port, view tile, int64_t elements) {
    const of_loop *loop = at->job->loop;
    const of_role *role = &loop->nest->roles[port->operand];
    const view from = operand_view(at, port->operand);
    contents *held = (contents *)(at->memory + port->slot - OF_LINE);
    if (role->source < 0 && held->elements == elements && held->n == at->extents[0] &&
        held->start == from.start)
        return;
    *held = (contents){from.start, at->extents[0], elements};
    if (role->feeds & loop->wanted)
        transfer(at, tile, from, role, port->narrow);
    else
        memset((void *)(intptr_t)tile.start, 0,
               (size_t)((port->narrow ? at->extents[1] : elements) * role->width));
}

// A pass that has no block: each store is a load.
static void move_tile(cursor *at, const of_route *route) {
    const of_loop *loop = at->job->loop;
    int64_t strides[OF_MAX_RANK];
    const int64_t elements = dense(at, strides);
    for (const of_port *port = route->port + route->loads; port < route->port + route->ports; port++) {
        const of_role *role = &loop->nest->roles[port->operand];
        if (!(role->feeds & loop->wanted)) continue;
        const of_port *source = route->port;
        while (source->operand != role->source) source++;
        view from = operand_view(at, source->operand);
        if (!role->fold) {
            transfer(at, operand_view(at, port->operand), from, &loop->nest->roles[source->operand], 0);
            continue;
        }
        if (source->staged)
            stage(at, source, from = (view){(intptr_t)at->memory + source->slot, strides}, elements);
        transfer(at, accumulators(at, port->operand), from, role, 0);
    }
}

// The next rows that a pass will load, or those that it will store. Streamed results are not to be fetched.
static void give_hints(const cursor *at, const of_route *route, char **data, int64_t *down) {
    const of_loop *loop = at->job->loop;
    const of_tiling *tiling = &at->job->tiling;
    for (int k = route->ports; k < route->ports + route->hints; k++) {
        const int operand = route->port[k].operand, width = loop->nest->roles[operand].width;
        const int is_load = operand < loop->nest->loads, is_idle = !is_load && tiling->route[tiling->routes - 1].streams;
        const int64_t later = is_load ? tiling->rows * loop->length * width : 0;
        down[k] = is_idle ? 0 : loop->strides[operand][1] * width;
        data[k] = is_idle ? at->memory : (char *)(intptr_t)(operand_view(at, operand).start + later);
    }
}

// Stores that take turns in memory are written together, as if their tiles were the columns of one rectangle.
static void weave(const cursor *at, const of_port *port, view to) {
    const of_role *role = &at->job->loop->nest->roles[port->operand];
    const int64_t n = at->extents[0], apart = (port[1].slot - port->slot) / role->width;
    for (int64_t row = 0; row < at->extents[1]; row++)
        at->job->rectangles->copy(&(of_grid){to.start + row * to.strides[1] * role->width, 1, port->woven},
                                  &(of_grid){(intptr_t)at->memory + port->slot + row * n * role->width, apart, 1},
                                  n, port->woven, role);
}

static void run_tile(cursor *at, const of_route *route) {
    static const int64_t NARROW[OF_MAX_RANK] = {1, 1}, FOLDED[OF_MAX_RANK] = {1, 0};
    if (!route->block) return move_tile(at, route);
    const of_loop *loop = at->job->loop;
    int64_t strides[OF_MAX_RANK], down[2 * OF_MAX_OPERANDS];
    char *data[2 * OF_MAX_OPERANDS];
    const int64_t elements = dense(at, strides);
    for (int k = 0; k < route->ports; k++) {
        const of_port *port = &route->port[k];
        const int64_t *own = port->narrow ? NARROW : port->folded ? FOLDED : strides;
        const view tile = port->staged ? (view){(intptr_t)at->memory + port->slot, own} : operand_view(at, port->operand);
        if (port->staged && k < route->loads && !port->twin) stage(at, port, tile, elements);
        data[k] = (char *)(intptr_t)tile.start;
        down[k] = tile.strides[1] * loop->nest->roles[port->operand].width;
    }
    give_hints(at, route, data, down);
    at->faults |= route->block(data, down, route->flat ? 1 : at->extents[1], route->flat ? elements : at->extents[0],
                               route->streams);
    for (int k = route->loads; k < route->ports; k++) {
        const of_port *port = &route->port[k];
        const of_role *role = &loop->nest->roles[port->operand];
        if (!port->staged || !port->woven || !(role->feeds & loop->wanted)) continue;
        const view tile = {(intptr_t)data[k], port->narrow ? NARROW : strides};
        const view to = role->fold ? accumulators(at, port->operand) : operand_view(at, port->operand);
        if (port->folded)
            at->job->rectangles->fold(&(of_grid){to.start, 1, 0}, &(of_grid){tile.start, 1, 0}, 1, at->extents[0], role);
        else if (port->woven > 1)
            weave(at, port, to);
        else
            transfer(at, to, tile, role, port->narrow);
    }
}

// The next of a route's totals that needs accumulators, after `port`; null when there are no more.
static const of_port *next_total(const of_loop *loop, const of_route *route, const of_port *port) {
    for (port = port ? port + 1 : route->port + route->loads; port < route->port + route->ports; port++) {
        const of_role *role = &loop->nest->roles[port->operand];
        if (role->fold && port->staged && role->feeds & loop->wanted) return port;
    }
    return NULL;
}

static void start_totals(const cursor *at, const of_route *route) {
    for (const of_port *port = NULL; (port = next_total(at->job->loop, route, port));) {
        const of_role *role = &at->job->loop->nest->roles[port->operand];
        union {
            double real;
            int64_t whole;
        } *totals = (void *)(intptr_t)accumulators(at, port->operand).start, identity;
        if (role->is_real)
            identity.real = role->fold >= OF_MAX ? -__builtin_inf() : role->fold == OF_PRODUCT;
        else
            identity.whole = role->fold >= OF_MAX ? INT64_MIN : role->fold == OF_PRODUCT;
        for (int64_t k = 0; k < at->job->tiling.rows; k++) totals[k] = identity;
    }
}

static void finish_totals(cursor *at, const of_route *route) {
    for (const of_port *port = NULL; (port = next_total(at->job->loop, route, port));) {
        const of_role plain = {.width = at->job->loop->nest->roles[port->operand].width};
        view totals = accumulators(at, port->operand);
        if (plain.width == sizeof(float)) {
            float *rounded = (float *)(at->memory + port->slot);
            for (int64_t k = 0; k < at->job->tiling.rows; k++)
                rounded[k] = (float)((const double *)(intptr_t)totals.start)[k];
            totals.start = (intptr_t)rounded;
        }
        collapse(at);
        transfer(at, operand_view(at, port->operand), totals, &plain, 0);
    }
}

static void run_pieces(cursor *at, const of_route *route, int64_t first, int64_t end) {
    start_totals(at, route);
    seek(at, at->job->loop->reduced, first);
    for (; first < end; first++, advance(at, at->job->loop->reduced)) run_tile(at, route);
}

static void run_groups(cursor *at, int64_t task) {
    const of_tiling *tiling = &at->job->tiling;
    const unsigned kept = ~at->job->loop->reduced;
    const int64_t end = tiling->tasks == 1 ? tiling->groups : tiling->groups * (task + 1) / tiling->tasks;
    int64_t group = task ? tiling->groups * task / tiling->tasks : 0;
    for (seek(at, kept, group); group < end; group++, advance(at, kept))
        for (const of_route *route = tiling->route; route < tiling->route + tiling->routes; route++) {
            if (route->once || !tiling->totals_bytes) {
                if (route->once) collapse(at);
                run_tile(at, route);
            } else {
                run_pieces(at, route, 0, tiling->pieces);
                finish_totals(at, route);
            }
        }
}

static void run_segment(cursor *at, int64_t task) {
    const of_tiling *tiling = &at->job->tiling;
    const int64_t segment = task % tiling->segments;
    seek(at, ~at->job->loop->reduced, task / tiling->segments);
    run_pieces(at, tiling->route, tiling->pieces * segment / tiling->segments,
               tiling->pieces * (segment + 1) / tiling->segments);
    memcpy(at->job->partials + task * tiling->totals_bytes, at->memory, (size_t)tiling->totals_bytes);
}

// Adds up a group's segments, always in the same order.
static void join_segments(cursor *at, int64_t group) {
    const of_tiling *tiling = &at->job->tiling;
    seek(at, ~at->job->loop->reduced, group);
    start_totals(at, tiling->route);
    for (const of_port *port = NULL; (port = next_total(at->job->loop, tiling->route, port));) {
        of_role wide = at->job->loop->nest->roles[port->operand];
        wide.width = 8;
        const int64_t totals = accumulators(at, port->operand).start, stride = tiling->totals_bytes;
        const int64_t first =
            (intptr_t)at->job->partials + group * tiling->segments * stride + totals - (intptr_t)at->memory;
        at->job->rectangles->fold(&(of_grid){totals, 1, 0}, &(of_grid){first, 1, stride / 8},
                                  tiling->segments, tiling->rows, &wide);
    }
    finish_totals(at, tiling->route);
}

static void with_memory(job *work, void (*run)(cursor *, int64_t), int64_t number) {
    _Alignas(OF_LINE) char stack[STACK_BYTES];
    char *heap = work->tiling.bytes > STACK_BYTES ? malloc((size_t)work->tiling.bytes + OF_LINE) : NULL;
    if (!heap && work->tiling.bytes > STACK_BYTES)
        return __atomic_store_n(&work->out_of_memory, 1, __ATOMIC_RELAXED);
    cursor at;
    at.job = work, at.faults = 0;
    at.memory = heap ? heap + OF_LINE - (uintptr_t)heap % OF_LINE : stack;
    for (const of_route *route = work->tiling.route; route < work->tiling.route + work->tiling.routes; route++)
        for (const of_port *port = route->port; port < route->port + route->loads; port++)
            if (port->staged) ((contents *)(at.memory + port->slot - OF_LINE))->elements = -1;
    run(&at, number);
#ifdef __x86_64__
    if (work->tiling.route[work->tiling.routes - 1].streams) __builtin_ia32_sfence();
#endif
    free(heap);
    if (at.faults) __atomic_fetch_or(&work->faults, at.faults, __ATOMIC_RELAXED);
}

static void run_task(void *argument, size_t task) {
    job *work = argument;
    with_memory(work, work->tiling.segments > 1 ? run_segment : run_groups, (int64_t)task);
}

int of_run_on_cpu(of_call *call, of_loop *loop) {
    job work;
    work.loop = loop, work.rectangles = RECTANGLES[call->isa], work.faults = 0, work.out_of_memory = 0;
    const of_tiling *tiling = &work.tiling;
    if (!of_tile(&work.tiling, loop, call)) return 0;
    if (tiling->segments > 1)
        work.partials = (char *)(intptr_t)of_scratch(call, tiling->tasks, tiling->totals_bytes);
    if (call->failed) return 1;
    if (tiling->tasks == 1)
        run_task(&work, 0);
    else
        call->parallel(call, run_task, &work, (size_t)tiling->tasks);
    for (int64_t group = 0; tiling->segments > 1 && group < tiling->groups; group++)
        with_memory(&work, join_segments, group);

    uint64_t traps = 0;
    for (int k = loop->nest->loads; k < loop->operands && work.faults; k++)
        if (loop->nest->roles[k].feeds & loop->wanted) traps |= loop->nest->roles[k].traps & work.faults;
    if (traps)
        of_fail(call, loop->nest->errors[__builtin_ctzll(traps)].step, "%s",
                loop->nest->errors[__builtin_ctzll(traps)].message);
    if (work.out_of_memory) of_fail(call, 0, "out of memory");
    return 1;
}
