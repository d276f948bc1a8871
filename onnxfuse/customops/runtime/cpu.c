// Walks a loop's tiles on the CPU, and feeds them to the generated blocks.

#include <stdlib.h>
#include <string.h>

#include "folds.h"
#include "tiling.h"

enum { STACK_BYTES = 80 * 1024, TINY_RECTANGLE = 24, FEW_ROWS = 4 };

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

// Its strides are in elements of `unit` bytes.
typedef struct {
    int64_t start;
    const int64_t *strides;
    int64_t unit;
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

static view operand_view(const cursor *at, int k) {
    const of_loop *loop = at->job->loop;
    const of_role *role = &loop->nest->roles[k];
    int64_t start = loop->start[k], offset = 0;
    unsigned axes = ~0u;
    if (role->is_private && loop->together) {
        start = (intptr_t)at->memory +
                at->job->tiling.private[(k < loop->nest->loads ? role->source : k) - loop->nest->loads];
        axes = loop->reduced;
    }
    for (int axis = 0; axis < loop->rank; axis++)
        offset += axes >> axis & 1 ? at->origin[axis] * loop->strides[k][axis] : 0;
    const int64_t unit = role->is_index ? 1 : role->width;
    return (view){start + offset * unit, loop->strides[k], unit};
}

static view accumulators(const cursor *at, int store) {
    const of_tiling *tiling = &at->job->tiling;
    return (view){(intptr_t)at->memory + tiling->totals[store - at->job->loop->nest->loads],
                  tiling->row_strides, 8};
}

// Moves views to the tile's next place along some axes. After the last, it takes them back and returns 0.
static int step(const cursor *at, int64_t *index, unsigned axes, view *views, int count) {
    for (; axes; axes &= axes - 1) {
        const int axis = __builtin_ctz(axes);
        const int64_t places = ++index[axis] < at->extents[axis] ? 1 : 1 - index[axis];
        for (view *each = views; each < views + count; each++)
            each->start += places * each->strides[axis] * each->unit;
        if (places == 1) return 1;
        index[axis] = 0;
    }
    return 0;
}

// The axes after the first along which the tile has several elements. An `index` along them is set to 0.
static unsigned outer_axes(const cursor *at, int64_t *index) {
    unsigned axes = 0;
    for (int axis = 1; axis < at->job->loop->rank; axis++)
        if (at->extents[axis] > 1) index[axis] = 0, axes |= 1u << axis;
    return axes;
}

// The second axis of the rectangles that a tile is moved in, from among `axes`. A transposed tile needs the
// one along which its elements are neighbours. Rectangles that would be tiny take the longest instead.
static int choose_down(const cursor *at, unsigned axes, const int64_t *strides, int64_t n) {
    int down = axes ? __builtin_ctz(axes) : 1;
    const int is_tiny = n * at->extents[down] < TINY_RECTANGLE, is_across = n >= 8 && strides[0] > 1;
    for (; axes; axes &= axes - 1) {
        const int axis = __builtin_ctz(axes);
        if (is_across && strides[axis] == 1) return axis;
        if (is_tiny && at->extents[axis] > at->extents[down]) down = axis;
    }
    return down;
}

// The length of an axis, with those among `axes` that go on from it in both views. They are taken out.
static int64_t run_length(const cursor *at, const view *both, int first, unsigned *axes) {
    int64_t length = at->extents[first];
    *axes &= ~(1u << first);
    for (unsigned left = *axes; left; left &= left - 1) {
        const int axis = __builtin_ctz(left);
        if (both[0].strides[axis] == length * both[0].strides[first] &&
            both[1].strides[axis] == length * both[1].strides[first])
            length *= at->extents[axis], *axes &= ~(1u << axis);
    }
    return length;
}

// Copies a tile, or folds it if the role is a total's. It has one element along each `collapsed` axis.
static void transfer(const cursor *at, view to, view from, const of_role *role, unsigned collapsed) {
    int64_t index[OF_MAX_RANK];
    view both[] = {to, from};
    unsigned axes = outer_axes(at, index) & ~collapsed;
    const int64_t n = collapsed & ALONG ? 1 : run_length(at, both, 0, &axes);
    const int down = choose_down(at, axes, to.strides[0] > 1 ? to.strides : from.strides, n);
    const int64_t rows = axes ? run_length(at, both, down, &axes) : 1;
    of_rectangle shape = {{to.strides[0], to.strides[down]}, {from.strides[0], from.strides[down]}, rows, n};
    shape.is_far = is_far(at->job->loop);
    const of_mover move = at->job->rectangles->choose(&shape, role);
    do
        move((void *)(intptr_t)both[0].start, (const void *)(intptr_t)both[1].start, &shape);
    while (step(at, index, axes, both, 2));
}

// The tile in a port's slot. Its strides are written to `strides`, and then the number of its elements.
static view slot_view(const cursor *at, const of_port *port, int64_t *strides) {
    const of_loop *loop = at->job->loop;
    int64_t elements = 1;
    for (int axis = 0; axis < loop->rank; axis++) {
        const int is_collapsed = port->collapsed >> axis & 1;
        strides[axis] = is_collapsed ? 0 : elements;
        elements *= is_collapsed ? 1 : at->extents[axis];
    }
    strides[loop->rank] = elements;
    return (view){(intptr_t)at->memory + port->slot, strides, loop->nest->roles[port->operand].width};
}

// What a staged tile was last filled from.
typedef struct {
    int64_t start, n, elements;
} contents;

static void stage(const cursor *at, const of_port *port, view tile) {
    const of_loop *loop = at->job->loop;
    const of_role *role = &loop->nest->roles[port->operand];
    const view from = operand_view(at, port->operand);
    const int64_t elements = tile.strides[loop->rank];
    contents *held = (contents *)(at->memory + port->slot - OF_LINE);
    if (role->source < 0 && held->elements == elements && held->n == at->extents[0] &&
        held->start == from.start)
        return;
    *held = (contents){from.start, at->extents[0], elements};
    if (role->feeds & loop->wanted)
        transfer(at, tile, from, role, port->collapsed);
    else
        memset((void *)(intptr_t)tile.start, 0, (size_t)(elements * role->width));
}

// A pass that has no block: each store is a load.
static void move_tile(cursor *at, const of_route *route) {
    const of_loop *loop = at->job->loop;
    int64_t strides[OF_MAX_RANK + 1];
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
        if (source->staged) stage(at, source, from = slot_view(at, source, strides));
        transfer(at, accumulators(at, port->operand), from, role, 0);
    }
}

// The next group that a pass will load, or the one that it will store. Streamed results are not fetched.
static view hint(const cursor *at, const of_route *route, int k) {
    const of_loop *loop = at->job->loop;
    const of_tiling *tiling = &at->job->tiling;
    const int is_load = k < loop->nest->loads;
    if (!route->prefetches || (!is_load && streams(tiling))) return (view){0, loop->strides[k], 0};
    view rows = operand_view(at, k);
    if (is_load) rows.start += tiling->rows * (keeps_columns(loop) ? 1 : loop->length) * rows.unit;
    return rows;
}

static void run_tile(cursor *at, const of_route *route) {
    if (!route->block) return move_tile(at, route);
    const of_loop *loop = at->job->loop;
    const int count = route->ports + route->hints;
    const int64_t rows = route->flat ? 1 : at->extents[1];
    view views[2 * OF_MAX_OPERANDS];
    int64_t strides[OF_MAX_OPERANDS][OF_MAX_RANK + 1], down[2 * OF_MAX_OPERANDS], index[OF_MAX_RANK];
    for (int k = 0; k < count; k++) {
        const of_port *port = &route->port[k];
        views[k] = k >= route->ports ? hint(at, route, port->operand)
                   : port->staged    ? slot_view(at, port, strides[k])
                                     : operand_view(at, port->operand);
        if (k < route->loads && port->staged) stage(at, port, views[k]);
        down[k] = views[k].strides[1] * views[k].unit;
        if (route->way == OF_BACKWARDS) views[k].start += (rows - 1) * down[k], down[k] = -down[k];
    }
    int64_t n = at->extents[0];
    for (int axis = 1; axis < loop->rank && route->flat; axis++) n *= at->extents[axis];
    const unsigned deeper = route->flat ? 0 : outer_axes(at, index) & ~DOWN;
    do {
        char *data[2 * OF_MAX_OPERANDS];
        for (int k = 0; k < count; k++) data[k] = (char *)(intptr_t)views[k].start;
        at->faults |= route->block(data, down, rows, n, route->way);
    } while (step(at, index, deeper, views, count));
    for (int k = route->loads; k < route->ports; k++) {
        const of_port *port = &route->port[k];
        const of_role *role = &loop->nest->roles[port->operand];
        if (port->staged && role->feeds & loop->wanted)
            transfer(at, (role->fold ? accumulators : operand_view)(at, port->operand), views[k], role,
                     port->collapsed);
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
        } identity;
        if (role->is_real)
            identity.real = role->fold >= OF_MAX ? -__builtin_inf() : role->fold == OF_PRODUCT;
        else
            identity.whole = role->fold >= OF_MAX ? INT64_MIN : role->fold == OF_PRODUCT;
        at->job->rectangles->fill((int64_t *)(intptr_t)accumulators(at, port->operand).start, identity.whole,
                                  at->job->tiling.rows);
    }
}

static void finish_totals(cursor *at, const of_route *route) {
    for (const of_port *port = NULL; (port = next_total(at->job->loop, route, port));) {
        const of_role plain = {.width = at->job->loop->nest->roles[port->operand].width};
        view totals = accumulators(at, port->operand);
        if (plain.width == sizeof(float)) {
            float *rounded = (float *)(at->memory + port->slot);
            at->job->rectangles->round(rounded, (const double *)(intptr_t)totals.start, at->job->tiling.rows);
            totals.start = (intptr_t)rounded, totals.unit = sizeof(float);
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
        char *const totals = (char *)(intptr_t)accumulators(at, port->operand).start;
        const int64_t stride = tiling->totals_bytes;
        const char *const partials = at->job->partials + group * tiling->segments * stride;
        of_rectangle shape = {{1, 0}, {1, stride / 8}, tiling->segments, tiling->rows};
        at->job->rectangles->choose(&shape, &wide)(totals, partials + (totals - at->memory), &shape);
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
    for (const of_route *route = work->tiling.route; route < work->tiling.route + work->tiling.routes;
         route++)
        for (const of_port *port = route->port; port < route->port + route->loads; port++)
            if (port->staged) ((contents *)(at.memory + port->slot - OF_LINE))->elements = -1;
    run(&at, number);
#ifdef __x86_64__
    if (streams(&work->tiling)) __builtin_ia32_sfence();
#endif
    free(heap);
    if (at.faults) __atomic_fetch_or(&work->faults, at.faults, __ATOMIC_RELAXED);
}

static void run_task(void *argument, size_t task) {
    job *work = argument;
    with_memory(work, work->tiling.segments > 1 ? run_segment : run_groups, (int64_t)task);
}

// A few rows that one pass can take from where they lie. Planning their tiles would cost more than the work.
static int run_untiled(of_call *call, const of_loop *loop, uint64_t *faults) {
    const of_nest *nest = loop->nest;
    const of_block block = call->kernel->blocks[call->isa][nest->first];
    if (!block || nest->passes > 1 || !loop->together || loop->rank > 2 || loop->sizes[1] > FEW_ROWS ||
        loop->rows * nest->pass[0].work >= 2 * call->grain)
        return 0;
    char *data[OF_MAX_OPERANDS];
    int64_t down[OF_MAX_OPERANDS];
    for (int k = 0; k < loop->operands; k++) {
        const of_role *role = &nest->roles[k];
        const int is_dense = role->is_scalar || loop->strides[k][0] == 1 || loop->sizes[0] == 1;
        if (role->is_index || role->fold || !is_dense) return 0;
        data[k] = (char *)(intptr_t)loop->start[k], down[k] = loop->strides[k][1] * role->width;
    }
    *faults = block(data, down, loop->sizes[1], loop->sizes[0], OF_PLAINLY);
    return 1;
}

static int run_tiled(of_call *call, of_loop *loop, uint64_t *faults) {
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
    if (work.out_of_memory) of_fail(call, 0, "out of memory");
    *faults = work.faults;
    return 1;
}

int of_run_on_cpu(of_call *call, of_loop *loop) {
    uint64_t faults = 0, traps = 0;
    if (!run_untiled(call, loop, &faults) && !run_tiled(call, loop, &faults)) return 0;
    for (int k = loop->nest->loads; k < loop->operands && faults; k++)
        if (is_needed(loop, k)) traps |= loop->nest->roles[k].traps & faults;
    if (traps)
        of_fail(call, loop->nest->errors[__builtin_ctzll(traps)].step, "%s",
                loop->nest->errors[__builtin_ctzll(traps)].message);
    return 1;
}
