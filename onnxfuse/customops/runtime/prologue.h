// What only the host computes: sizes, and the numbers that it hands to a nest.
#pragma once

#include "folds.h"
#include "kernel.h"
#include "scalar.h"

#define OF_NAN __builtin_nan("")
#define OF_INFINITY __builtin_inf()
#define of_broadcast(a, b) ((a) == 1 ? (b) : (a))
#define of_bitcast(type, a) ((union { __typeof__(a) from; type to; }){a}).to

static inline f32 of_from_half(u16 bits) {
    const u32 size = (u32)(bits & 0x7FFF) << 13, special = size | 0x7F800000;
    const f32 magnitude = size < 0x7C00 << 13 ? of_bitcast(f32, size) * 0x1p112f : of_bitcast(f32, special);
    return bits >> 15 ? -magnitude : magnitude;
}

// It stops at sizes.py's HUGE.
static inline i64 of_product(i64 a, i64 b) {
    i64 product;
    return __builtin_mul_overflow(a, b, &product) ? 1ll << 61 : of_least(product, 1ll << 61);
}
