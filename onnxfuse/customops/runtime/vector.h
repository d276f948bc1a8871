// The primitives on vectors, for any width. The kernel defines OF_WIDEST, the bytes in its widest type.
#pragma once

#include "folds.h"
#include "isa.h"
#include "kernel.h"

// A value of two registers interleaves two chains of dependent operations. GCC would keep it in memory.
// Long chains need four where registers are narrow.
#if defined __clang__ && defined OF_LONG_CHAINS && OF_REGISTER == 32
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
    __typeof__(_Generic((char(*)[sizeof((a)[0])])0, char(*)[1]: (i8){0}, char(*)[2]: (i16){0}, char(*)[4]: (i32){0}, default: (i64){0}))
#define OF_BY_LANE(like, expression)                                           \
    ({                                                                         \
        OF_PLAIN(like) lanes;                                                  \
        _Pragma("GCC unroll 128") for (int lane = 0; lane < OF_LANES; lane++) lanes[lane] = (expression); \
        lanes;                                                                 \
    })

// index(lane, ...) for each lane, as the constants that a shuffle takes.
#define OF_LIST2(k, index, ...) index((k), __VA_ARGS__), index((k + 1), __VA_ARGS__)
#define OF_LIST4(k, ...) OF_LIST2(k, __VA_ARGS__), OF_LIST2(k + 2, __VA_ARGS__)
#define OF_LIST8(k, ...) OF_LIST4(k, __VA_ARGS__), OF_LIST4(k + 4, __VA_ARGS__)
#define OF_LIST16(k, ...) OF_LIST8(k, __VA_ARGS__), OF_LIST8(k + 8, __VA_ARGS__)
#define OF_LIST32(k, ...) OF_LIST16(k, __VA_ARGS__), OF_LIST16(k + 16, __VA_ARGS__)
#define OF_LIST64(k, ...) OF_LIST32(k, __VA_ARGS__), OF_LIST32(k + 32, __VA_ARGS__)
#define OF_LIST128(k, ...) OF_LIST64(k, __VA_ARGS__), OF_LIST64(k + 64, __VA_ARGS__)
#if OF_LANES == 2
#define OF_LIST(...) OF_LIST2(0, __VA_ARGS__)
#elif OF_LANES == 4
#define OF_LIST(...) OF_LIST4(0, __VA_ARGS__)
#elif OF_LANES == 8
#define OF_LIST(...) OF_LIST8(0, __VA_ARGS__)
#elif OF_LANES == 16
#define OF_LIST(...) OF_LIST16(0, __VA_ARGS__)
#elif OF_LANES == 32
#define OF_LIST(...) OF_LIST32(0, __VA_ARGS__)
#elif OF_LANES == 64
#define OF_LIST(...) OF_LIST64(0, __VA_ARGS__)
#else
#define OF_LIST(...) OF_LIST128(0, __VA_ARGS__)
#endif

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

#if defined __clang__ && defined __AVX2__
#define OF_ABREAST(a)                                                                      \
    ({                                                                                     \
        union {                                                                            \
            OF_PLAIN(a) value;                                                             \
            float __attribute__((vector_size(OF_REGISTER))) r[4];                          \
        } held = {a};                                                                      \
        if (sizeof held.value == 2 * OF_REGISTER) __asm__("" : "+v"(held.r[0]), "+v"(held.r[1])); \
        if (sizeof held.value == 4 * OF_REGISTER)                                          \
            __asm__("" : "+v"(held.r[0]), "+v"(held.r[1]), "+v"(held.r[2]), "+v"(held.r[3])); \
        held.value;                                                                        \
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
#define OF_COPY_REGISTER(to, from, bytes) __builtin_memcpy(to, from, (bytes) < OF_REGISTER ? (bytes) : OF_REGISTER)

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

// These move the first `bytes` of a vector of `size` bytes, and touch no memory beyond them.
#ifdef __AVX512F__
typedef char of_piece __attribute__((vector_size(64)));
// A comparison makes the mask with no branch. Only in a vector of more than two registers can `last` pass a byte.
#define OF_EIGHT(k) k, k + 1, k + 2, k + 3, k + 4, k + 5, k + 6, k + 7
OF_INLINE uint64_t of_piece_mask(int64_t left, size_t size) {
    const of_piece places = {OF_EIGHT(0),  OF_EIGHT(8),  OF_EIGHT(16), OF_EIGHT(24),
                             OF_EIGHT(32), OF_EIGHT(40), OF_EIGHT(48), OF_EIGHT(56)};
    const char last = (size > 128 ? of_most(of_least(left, 64), 0) : left) - 1;
    return __builtin_ia32_cmpb512_mask(places, last - (of_piece){0}, 2 /* at most */, -1);
}
#define OF_READ_PIECE(from, left) __builtin_ia32_loaddquqi512_mask(from, (of_piece){0}, of_piece_mask(left, size))
#elif defined __AVX2__
// These masks are of whole words. Narrow elements may leave up to three bytes over.
typedef int of_piece __attribute__((vector_size(32)));
#define OF_READ_PIECE(from, left) of_read_words(from, left, width < 4)

OF_INLINE of_piece of_read_words(const void *from, int64_t left, int is_narrow) {
    const of_piece ends = {3, 7, 11, 15, 19, 23, 27, 31};
    const of_piece words = __builtin_ia32_maskloadd256(from, ends < (int)left);
    if (!is_narrow || left % 4 <= 0 || left > OF_REGISTER) return words;
    const int64_t places[] = {left & ~3, left - 1 - (left % 4 > 1), left - 1};
    int rest = 0;
    for (int k = 0; k < 3; k++) rest |= ((const uint8_t *)from)[places[k]] << places[k] % 4 * 8;
    return words | (rest & (ends == (int)(left | 3)));
}
#endif

OF_INLINE void of_read(char *vector, size_t size, const char *from, int64_t bytes, int64_t width, int whole) {
#ifdef __AVX2__
    if (!whole) {
        OF_EACH_REGISTER(size) {
            const of_piece piece = OF_READ_PIECE((const void *)(from + at), bytes - (int64_t)at);
            OF_COPY_REGISTER(vector + at, &piece, size - at);
        }
        return;
    }
#endif
    __builtin_memcpy(vector, from, whole ? size : (size_t)bytes);
}

OF_INLINE void of_write(const char *vector, size_t size, char *to, int64_t bytes, int64_t width, int whole) {
    if (whole) return (void)__builtin_memcpy(to, vector, size);
#ifdef __AVX512F__
    OF_EACH_REGISTER(size) {
        of_piece piece = {0};
        OF_COPY_REGISTER(&piece, vector + at, size - at);
        __builtin_ia32_storedquqi512_mask((void *)(to + at), piece, of_piece_mask(bytes - (int64_t)at, size));
    }
#else
    // AMD's masked stores are slow. These branches go the same way for each row.
    _Pragma("GCC unroll 16") for (size_t part = 256; part >= (size_t)width; part /= 2)
        if (part <= size && bytes & part) __builtin_memcpy(to, vector, part), to += part, vector += part;
#endif
}

// In a row's loop, `first` is the index of a vector's first lane and `count` is how many lanes are in use.
// These values hold outside that loop, where all lanes are alike.
static const int64_t count __attribute__((unused)) = OF_LANES;

#define of_uniform(type, row)                             \
    ({                                                    \
        OF_ELEMENT(type) element;                         \
        __builtin_memcpy(&element, row, sizeof element);  \
        of_const(type, element);                          \
    })
#define of_load(type, row)                                                                         \
    ({                                                                                             \
        type loaded = {0};                                                                         \
        const int64_t width = sizeof loaded[0];                                                    \
        of_read((char *)&loaded, sizeof loaded, (row) + first * width, count * width, width, whole); \
        loaded;                                                                                    \
    })
#define of_store(row, value)                                                                              \
    do {                                                                                                  \
        const __typeof__(value) stored = value;                                                           \
        const int64_t width = sizeof stored[0];                                                           \
        of_write((const char *)&stored, sizeof stored, (row) + first * width, count * width, width, whole); \
    } while (0)

// A store of whole cache lines need not fetch them first. The empty statement keeps the address, and the test
// of it, out of the usual path.
#ifdef __AVX2__
#define of_stream(row, value)                                                                   \
    do {                                                                                        \
        const __typeof__(value) streamed = value;                                               \
        if (whole && sizeof streamed >= OF_LINE && __builtin_expect(streams, 0)) {              \
            int64_t place = first;                                                              \
            __asm__ volatile("" : "+r"(place));                                                 \
            if (of_write_past((const char *)&streamed, sizeof streamed, (row) + place * sizeof streamed[0])) break; \
        }                                                                                       \
        of_store(row, streamed);                                                                \
    } while (0)

OF_INLINE int of_write_past(const char *vector, size_t size, char *to) {
    if ((uintptr_t)to % OF_LINE) return 0;
    OF_EACH_REGISTER(size) {
        of_piece piece;
        OF_COPY_REGISTER(&piece, vector + at, size);
        __asm__("vmovntps %1, %0" : "=m"(*(of_piece *)(to + at)) : "v"(piece));
    }
    return 1;
}
#else
#define of_stream of_store
#endif

// In a row where `period` channels take turns, a vector of each lies in that many parts.
#define OF_IN_PART(period, part, ...)                                                            \
    ({                                                                                           \
        const int64_t start = first * period + part * OF_LANES, left = count * period - part * OF_LANES; \
        const int64_t first = start, count = of_most(of_least(left, OF_LANES), 0);               \
        __VA_ARGS__;                                                                             \
    })
#define OF_PART(type, row, period, part) (part < period ? OF_IN_PART(period, part, of_load(type, row)) : (type){0})
#define OF_PARTED(lane, period, place) ((lane) * period + place)
#define OF_JOINED(lane, period, part) ((lane + part * OF_LANES) % period * OF_LANES + (lane + part * OF_LANES) / period)
#define OF_PAIR(a, b) __builtin_shufflevector(a, b, OF_LIST(OF_PARTED, 1, 0), OF_LIST(OF_PARTED, 1, OF_LANES))
#define of_load_channel(type, row, period, place)                                                  \
    __builtin_shufflevector(OF_PAIR(OF_PART(type, row, period, 0), OF_PART(type, row, period, 1)), \
                            OF_PAIR(OF_PART(type, row, period, 2), OF_PART(type, row, period, 3)), \
                            OF_LIST(OF_PARTED, period, place))
#define of_store_part(row, period, part, a, b, c, d) \
    OF_IN_PART(period, part,                         \
               of_stream(row, __builtin_shufflevector(OF_PAIR(a, b), OF_PAIR(c, d), OF_LIST(OF_JOINED, period, part))))

#define of_prefetch(type, row) \
    for (size_t at = 0; whole && at < sizeof(type); at += OF_LINE) __builtin_prefetch((row) + first * sizeof(OF_ELEMENT(type)) + at)

OF_INLINE mask of_in_use(int64_t count) {
    const mask none = {0};
    return count == OF_LANES ? ~none : of_less(OF_BY_LANE(none, lane), of_const(mask, count));
}
#define of_trap(number, condition, value) (faults |= (uint64_t)of_any((condition) & of_in_use(count)) << (number), value)

// The element of a buffer at each position; any element, or 0, for a position past its end.
// The address is 0 if this run does not need the buffer. Most often the positions are consecutive.
#define of_fetch(type, address, elements, positions)                                               \
    ({                                                                                             \
        const OF_ELEMENT(type) *const from = (const void *)(intptr_t)(address)[0];                 \
        const u64 at = (u64)(positions), end = from ? (u64)(elements) : (u64){0};                  \
        const mask apart = ~of_equal(at - OF_BY_LANE(at, lane), of_const(u64, at[0]));             \
        type fetched = {0};                                                                        \
        if (at[0] < end[0] && at[0] + count <= end[0] && !of_any(apart & of_in_use(count))) {      \
            const char *const run = (const char *)(from + at[0]);                                  \
            of_read((char *)&fetched, sizeof fetched, run, count * sizeof *from, sizeof *from, count == OF_LANES); \
        } else if (end[0]) {                                                                       \
            const u64 inside = of_select(of_less(at, end), at, (u64){0});                          \
            fetched = OF_BY_LANE(fetched, from[inside[lane]]);                                     \
        }                                                                                          \
        fetched;                                                                                   \
    })

// A row's total has a share in each lane. Compilers turn the rounds that combine them into shuffles.
#define of_update(total, value) (total = whole ? (value) : of_select(of_in_use(count), value, total))
#define of_store_total(to, fold, total)                                              \
    do {                                                                             \
        _Pragma("GCC unroll 8") for (int half = OF_LANES / 2; half; half /= 2) {     \
            const OF_PLAIN(total) other = OF_BY_LANE(total, total[lane ^ half]);     \
            const mask is_nan = fold == OF_MAX ? ~of_equal(other, other) : (mask){0}; \
            total = fold == OF_SUM       ? total + other                             \
                    : fold == OF_PRODUCT ? total * other                             \
                                         : of_select(of_less(total, other) | is_nan, other, total); \
        }                                                                            \
        __builtin_memcpy(to, &total, sizeof total[0]);                               \
    } while (0)

// The rows that a block takes together when it reduces columns.
enum { OF_BAND = 8 };

// The statements run on whole vectors, which go `backwards` if need be, and on partial ones at the ends of the row.
// A long row starts with a partial one if that aligns `anchor`, the row of a store whose elements have `width` bytes.
#define OF_FOR_EACH_VECTOR(n, anchor, width, backwards, ...)                                   \
    for (int64_t done = 0, head = (n) < 16 * OF_LANES ? 0 : -(uintptr_t)(anchor) % OF_LINE / (width) % OF_LANES;; head = 0) { \
        const int64_t span = head ? 0 : ((n) - done) & -OF_LANES, step = (backwards) ? -OF_LANES : OF_LANES; \
        for (int64_t first = (backwards) ? done + span + step : done, end = (backwards) ? done + step : done + span; first != end; first += step) { \
            enum { whole = 1 };                                                                \
            __VA_ARGS__                                                                        \
        }                                                                                      \
        if ((done += span) == (n)) break;                                                      \
        enum { whole = 0 };                                                                    \
        const int64_t first = done, count = head ? head : (n) - first;                         \
        __VA_ARGS__                                                                            \
        done += count;                                                                         \
    }
