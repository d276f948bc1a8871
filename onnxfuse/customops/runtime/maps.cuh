// The loops of a nest that reduces nothing, around a generated function for one element.
#pragma once

#include "device.cuh"

// A thread's registers for one operand: `Depth` packs, all loaded before the first is used.
template <class Operand, int Lanes, int Depth>
struct of_held {
    typedef typename Operand::type T;
    static constexpr int number = Operand::number, lanes = Operand::layout == OF_UNIFORM ? 1 : Lanes;
    of_pack<T, lanes> packs[Depth];
    T element;

    template <class Position>
    OF_INLINE void fetch(int depth, const Position &at) {
        auto &pack = packs[depth];
        if constexpr (Operand::access == OF_STORE) {
        } else if constexpr (lanes == 1) {
            pack.set(0, at.template get<Operand>());
        } else if constexpr (Operand::access == OF_INDEX) {
            OF_UNROLLED for (int k = 0; k < Lanes; k++)
                pack.set(k, at.template get<Operand>() + (u64)k * at.plan.strides[number][0]);
        } else if constexpr (Operand::layout == OF_DENSE) {
            pack.read((const T *)at.plan.start[number] + at.flat);
        } else {
            pack.gather(at.template address<Operand>(), at.plan.strides[number][0]);
        }
    }

    OF_INLINE T &at(int depth, int lane) {
        if constexpr (Operand::access != OF_STORE) element = packs[depth][lane % lanes];
        return element;
    }
    OF_INLINE void keep(int depth, int lane) {
        if constexpr (Operand::access == OF_STORE) packs[depth].set(lane, element);
    }

    template <class Position>
    OF_INLINE void put(int depth, const Position &at) const {
        if constexpr (Operand::access != OF_STORE) {
        } else if constexpr (Lanes == 1) {
            at.template put<Operand>(packs[depth][0]);
        } else if constexpr (Operand::layout == OF_DENSE) {
            packs[depth].write((T *)at.plan.start[number] + at.flat);
        } else {
            packs[depth].scatter(at.template address<Operand>(), at.plan.strides[number][0]);
        }
    }
};

template <auto Element, class... Held>
OF_INLINE void of_compute(int depth, int lane, Held &...held) {
    Element(held.at(depth, lane)...);
    (held.keep(depth, lane), ...);
}

template <auto Element, class Index, class Plan, class... Held>
OF_INLINE void of_one(const Plan &plan, Index flat, Held... held) {
    const of_position<Index, Plan> at(plan, flat);
    (held.fetch(0, at), ...);
    of_compute<Element>(0, 0, held...);
    (held.put(0, at), ...);
}

// Each thread takes `Depth` packs a block's width apart, so that a warp's accesses are contiguous.
template <auto Element, class Index, int Lanes, int Depth, class... Operand>
struct of_map {
    template <class Plan>
    static OF_INLINE void run(const Plan &plan) {
        loop(plan, of_held<Operand, Lanes, Depth>()...);
    }

    template <class Plan, class... Held>
    static OF_INLINE void loop(const Plan &plan, Held... held) {
        typedef of_position<Index, Plan> position;
        constexpr bool flat = Lanes == 1 || ((Operand::layout == OF_DENSE) && ...);
        constexpr Index apart = OF_THREADS * Lanes;
        const Index total = plan.total, step = gridDim.x * apart * Depth;
        for (Index start = blockIdx.x * apart * Depth + threadIdx.x * Lanes; start < total; start += step) {
            unsigned whole = 0;
            OF_UNROLLED for (int depth = 0; depth < Depth; depth++) {
                const position at(plan, start + depth * apart);
                if (at.flat + Lanes > total || !(flat || at.index[0] + Lanes <= (Index)plan.axes[0].size))
                    continue;
                whole |= 1 << depth;
                (held.fetch(depth, at), ...);
            }
            OF_UNROLLED for (int depth = 0; depth < Depth; depth++) {
                if (!(whole >> depth & 1)) continue;
                OF_UNROLLED for (int lane = 0; lane < Lanes; lane++)
                    of_compute<Element>(depth, lane, held...);
                const position at(plan, start + depth * apart);
                (held.put(depth, at), ...);
            }
            // A pack that runs over the end of a row goes element by element.
            if constexpr (Lanes > 1)
                if (whole != (1 << Depth) - 1) OF_ROLLED for (int k = 0; k < Depth * Lanes; k++) {
                    const Index element = start + k / Lanes * apart + k % Lanes;
                    if (!(whole >> k / Lanes & 1) && element < total)
                        of_one<Element>(plan, element, of_held<Operand, 1, 1>()...);
                }
            if (sizeof(Index) < 8) break;
        }
    }
};

// A load that runs along the second axis is read that way into shared memory, and used along the first.
template <class Operand>
struct of_square : of_held<Operand, 1, 1> {
    typedef typename Operand::type T;

    // The odd length keeps a column's elements in different banks.
    static OF_INLINE T &shared(u32 x, u32 y) {
        __shared__ T elements[OF_TILE][OF_TILE + 1];
        return elements[x][y];
    }

    template <class Position>
    OF_INLINE void fill(const Position &at, u32 x, u32 y) {
        if constexpr (Operand::layout == OF_ACROSS) shared(x, y) = at.template get<Operand>();
    }

    template <class Position>
    OF_INLINE void take(const Position &at, u32 x, u32 y) {
        if constexpr (Operand::layout == OF_ACROSS)
            this->packs[0].set(0, shared(x, y));
        else
            this->fetch(0, at);
    }
};

template <auto Element, class Plan, class... Square>
OF_INLINE void of_tiles(const Plan &plan, Square... square) {
    of_position<u32, Plan> at(plan, blockIdx.x);
    const u32 left = at.index[0] * OF_TILE, top = at.index[1] * OF_TILE, lane = threadIdx.x % OF_TILE;
    const auto go = [&](u32 x, u32 y) {
        return (at.index[0] = left + x) < plan.length && (at.index[1] = top + y) < plan.rows;
    };
    constexpr u32 apart = OF_THREADS / OF_TILE;
    OF_UNROLLED for (u32 k = 0; k < OF_TILE; k += apart)
        if (const u32 x = k + threadIdx.x / OF_TILE; go(x, lane)) (square.fill(at, x, lane), ...);
    __syncthreads();
    for (u32 y = threadIdx.x / OF_TILE; y < OF_TILE && go(lane, y); y += apart) {
        (square.take(at, lane, y), ...);
        of_compute<Element>(0, 0, square...);
        (square.put(0, at), ...);
    }
}

template <auto Element, class... Operand, class Plan>
OF_INLINE void of_tiled(const Plan &plan) {
    of_tiles<Element>(plan, of_square<Operand>()...);
}

#define OF_MAP(stem, element, lanes, depth, ...)                    \
    OF_ENTRY(stem##_packs, element##_plan, OF_THREADS) {            \
        of_map<element, u32, lanes, depth, __VA_ARGS__>::run(plan); \
    }                                                               \
    OF_ENTRY(stem##_elements, element##_plan, OF_THREADS) {         \
        of_map<element, u32, 1, 2 * depth, __VA_ARGS__>::run(plan); \
    }                                                               \
    OF_ENTRY(stem##_elements64, element##_plan, OF_THREADS) {       \
        of_map<element, u64, 1, 2 * depth, __VA_ARGS__>::run(plan); \
    }
#define OF_TILES(stem, element, ...) \
    OF_ENTRY(stem##_tiles, element##_plan, OF_THREADS) { of_tiled<element, __VA_ARGS__>(plan); }
