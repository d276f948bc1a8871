// What one core can do at best, for floors.py: move bytes, or compute.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "isa.h"
#include "kernel.h"

typedef float vector __attribute__((vector_size(OF_REGISTER)));

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

// Reads and writes these bytes side by side, again and again for `seconds`. Returns the mean time of a turn.
OF_EXPORT double move(int64_t read, int64_t written, int streams, double seconds) {
    enum { STRIDE = 8 };
    const int64_t loads = read / sizeof(vector), stores = written / sizeof(vector);
    const int64_t steps = (loads > stores ? loads : stores) / STRIDE + 1;
    vector *from = aligned_alloc(4096, (loads + STRIDE) * sizeof(vector)), total = {0};
    vector *to = aligned_alloc(4096, (stores + STRIDE) * sizeof(vector));
    memset(from, 1, (loads + STRIDE) * sizeof(vector)), memset(to, 1, (stores + STRIDE) * sizeof(vector));
    const uint64_t load_pace = (loads << 20) / steps, store_pace = (stores << 20) / steps;
    const double start = now();
    int turns = 0;
    for (; now() - start < seconds; turns++)
        for (uint64_t step = 1, loaded = 0, stored = 0; step <= steps; step++) {
            for (; loaded < step * load_pace >> 20; loaded += STRIDE) {
                const vector *x = from + loaded;
                total += ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
            }
            for (; stored < step * store_pace >> 20; stored += STRIDE)
                for (int k = 0; k < STRIDE; k++)
                    if (streams)
                        __asm__("vmovntps %1, %0" : "=m"(to[stored + k]) : "v"(total));
                    else
                        to[stored + k] = total;
            __asm__ volatile("" : : "v"(total), "r"(from), "r"(to) : "memory");
        }
    const double took = now() - start;
    free(from), free(to);
    return took / turns;
}

// The time of one operation on one float, with products and sums mixed so that every unit is busy.
OF_EXPORT double compute(double seconds) {
    enum { CHAINS = OF_REGISTER == 64 ? 12 : 6, ROUNDS = 10000 };
    vector products[CHAINS] = {0}, sums[CHAINS] = {0}, one = 1 - (vector){0};
    const double start = now();
    int turns = 0;
    for (; now() - start < seconds; turns++)
        for (int round = 0; round < ROUNDS; round++)
#pragma unroll
            for (int k = 0; k < CHAINS; k++) {
                __asm__ volatile("" : "+v"(products[k]), "+v"(sums[k]), "+v"(one));
                products[k] *= one, sums[k] += one;
            }
    return (now() - start) / turns / ROUNDS / (2 * CHAINS) / (sizeof(vector) / sizeof(float));
}
