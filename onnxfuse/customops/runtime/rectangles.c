// The loops that need nothing generated: they copy, transpose and total rectangles.
// Compiled for each instruction set.

#include <string.h>

#include "folds.h"
#include "isa.h"
#include "tiling.h"

enum { SHORT_BYTES = 256 };

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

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
    INLINE void transpose##side##_##T(T *to, int64_t down, const T *from, int64_t across,                    \
                                      int64_t rows, int64_t n) {                                             \
        /* Rows that share their place in the cache push each other out, so few are written at a time. */    \
        const int64_t band = down * sizeof(T) % 1024 ? rows : side;                                          \
        for (int64_t top = 0; top < rows; top += band)                                                       \
            for (int64_t k = 0; k < n; k += side)                                                            \
                for (int64_t row = top, x = of_least(k, n - side); row < top + band; row += side) {          \
                    const int64_t y = of_least(row, rows - side);                                            \
                    square##side##_##T(to + y * down + x, down, from + x * across + y, across);              \
                }                                                                                            \
    }

// Squares of 16 move whole cache lines, where there are registers for them.
#define DEFINE_COPY(T)                                                                                       \
    DEFINE_TRANSPOSE(T, 4)                                                                                   \
    DEFINE_TRANSPOSE(T, 8)                                                                                   \
    DEFINE_TRANSPOSE(T, 16)                                                                                  \
    INLINE void pick_##T(T *restrict to, const T *restrict from, int64_t across, int64_t n) {                \
        for (int64_t k = 0; k < n; k++) to[k] = from[k * across];                                            \
    }                                                                                                        \
    INLINE void weave_##T(T *restrict to, const T *restrict from, int64_t across, int64_t rows, int n) {     \
        for (int64_t row = 0; row < rows; row++)                                                             \
            UNROLLED for (int k = 0; k < n; k++) to[row * n + k] = from[row + k * across];                   \
    }                                                                                                        \
    /* An upsampled image has many short runs of pairs. The last eight overlap, so that none is left over. */ \
    INLINE void zip_##T(T *to, const T *from, int64_t across, int64_t rows) {                                \
        for (int64_t row = 0, y = 0; row < rows; y = of_least(row += 8, rows - 8)) {                         \
            const T##_8 a = *(const T##_8 *)(from + y), b = *(const T##_8 *)(from + y + across);             \
            *(T##_8 *)(to + 2 * y) = __builtin_shufflevector(a, b, ZIP8(0, 8));                              \
            *(T##_8 *)(to + 2 * y + 8) = __builtin_shufflevector(a, b, ZIP8(4, 8));                          \
        }                                                                                                    \
    }                                                                                                        \
    INLINE void copy_##T(of_grid target, of_grid source, int64_t rows, int64_t n) {                          \
        T *to = (T *)(intptr_t)target.start;                                                                 \
        const T *from = (const T *)(intptr_t)source.start;                                                   \
        const int64_t across = source.across, side = of_least(rows, n);                                      \
        if (sizeof(T) < 8 && target.across == 1 && source.down == 1 && target.down == n && rows >= 8) {      \
            if (n == 2) return zip_##T(to, from, across, rows);                                              \
            if (n == 3) return weave_##T(to, from, across, rows, 3);                                         \
            if (n == 4) return weave_##T(to, from, across, rows, 4);                                         \
        }                                                                                                    \
        if (target.across == 1 && source.down == 1 && across && side >= 4 && (side > 4 || across > 4)) {     \
            if (OF_REGISTER == 64 && sizeof(T) == 4 && side >= 16)                                           \
                return transpose16_##T(to, target.down, from, across, rows, n);                              \
            if (side >= 8) return transpose8_##T(to, target.down, from, across, rows, n);                    \
            if (sizeof(T) == 4) return transpose4_##T(to, target.down, from, across, rows, n);               \
        }                                                                                                    \
        /* A short row is filled eight at a time. What runs over, the next row overwrites. */                \
        if (target.across == 1 && target.down == n && !across && n < 32)                                     \
            for (; rows * n >= n + 8; rows--, to += n, from += source.down)                                  \
                for (int64_t k = 0; k < n; k += 8) *(T##_8 *)(to + k) = *from + (T##_8){0};                  \
        for (; rows; rows--, to += target.down, from += source.down) {                                       \
            if (target.across != 1 || n < 8 || across < -1 || across > 4)                                    \
                _Pragma("GCC unroll 4") for (int64_t k = 0; k < n; k++)                                      \
                    to[k * target.across] = from[k * across];                                                \
            else if (across == 1) memcpy(to, from, (size_t)n * sizeof(T));                                   \
            else if (across == 0) pick_##T(to, from, 0, n);                                                  \
            else if (sizeof(T) == 8) pick_##T(to, from, across, n);                                          \
            else if (across == -1) pick_##T(to, from, -1, n);                                                \
            else if (across == 2) pick_##T(to, from, 2, n);                                                  \
            else if (across == 3) pick_##T(to, from, 3, n);                                                  \
            else pick_##T(to, from, 4, n);                                                                   \
        }                                                                                                    \
    }

// Elements of any type are moved as their bits.
typedef uint8_t byte1 __attribute__((may_alias));
typedef uint16_t byte2 __attribute__((may_alias));
typedef uint32_t byte4 __attribute__((may_alias));
typedef uint64_t byte8 __attribute__((may_alias));
DEFINE_COPY(byte1)
DEFINE_COPY(byte2)
DEFINE_COPY(byte4)
DEFINE_COPY(byte8)

// A row of a few vectors is not worth a call. It is two moves of `part` bytes, which may overlap.
#define COPY_IF_AT_LEAST(part)                                                                               \
    for (; bytes >= part && rows; rows--, to += target.down * width, from += source.down * width) {          \
        memcpy(to, from, part);                                                                              \
        if (bytes > part) memcpy(to + bytes - part, from + bytes - part, part);                              \
    }
static void copy_short_rows(of_grid target, of_grid source, int64_t rows, int64_t bytes, int width) {
    char *to = (char *)(intptr_t)target.start;
    const char *from = (const char *)(intptr_t)source.start;
    COPY_IF_AT_LEAST(128) COPY_IF_AT_LEAST(64) COPY_IF_AT_LEAST(32) COPY_IF_AT_LEAST(16)
    COPY_IF_AT_LEAST(8) COPY_IF_AT_LEAST(4) COPY_IF_AT_LEAST(2)
}

static of_grid turned(of_grid grid) { return (of_grid){grid.start, grid.down, grid.across}; }

static void copy(const of_grid *target, const of_grid *source, int64_t rows, int64_t n, const of_role *role) {
    of_grid to = *target, from = *source;
    if (role->is_index) {
        for (int64_t row = 0, *place = (int64_t *)(intptr_t)to.start; row < rows; row++, place += to.down)
            for (int64_t k = 0; k < n; k++)
                place[k * to.across] = from.start + row * from.down + k * from.across;
        return;
    }
    if (to.across == 1 && from.across == 1 && n > 1 && n * role->width <= SHORT_BYTES)
        return copy_short_rows(to, from, rows, n * role->width, role->width);
    const int packs = to.across == 1 && to.down == n && n > 1 && (!from.across || from.down == 1);
    const int runs_down = to.across != 1 && to.down == 1 && (rows >= 8 || to.across == rows || rows > 4);
    const int turn = n < 8 ? rows > n && !packs : runs_down;
    const int64_t height = turn ? n : rows, length = turn ? rows : n;
    if (turn) to = turned(to), from = turned(from);
    if (role->width == 1) copy_byte1(to, from, height, length);
    else if (role->width == 2) copy_byte2(to, from, height, length);
    else if (role->width == 4) copy_byte4(to, from, height, length);
    else copy_byte8(to, from, height, length);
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
    static void name(of_grid target, of_grid source, int64_t rows, int64_t n) {                              \
        if (sizeof(T) == 4 && !target.across && target.down == 1 && source.down == n && n < LANES) {         \
            Wide *to = (Wide *)(intptr_t)target.start;                                                       \
            const T *from = (const T *)(intptr_t)source.start;                                               \
            return name##_short(to, from, rows, (int)n);                                                     \
        }                                                                                                    \
        const int64_t depth = target.across && !target.down ? DEPTH : 1;                                     \
        for (int64_t row = 0; row < rows; row += depth) {                                                    \
            Wide *to = (Wide *)(intptr_t)target.start + row * target.down;                                   \
            const T *from = (const T *)(intptr_t)source.start + row * source.down;                           \
            const int64_t deep = of_least(depth, rows - row);                                                \
            int64_t k = 0;                                                                                   \
            if (!target.across) name##_row(to, from, k = n);                                                 \
            for (; k + LANES <= n; k += LANES) name##_columns(to + k, from + k, source.down, deep, LANES);   \
            for (; k + 8 <= n; k += 8) name##_columns(to + k, from + k, source.down, deep, 8);               \
            for (; k < n; k++) name##_columns(to + k, from + k, source.down, deep, 1);                       \
        }                                                                                                    \
    }
typedef void (*folder)(of_grid, of_grid, int64_t, int64_t);
#define DEFINE_FOLDS(T, Wide)                                                                                \
    DEFINE_FOLD(sum_##T, T, Wide, OF_SUM)                                                                    \
    DEFINE_FOLD(product_##T, T, Wide, OF_PRODUCT)                                                            \
    DEFINE_FOLD(max_##T, T, Wide, OF_MAX)                                                                    \
    static const folder folds_##T[] = {0, sum_##T, product_##T, max_##T, max_##T};
DEFINE_FOLDS(float, double)
DEFINE_FOLDS(double, double)
DEFINE_FOLDS(int64_t, int64_t)

static void fold(const of_grid *to, const of_grid *from, int64_t rows, int64_t n, const of_role *role) {
    const folder *folds = role->width == 4 ? folds_float : role->is_real ? folds_double : folds_int64_t;
    folds[role->fold](*to, *from, rows, n);
}

static void round_totals(float *to, const double *from, int64_t n) {
    for (int64_t k = 0; k < n; k++) to[k] = (float)from[k];
}

const of_rectangles OF_FOR_ISA(of_rectangles) = {copy, fold, round_totals};
