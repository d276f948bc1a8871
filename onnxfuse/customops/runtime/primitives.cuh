// The primitives that CUDA spells in its own way.
#pragma once

#include "scalar.h"

#define OF_INLINE __device__ __forceinline__
#define OF_NAN of_bitcast(f32, 0x7FC00000u)
#define OF_INFINITY of_bitcast(f32, 0x7F800000u)

template <class To, class From>
OF_INLINE To of_same_bits(From from) {
    static_assert(sizeof(To) == sizeof(From), "");
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}
#define of_bitcast(type, a) of_same_bits<type>(a)

#define OF_BOTH_FLOATS(name)                             \
    OF_INLINE f32 of_##name(f32 a) { return name##f(a); } \
    OF_INLINE f64 of_##name(f64 a) { return name(a); }
OF_BOTH_FLOATS(sqrt)
OF_BOTH_FLOATS(floor)
OF_BOTH_FLOATS(ceil)
OF_BOTH_FLOATS(rint)

// The only fused products: kernels are compiled with --fmad=false.
OF_INLINE f32 of_mad(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
OF_INLINE f64 of_mad(f64 a, f64 b, f64 c) { return fma(a, b, c); }
#define of_fma of_mad

// As in vector.h: 2**n in two halves.
OF_INLINE f32 of_ldexp(f32 a, f32 n) {
    const u32 biased = of_bitcast(u32, n + (0x1.8p23f + 254)), half = biased >> 1;
    return a * of_bitcast(f32, half << 23) * of_bitcast(f32, (biased - half) << 23);
}

#ifdef __CUDA_ARCH__
// One step of refinement, with none of an exact division's branches. The order of the signs keeps a -0.0.
OF_INLINE f32 of_ratio(f32 a, f32 b) {
    f32 inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
    return fmaf(-fmaf(a * inverse, b, -a), inverse, a * inverse);
}

OF_INLINE f32 of_from_half(u16 bits) {
    f32 result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
    return result;
}

OF_INLINE u16 of_to_half(f32 a) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(a));
    return bits;
}
#endif

OF_INLINE u64 of_integer_power(u64 base, u64 exponent) {
    u64 result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) result *= base;
    return result;
}

// Inlined, a float64 function would take registers from the loop that seldom calls it.
#define OF_LIBM(name) __device__ __noinline__ inline f64 of_libm_##name
#define OF_LIBM1(name) OF_LIBM(name)(f64 a) { return name(a); }
#define OF_LIBM2(name) OF_LIBM(name)(f64 a, f64 b) { return name(a, b); }
OF_LIBM1(exp) OF_LIBM1(expm1) OF_LIBM1(log) OF_LIBM1(log1p) OF_LIBM1(erf) OF_LIBM1(erfc)
OF_LIBM1(sin) OF_LIBM1(cos) OF_LIBM1(tan) OF_LIBM1(asin) OF_LIBM1(acos) OF_LIBM1(atan)
OF_LIBM1(sinh) OF_LIBM1(cosh) OF_LIBM1(tanh) OF_LIBM1(asinh) OF_LIBM1(acosh) OF_LIBM1(atanh)
OF_LIBM2(pow) OF_LIBM2(fmod)
#define of_libm1(name, a) of_libm_##name(a)
#define of_libm2(name, a, b) of_libm_##name(a, b)

#define of_rare(condition, usual, otherwise) ((condition) ? (otherwise) : (usual))
// Reporting an error would need a synchronisation, so the value that the op falls back on stands.
#define of_trap(number, condition, value) ((void)(condition), value)
#define of_fetch(type, address, elements, position) \
    ((address) && (u64)(position) < (u64)(elements) ? ((const type *)(address))[position] : type())
