// The primitives on vectors, for any width. The kernel defines OF_WIDEST, the bytes in its widest type.
#pragma once

#include "folds.h"
#include "isa.h"
#include "kernel.h"

// A value of two registers interleaves two chains of dependent operations. GCC would keep it in memory.
// Long chains need four, if a mask can still number the lanes.
#if defined __clang__ && defined OF_LONG_CHAINS && OF_REGISTER >= 32 && 4 * OF_REGISTER / OF_WIDEST <= 128
#define OF_LANES (4 * OF_REGISTER / OF_WIDEST)
#elif defined __clang__
#define OF_LANES (2 * OF_REGISTER / OF_WIDEST)
#else
#define OF_LANES (OF_REGISTER / OF_WIDEST)
#endif

#define OF_INLINE static inline __attribute__((always_inline, unused))
#define OF_VECTOR(name, element) typedef element name __attribute__((vector_size(sizeof(element) * OF_LANES)))
OF_VECTOR(f32, float);
OF_VECTOR(f64, double);
OF_VECTOR(i8, int8_t);
OF_VECTOR(i16, int16_t);
OF_VECTOR(i32, int32_t);
OF_VECTOR(i64, int64_t);
OF_VECTOR(u8, uint8_t);
OF_VECTOR(u16, uint16_t);
OF_VECTOR(u32, uint32_t);
OF_VECTOR(u64, uint64_t);

#if OF_WIDEST == 1
typedef i8 mask;
#elif OF_WIDEST == 2
typedef i16 mask;
#elif OF_WIDEST == 4
typedef i32 mask;
#else
typedef i64 mask;
#endif

#define OF_TRUE (-1)
#define OF_NAN __builtin_nan("")
#define OF_INFINITY __builtin_inf()
#define OF_ELEMENT(type) __typeof__(((type){0})[0])
#define OF_PLAIN(a) __typeof__(-(a))  // without const
#define OF_SIGNED(a)  /* the integer vector of the same width */ \
    __typeof__(_Generic((char(*)[sizeof((a)[0])])0, char(*)[1]: (i8){0}, char(*)[2]: (i16){0}, \
                        char(*)[4]: (i32){0}, default: (i64){0}))
#define OF_BY_LANE(like, expression)                                           \
    ({                                                                         \
        OF_PLAIN(like) lanes;                                                  \
        _Pragma("GCC unroll 128") for (int lane = 0; lane < OF_LANES; lane++) lanes[lane] = (expression); \
        lanes;                                                                 \
    })

// Subtracting zero keeps a -0.0, as adding it would not.
#define of_const(type, number) ((OF_ELEMENT(type))(number) - (type){0})
#define of_convert(type, a) __builtin_convertvector(a, type)
#define of_bitcast(type, a) ((type)(a))

// Integers wrap around because kernels are compiled with -fwrapv.
#define of_add(a, b) ((a) + (b))
#define of_sub(a, b) ((a) - (b))
#define of_mul(a, b) ((a) * (b))
#define of_neg(a) (-(a))
#define of_shl(a, b) ((a) << (b))
#define of_quotient(a, b) ((a) / (b))

#define of_not(a) (~(a))
// A comparison of bytes gives plain chars, which are unsigned on Arm.
#define of_less(a, b) of_convert(mask, (OF_SIGNED(a))((a) < (b)))
#define of_less_equal(a, b) of_convert(mask, (OF_SIGNED(a))((a) <= (b)))
#define of_equal(a, b) of_convert(mask, (OF_SIGNED(a))((a) == (b)))

#ifdef __clang__
#define OF_CHOOSABLE(a) OF_ELEMENT(OF_PLAIN(a)) __attribute__((ext_vector_type(OF_LANES)))
#define of_select(condition, a, b)                                                     \
    ({                                                                                 \
        typedef OF_CHOOSABLE(a) choice;                                                \
        typedef OF_CHOOSABLE((OF_SIGNED(a)){0}) chooser;                               \
        (OF_PLAIN(a))(of_convert(chooser, condition) ? (choice)(a) : (choice)(b));     \
    })
#define of_any(condition) (__builtin_reduce_or(condition) < 0)
#define OF_ELEMENTWISE(name, a) __builtin_elementwise_##name(a)
#define OF_FUSED(a, b, c) __builtin_elementwise_fma(a, b, c)
#else
#define of_select(condition, a, b)                                    \
    ({                                                                \
        typedef OF_SIGNED(a) chooser;                                 \
        const chooser chosen = of_convert(chooser, condition);        \
        (OF_PLAIN(a))((chosen & (chooser)(a)) | (~chosen & (chooser)(b))); \
    })
OF_INLINE int of_any(mask condition) {
    OF_ELEMENT(mask) any = 0;
    for (int lane = 0; lane < OF_LANES; lane++) any |= condition[lane];
    return any < 0;
}
#define OF_BUILTIN(name, a) _Generic((a)[0], float: __builtin_##name##f, double: __builtin_##name)
#define OF_ELEMENTWISE(name, a) OF_BY_LANE(a, OF_BUILTIN(name, a)((a)[lane]))
#define OF_FUSED(a, b, c) OF_BY_LANE(a, OF_BUILTIN(fma, a)((a)[lane], (b)[lane], (c)[lane]))
#endif

#define of_rare(condition, usual, otherwise)                                \
    ({                                                                      \
        OF_PLAIN(usual) result = usual;                                     \
        if (__builtin_expect(of_any(condition), 0)) {                       \
            const OF_PLAIN(usual) instead = otherwise;                      \
            result = of_select(condition, instead, result);                 \
        }                                                                   \
        result;                                                             \
    })

// Left alone, the compiler puts one register through a whole polynomial before the next, and each step waits.
#if defined __clang__ && OF_REGISTER == 32
#define OF_ABREAST(a)                                                                             \
    ({                                                                                            \
        union {                                                                                   \
            OF_PLAIN(a) value;                                                                    \
            float __attribute__((vector_size(OF_REGISTER))) r[4];                                 \
        } held = {a};                                                                             \
        if (sizeof held.value == 2 * OF_REGISTER) __asm__("" : "+v"(held.r[0]), "+v"(held.r[1])); \
        if (sizeof held.value == 4 * OF_REGISTER)                                                 \
            __asm__("" : "+v"(held.r[0]), "+v"(held.r[1]), "+v"(held.r[2]), "+v"(held.r[3]));     \
        held.value;                                                                               \
    })
#else
#define OF_ABREAST(a) (a)
#endif

#define of_ratio(a, b) ((a) / (b))
#define of_sqrt(a) OF_ELEMENTWISE(sqrt, a)

#if defined __x86_64__ && !defined __AVX2__
// The first x86-64 has neither FMA nor rounding instructions.
#define of_mad(a, b, c) ((a) * (b) + (c))
OF_INLINE f32 of_fma(f32 a, f32 b, f32 c) {
    return of_convert(f32, of_convert(f64, a) * of_convert(f64, b) + of_convert(f64, c));
}
// Adding and subtracting the first float that has no fraction rounds to nearest; `step` then corrects that.
#define OF_ROUND(a, step)                                                                  \
    ({                                                                                     \
        typedef OF_PLAIN(a) real;                                                          \
        typedef OF_SIGNED(a) bits;                                                         \
        const real big = of_const(real, sizeof((a)[0]) == 4 ? 0x1p23 : 0x1p52);            \
        const bits sign = (bits)(a) & (bits)of_const(real, -0.0);                          \
        const real size = (real)((bits)(a) ^ sign), nearest = (real)((bits)(size + big - big) | sign); \
        const real whole = (real)((bits)(nearest + of_convert(real, step)) | sign);        \
        of_select(of_less(size, big), whole, a);                                           \
    })
#define of_rint(a) OF_ROUND(a, (bits){0})
#define of_floor(a) OF_ROUND(a, nearest > (a))
#define of_ceil(a) OF_ROUND(a, -(nearest < (a)))
#else
#define of_mad(a, b, c) OF_ABREAST(OF_FUSED(a, b, c))
#define of_fma OF_FUSED
#define of_rint(a) OF_ELEMENTWISE(rint, a)
#define of_floor(a) OF_ELEMENTWISE(floor, a)
#define of_ceil(a) OF_ELEMENTWISE(ceil, a)
#endif

// An instruction with no portable spelling is applied to a value one register at a time.
#define OF_EACH_REGISTER(bytes) _Pragma("GCC unroll 16") for (size_t at = 0; at < (bytes); at += OF_REGISTER)
#define OF_COPY_REGISTER(to, from, bytes) \
    __builtin_memcpy(to, from, (bytes) < OF_REGISTER ? (bytes) : OF_REGISTER)

OF_INLINE f32 of_ldexp(f32 a, f32 n) {
#ifdef __AVX512F__
    OF_EACH_REGISTER(sizeof a) {
        float __attribute__((vector_size(64))) x = {0}, y = {0};
        OF_COPY_REGISTER(&x, (char *)&a + at, sizeof a);
        OF_COPY_REGISTER(&y, (char *)&n + at, sizeof a);
        x = __builtin_ia32_scalefps512_mask(x, y, x, -1, 4);
        OF_COPY_REGISTER((char *)&a + at, &x, sizeof a);
    }
    return a;
#else
    // In two halves, since 2**n may be out of range where the result is not. The sum's low bits are n + 254.
    const u32 biased = (u32)(n + (0x1.8p23f + 254)), half = biased >> 1;
    return a * (f32)(half << 23) * (f32)((biased - half) << 23);
#endif
}

#if defined __clang__ && (defined __F16C__ || defined __aarch64__)
OF_VECTOR(f16, _Float16);
#define of_from_half(bits) of_convert(f32, (f16)(bits))
#define of_to_half(a) ((u16)of_convert(f16, a))
#else
OF_INLINE f32 of_from_half(u16 bits) {
    const u32 wide = of_convert(u32, bits), size = wide & 0x7FFF;
    const u32 normal = (size << 13) + (112 << 23), special = normal | 0x7F800000;
    const u32 denormal = (u32)(of_convert(f32, (i32)size) * 0x1p-24f);
    const u32 finite = of_select(of_less(size, 0x400), denormal, normal);
    return (f32)(of_select(of_less(size, 0x7C00), finite, special) | (wide ^ size) << 16);
}

OF_INLINE u16 of_to_half(f32 a) {
    const i32 size = (i32)a & 0x7FFFFFFF;
    const i32 normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    const i32 denormal = (i32)((f32)size + 0.5f) - 0x3F000000;  // the sum's last bit is worth 2**-24
    const i32 special = 0x7C00 | ((size > 0x7F800000) & 0x200);
    const i32 finite = of_select(of_less(size, 113 << 23), denormal, normal);
    return of_convert(u16, of_select(of_less(size, 143 << 23), finite, special) | ((i32)a >> 16 & 0x8000));
}
#endif

// These go lane by lane. Inlined, they would be most of a kernel's code.
#define OF_APART static __attribute__((noinline, unused))

OF_APART u64 of_integer_power(u64 base, u64 exponent) {
    u64 result = of_const(u64, 1);
    for (int lane = 0; lane < OF_LANES; lane++)
        for (uint64_t factor = base[lane], left = exponent[lane]; left; left >>= 1, factor *= factor)
            if (left & 1) result[lane] *= factor;
    return result;
}

OF_APART f64 of_each(double (*function)(double), f64 a) { return OF_BY_LANE(a, function(a[lane])); }
OF_APART f64 of_each_pair(double (*function)(double, double), f64 a, f64 b) {
    return OF_BY_LANE(a, function(a[lane], b[lane]));
}
#define of_libm1(name, a) of_each(({ double name(double); &name; }), a)
#define of_libm2(name, a, b) of_each_pair(({ double name(double, double); &name; }), a, b)
