// The loops that need nothing generated: they copy, transpose and total rectangles.
// Compiled for each instruction set.

#include <string.h>

#include "folds.h"
#include "isa.h"
#include "tiling.h"

enum { SHORT_BYTES = 256 };

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

// Each loop is a function of its own. In one large function, their pointers would be kept in memory.
#define MOVER(name, To, From, ...)                                                                           \
    static void name(void *target, const void *source, const of_rectangle *shape) {                          \
        To *restrict to = target;                                                                            \
        const From *restrict from = source;                                                                  \
        const of_grid out = shape->to, in = shape->from;                                                     \
        const int64_t rows = shape->rows, n = shape->n;                                                      \
        (void)out, (void)in, (void)n;                                                                        \
        __VA_ARGS__                                                                                          \
    }
#define EACH_ROW for (int64_t left = rows; left; left--, to += out.down, from += in.down)

// Each round interleaves the first half of a square's rows with the second; log2(side) rounds transpose it.
#define ZIP4(k, side) k, k + side, k + 1, k + 1 + side
#define ZIP8(k, side) ZIP4(k, side), ZIP4(k + 2, side)
#define ZIP16(k, side) ZIP8(k, side), ZIP8(k + 4, side)

// AVX2 zips only within a register's halves. So the halves change places first, and then each is transposed.
typedef uint32_t words __attribute__((vector_size(32), aligned(1), may_alias));
INLINE void transpose_words(words *rows) {
    words next[8];
    UNROLLED for (int k = 0; k < 4; k++) {
        next[k] = __builtin_shufflevector(rows[k], rows[k + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        next[k + 4] = __builtin_shufflevector(rows[k], rows[k + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
    UNROLLED for (int round = 0; round < 2; round++) {
        UNROLLED for (int k = 0; k < 8; k += 2) {
            const words a = next[k / 4 * 4 + k % 4 / 2], b = next[k / 4 * 4 + k % 4 / 2 + 2];
            rows[k] = __builtin_shufflevector(a, b, ZIP4(0, 8), ZIP4(4, 8));
            rows[k + 1] = __builtin_shufflevector(a, b, ZIP4(2, 8), ZIP4(6, 8));
        }
        UNROLLED for (int k = 0; k < 8; k++) next[k] = rows[k];
    }
}

#define PREFETCH_ROWS(rows, first, stride) \
    UNROLLED for (int j = 0; j < rows; j++) __builtin_prefetch(first + j * stride, 0, 2)

#define DEFINE_TRANSPOSE(T, side)                                                                            \
    typedef T T##_##side __attribute__((vector_size(side * sizeof(T)), aligned(1), may_alias));              \
    INLINE void square##side##_##T(T *to, int64_t down, const T *from, int64_t across) {                     \
        T##_##side rows[side], next[side];                                                                   \
        UNROLLED for (int k = 0; k < side; k++) rows[k] = *(const T##_##side *)(from + k * across);          \
        const int is_words = sizeof(T) == 4 && side == 8;                                                    \
        if (is_words) transpose_words((words *)rows);                                                        \
        UNROLLED for (int round = 1; round < side && !is_words; round *= 2) {                                \
            UNROLLED for (int k = 0; k < side / 2; k++) {                                                    \
                next[2 * k] = __builtin_shufflevector(rows[k], rows[k + side / 2], ZIP##side(0, side));      \
                next[2 * k + 1] =                                                                            \
                    __builtin_shufflevector(rows[k], rows[k + side / 2], ZIP##side(side / 2, side));         \
            }                                                                                                \
            UNROLLED for (int k = 0; k < side; k++) rows[k] = next[k];                                       \
        }                                                                                                    \
        UNROLLED for (int k = 0; k < side; k++) *(T##_##side *)(to + k * down) = rows[k];                    \
    }                                                                                                        \
    /* The last square along each axis overlaps the one before it. */                                        \
    MOVER(transpose##side##_##T, T, T,                                                                       \
        /* Rows that share their place in the cache push each other out, so few are written at a time. */    \
        const int64_t band = out.down * sizeof(T) % 1024 ? rows : side;                                      \
        for (int64_t top = 0; top < rows; top += band)                                                       \
            for (int64_t k = 0; k < n; k += side)                                                            \
                for (int64_t row = top, x = of_least(k, n - side); row < top + band; row += side) {          \
                    const int64_t y = of_least(row, rows - side);                                            \
                    const T *const corner = from + x * in.across + y;                                        \
                    /* Squares to come are asked for. A CPU follows few streams, and these are many. */      \
                    if (out.down != n) PREFETCH_ROWS(side, to + y * out.down + x + 2 * side, out.down);      \
                    if (shape->is_far) PREFETCH_ROWS(side, corner + side * in.across, in.across);            \
                    square##side##_##T(to + y * out.down + x, out.down, corner, in.across);                  \
                })

// With a constant step, compilers make these loops of shuffles.
#define DEFINE_PICK(name, T, step)                                                                           \
    MOVER(name##_##T, T, T, EACH_ROW for (int64_t k = 0; k < n; k++) to[k] = from[k * (step)];)

#define DEFINE_WEAVE(T, channels)                                                                            \
    MOVER(weave##channels##_##T, T, T,                                                                       \
        for (int64_t row = 0; row < rows; row++)                                                             \
            UNROLLED for (int k = 0; k < channels; k++) to[row * channels + k] = from[row + k * in.across];)

// Squares of 16 move whole cache lines, where there are registers for them.
#define DEFINE_COPY(T)                                                                                       \
    DEFINE_TRANSPOSE(T, 4) DEFINE_TRANSPOSE(T, 8) DEFINE_TRANSPOSE(T, 16)                                    \
    DEFINE_WEAVE(T, 3) DEFINE_WEAVE(T, 4)                                                                    \
    DEFINE_PICK(backwards, T, -1) DEFINE_PICK(repeat, T, 0) DEFINE_PICK(second, T, 2)                        \
    DEFINE_PICK(third, T, 3) DEFINE_PICK(fourth, T, 4)                                                       \
    MOVER(whole_##T, T, T, EACH_ROW memcpy(to, from, (size_t)n * sizeof(T));)                                \
    MOVER(any_##T, T, T,                                                                                     \
        EACH_ROW _Pragma("GCC unroll 4") for (int64_t k = 0; k < n; k++)                                     \
            to[k * out.across] = from[k * in.across];)                                                       \
    /* An upsampled image has many short runs of pairs. The last eight overlap the others. */                \
    MOVER(zip_##T, T, T,                                                                                     \
        for (int64_t row = 0, y = 0; row < rows; y = of_least(row += 8, rows - 8)) {                         \
            const T##_8 a = *(const T##_8 *)(from + y), b = *(const T##_8 *)(from + y + in.across);          \
            *(T##_8 *)(to + 2 * y) = __builtin_shufflevector(a, b, ZIP8(0, 8));                              \
            *(T##_8 *)(to + 2 * y + 8) = __builtin_shufflevector(a, b, ZIP8(4, 8));                          \
        })                                                                                                   \
    /* A short row is filled eight at a time. What runs over, the next row overwrites. */                    \
    MOVER(spread_##T, T, T,                                                                                  \
        int64_t left = rows;                                                                                 \
        for (; left * n >= n + 8; left--, to += n, from += in.down)                                          \
            for (int64_t k = 0; k < n; k += 8) *(T##_8 *)(to + k) = *from + (T##_8){0};                      \
        any_##T(to, from, &(of_rectangle){out, in, left, n});)                                               \
    static of_mover copier_##T(const of_rectangle *shape) {                                                  \
        const int64_t across = shape->from.across, rows = shape->rows, n = shape->n;                         \
        const int64_t side = of_least(rows, n);                                                              \
        const int is_packed = shape->to.down == n, is_turned = shape->from.down == 1;                        \
        if (shape->to.across != 1) return any_##T;                                                           \
        if (sizeof(T) < 8 && is_turned && is_packed && rows >= 8 && n >= 2 && n <= 4)                        \
            return n == 2 ? zip_##T : n == 3 ? weave3_##T : weave4_##T;                                      \
        if (is_turned && across && side >= 4 && (side > 4 || across > 4)) {                                  \
            if (OF_REGISTER == 64 && sizeof(T) == 4 && side >= 16) return transpose16_##T;                   \
            if (side >= 8) return transpose8_##T;                                                            \
            if (sizeof(T) == 4) return transpose4_##T;                                                       \
        }                                                                                                    \
        if (is_packed && !across && n < 32) return spread_##T;                                               \
        if (n < 8 || across < -1 || across > (sizeof(T) < 8 ? 4 : 2)) return any_##T;                        \
        if (across <= 1) return across == 1 ? whole_##T : across ? backwards_##T : repeat_##T;               \
        return across == 2 ? second_##T : across == 3 ? third_##T : fourth_##T;                              \
    }

// Elements of any type are moved as their bits, and a few neighbours as one.
typedef uint8_t byte1 __attribute__((may_alias));
typedef uint16_t byte2 __attribute__((may_alias, aligned(1)));
typedef uint32_t byte4 __attribute__((may_alias, aligned(1)));
typedef uint64_t byte8 __attribute__((may_alias, aligned(1)));
DEFINE_COPY(byte1)
DEFINE_COPY(byte2)
DEFINE_COPY(byte4)
DEFINE_COPY(byte8)

// A row of a few vectors is not worth a call. It is one move of `part` bytes, or two, which may overlap.
#define DEFINE_SHORT(part)                                                                                   \
    MOVER(short##part, byte1, byte1,                                                                         \
        if (n == part)                                                                                       \
            EACH_ROW memcpy(to, from, part);                                                                 \
        else                                                                                                 \
            EACH_ROW memcpy(to, from, part), memcpy(to + n - part, from + n - part, part);)
DEFINE_SHORT(2) DEFINE_SHORT(4) DEFINE_SHORT(8) DEFINE_SHORT(16) DEFINE_SHORT(32) DEFINE_SHORT(64)
DEFINE_SHORT(128)

// For an index, whose source is a number with no memory behind it.
MOVER(count, int64_t, void,
    for (int64_t row = 0; row < rows; row++, to += out.down)
        for (int64_t k = 0; k < n; k++)
            to[k * out.across] = (intptr_t)from + row * in.down + k * in.across;)

static of_mover short_copier(of_rectangle *shape, int64_t width) {
    static const of_mover BY_SIZE[] = {short2, short4, short8, short16, short32, short64, short128, short128};
    shape->to.down *= width, shape->from.down *= width, shape->n *= width;
    return BY_SIZE[62 - __builtin_clzll((uint64_t)shape->n)];
}

static of_grid turned(of_grid grid) { return (of_grid){grid.down, grid.across}; }

// A row of two, four or eight bytes becomes one element. A rectangle is turned where that makes longer runs.
static of_mover copier(of_rectangle *shape, int64_t width) {
    const of_grid to = shape->to, from = shape->from;
    const int64_t rows = shape->rows, n = shape->n, bytes = n * width;
    if (to.across == 1 && from.across == 1 && n > 1 && bytes <= SHORT_BYTES) {
        if (8 % bytes || to.down != n || from.down % n) return short_copier(shape, width);
        *shape = (of_rectangle){{1, 0}, {from.down / n, 0}, 1, rows}, width = bytes;
    } else {
        const int packs = to.across == 1 && to.down == n && n > 1 && (!from.across || from.down == 1);
        const int runs_down = to.across != 1 && to.down == 1 && (rows >= 8 || to.across == rows || rows > 4);
        if (n < 8 ? rows > n && !packs : runs_down)
            *shape = (of_rectangle){turned(to), turned(from), n, rows, shape->is_far};
    }
    if (width < 4) return width == 1 ? copier_byte1(shape) : copier_byte2(shape);
    return width == 4 ? copier_byte4(shape) : copier_byte8(shape);
}

// A few elements are totalled in their own type, T, and those totals in the accumulators' wider one.
enum { LANES = 32, DEPTH = 32 };
#define DEFINE_FOLD(name, T, Wide, fold)                                                                     \
    INLINE void name##_columns(Wide *to, const T *from, int64_t down, int64_t rows, int n) {                 \
        T shares[LANES];                                                                                     \
        for (int k = 0; k < n; k++) shares[k] = from[k];                                                     \
        for (int64_t row = 1; row < rows; row++)                                                             \
            for (int k = 0; k < n; k++) shares[k] = OF_COMBINE(fold, shares[k], from[row * down + k]);       \
        for (int k = 0; k < n; k++) to[k] = OF_COMBINE(fold, to[k], (Wide)shares[k]);                        \
    }                                                                                                        \
    INLINE void name##_row(Wide *to, const T *from, int64_t n) {                                             \
        Wide total = *to;                                                                                    \
        int64_t done = 0;                                                                                    \
        if (n >= LANES) {                                                                                    \
            T shares[LANES];                                                                                 \
            for (; done < LANES; done++) shares[done] = from[done];                                          \
            for (; done + LANES <= n; done += LANES)                                                         \
                for (int k = 0; k < LANES; k++) shares[k] = OF_COMBINE(fold, shares[k], from[done + k]);     \
            UNROLLED for (int half = LANES / 2; half; half /= 2)                                             \
                for (int k = 0; k < half; k++) shares[k] = OF_COMBINE(fold, shares[k], shares[k + half]);    \
            total = OF_COMBINE(fold, total, (Wide)shares[0]);                                                \
        }                                                                                                    \
        for (; done < n; done++) total = OF_COMBINE(fold, total, (Wide)from[done]);                          \
        *to = total;                                                                                         \
    }                                                                                                        \
    INLINE void name##_short(Wide *restrict to, const T *restrict from, int64_t rows, int n) {               \
        for (int64_t row = 0; row < rows; row++) {                                                           \
            T total = from[row * n];                                                                         \
            UNROLLED for (int k = 1; k < n; k++) total = OF_COMBINE(fold, total, from[row * n + k]);         \
            to[row] = OF_COMBINE(fold, to[row], (Wide)total);                                                \
        }                                                                                                    \
    }                                                                                                        \
    MOVER(name, Wide, T,                                                                                     \
        if (sizeof(T) == 4 && !out.across && out.down == 1 && in.down == n && n < LANES)                     \
            return name##_short(to, from, rows, (int)n);                                                     \
        const int64_t depth = out.across && !out.down ? DEPTH : 1;                                           \
        for (int64_t row = 0; row < rows; row += depth, to += out.down, from += depth * in.down) {           \
            const int64_t deep = of_least(depth, rows - row);                                                \
            int64_t k = 0;                                                                                   \
            if (!out.across) name##_row(to, from, k = n);                                                    \
            for (; k + LANES <= n; k += LANES) name##_columns(to + k, from + k, in.down, deep, LANES);       \
            for (; k + 8 <= n; k += 8) name##_columns(to + k, from + k, in.down, deep, 8);                   \
            for (; k < n; k++) name##_columns(to + k, from + k, in.down, deep, 1);                           \
        })
#define DEFINE_FOLDS(T, Wide)                                                                                \
    DEFINE_FOLD(sum_##T, T, Wide, OF_SUM)                                                                    \
    DEFINE_FOLD(product_##T, T, Wide, OF_PRODUCT)                                                            \
    DEFINE_FOLD(max_##T, T, Wide, OF_MAX)                                                                    \
    static const of_mover folds_##T[] = {0, sum_##T, product_##T, max_##T, max_##T};
DEFINE_FOLDS(float, double)
DEFINE_FOLDS(double, double)
DEFINE_FOLDS(int64_t, int64_t)

static of_mover choose(of_rectangle *shape, const of_role *role) {
    if (!role->fold) return role->is_index ? count : copier(shape, role->width);
    return (role->width == 4 ? folds_float : role->is_real ? folds_double : folds_int64_t)[role->fold];
}

static void fill(int64_t *to, int64_t bits, int64_t n) {
    for (int64_t k = 0; k < n; k++) ((byte8 *)to)[k] = (uint64_t)bits;
}

static void round_totals(float *to, const double *from, int64_t n) {
    for (int64_t k = 0; k < n; k++) to[k] = (float)from[k];
}

const of_rectangles OF_FOR_ISA(of_rectangles) = {choose, fill, round_totals};
