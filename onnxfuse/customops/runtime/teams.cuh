// The loops of a nest that reduces. A team of threads takes each row through all of the generated passes.
//
// A held row is loaded once, into registers; its one reduced axis is the plan's first. A streamed row may
// have any length and axes, and each pass loads it again.
#pragma once

#include "device.cuh"
#include "folds.h"

template <class T>
OF_INLINE T of_combine(int fold, T a, T b) {
    return OF_COMBINE(fold, a, b);
}
OF_INLINE i64 of_combine(int fold, i64 a, i64 b) {
    return fold >= OF_MAX ? OF_COMBINE(OF_PEAK, a, b) : OF_COMBINE(fold, (u64)a, (u64)b);
}

OF_INLINE u64 *of_exchange() {
    __shared__ u64 words[OF_MOST_THREADS];
    return words;
}

// One of the elements that a thread holds.
struct of_slot {
    int number;
    bool exists;
};

// `Slots` is how many elements of each operand a thread holds, in packs of `Lanes`; 0 if the row is streamed.
template <class Plan, class Index, int Lanes, int Slots>
struct of_team {
    static constexpr int lanes = Lanes, slots = Slots;
    typedef of_position<Index, Plan> position;
    const Plan &plan;
    const bool together = Slots || plan.together;
    const u32 size = plan.team, columns = plan.columns;
    const u32 member = threadIdx.x >> __ffs(columns) - 1 & size - 1;
    Index part, row;
    // A team past the last row goes through the motions, for the sake of the barriers.
    const bool active = row < plan.rows;
    const Index length = active ? plan.length : 0;
    const position base{plan, active ? row * (Index)(plan.length + !plan.length) : 0};

    OF_INLINE of_team(const Plan &plan, Index block, Index part)
        : plan(plan),
          part(part),
          row(block * (blockDim.x >> __ffs(size) - 1) + ((threadIdx.x & -(size * columns)) >> __ffs(size) - 1) +
              (threadIdx.x & columns - 1)) {}

    // Where in the row a slot's element is. A warp's packs are contiguous.
    OF_INLINE int place(int slot) const { return (slot / Lanes * size + member) * Lanes + slot % Lanes; }
    OF_INLINE bool leads() const { return active && !member; }

    template <class Pass>
    OF_INLINE void each(unsigned stores, Pass pass) const {
        if constexpr (Slots) {
            OF_UNROLLED for (int slot = 0; slot < Slots; slot++) pass(of_slot{slot, place(slot) < (int)length});
        } else if (stores & plan.wanted) {
            const Index step = size * plan.parts;
            _Pragma("unroll 2") for (Index k = part * size + member; k < length; k += step)
                pass(position(plan, base.flat + k));
        }
    }

    template <class Pass>
    OF_INLINE void once(unsigned stores, Pass pass) const {
        if (leads() && stores & plan.wanted) pass();
    }
    template <class Operand>
    OF_INLINE auto first() const {
        return base.template get<Operand>();
    }
    template <class Operand>
    OF_INLINE void put_first(typename Operand::type value) const {
        base.template put<Operand>(value);
    }

    // Every member gets the same bits: first within warps, and then across them.
    template <class T>
    OF_INLINE T combined(int fold, T value) const {
        const u32 span = size * columns;
        for (u32 distance = columns; distance < span && distance < 32; distance *= 2) {
            const T other = __shfl_xor_sync(~0u, value, distance);
            value = threadIdx.x & distance ? of_combine(fold, other, value) : of_combine(fold, value, other);
        }
        if (span <= 32) return value;
        *(T *)&of_exchange()[threadIdx.x] = value;
        __syncthreads();
        const u64 *warps = of_exchange() + (threadIdx.x & -span) + threadIdx.x % 32;
        value = *(const T *)warps;
        for (u32 k = 32; k < span; k += 32) value = of_combine(fold, value, *(const T *)(warps + k));
        __syncthreads();
        return value;
    }
};

// A thread's part of one operand's row.
template <class Operand, class Team>
struct of_row {
    typedef typename Operand::type T;
    static constexpr int packs = Team::slots / Team::lanes;
    const Team &team;
    of_pack<T, Team::lanes> held[packs + !packs];

    OF_INLINE of_row(const Team &team) : team(team) {
        if constexpr (packs && Operand::layout == OF_UNIFORM) {
            held[0].lane[0] = team.template first<Operand>();
        } else if constexpr (Operand::access != OF_STORE) {
            OF_UNROLLED for (int k = 0; k < packs; k++) {
                const int place = team.place(k * Team::lanes);
                if constexpr (Operand::access == OF_INDEX)
                    held[k].count_from(team.template first<Operand>() + (u64)place * stride(), stride());
                else
                    held[k].gather(address(place), stride(), (int)team.length - place);
            }
        }
    }

    OF_INLINE i64 stride() const { return team.plan.strides[Operand::number][0]; }
    OF_INLINE T *address(int place) const {
        return team.base.template address<Operand>() + (place < (int)team.length ? place * (int)stride() : 0);
    }

    OF_INLINE T operator[](of_slot at) const {
        const int slot = Operand::layout == OF_UNIFORM ? 0 : at.number;
        return held[slot / Team::lanes].lane[slot % Team::lanes];
    }
    OF_INLINE T operator[](const typename Team::position &at) const { return at.template get<Operand>(); }
    OF_INLINE void put(of_slot at, T value) {
        held[at.number / Team::lanes].lane[at.number % Team::lanes] = value;
    }
    OF_INLINE void put(const typename Team::position &at, T value) { at.template put<Operand>(value); }

    OF_INLINE void finish() const {
        OF_UNROLLED for (int k = 0; k < packs; k++) {
            const int place = team.place(k * Team::lanes);
            held[k].scatter(address(place), stride(), (int)team.length - place);
        }
    }
};

template <class Operand, int Fold, class Team>
struct of_total {
    typedef typename Operand::type T;
    const Team &team;
    T value;

    OF_INLINE of_total(const Team &team, T identity) : team(team), value(identity) {}
    OF_INLINE void put(of_slot at, T element) { value = at.exists ? of_combine(Fold, value, element) : value; }
    OF_INLINE void put(const typename Team::position &, T element) { value = of_combine(Fold, value, element); }

    OF_INLINE T &partial(u64 parts, u64 part) const {
        const auto &plan = team.plan;
        return *(T *)((u64 *)plan.partials + ((Operand::number - plan.loads) * plan.rows + team.row) * parts +
                      part);
    }

    OF_INLINE void finish() {
        const auto &plan = team.plan;
        if (!Team::slots && !plan.start[Operand::number]) return;
        if (!Team::slots && team.active)
            for (u32 k = team.member; k < plan.gathered; k += team.size)
                value = of_combine(Fold, value, partial(plan.gathered, k));
        value = team.combined(Fold, value);
        if (!team.leads()) return;
        if (!Team::slots && plan.parts > 1)
            partial(plan.parts, team.part) = value;
        else
            team.template put_first<Operand>(value);
    }
};

// There are few blocks if a row has parts, so that division is short.
#define OF_TEAMS(name, row, Index, lanes, slots)                                                   \
    OF_ENTRY(name, row##_plan, OF_MOST_THREADS) {                                                  \
        for (Index work = blockIdx.x; work < plan.total; work += gridDim.x) {                      \
            const bool parted = !(slots) && plan.parts > 1;                                        \
            const Index block = parted ? (u32)work / (u32)plan.parts : work;                       \
            row(of_team<row##_plan, Index, lanes, slots>(plan, block, parted ? work - block * (Index)plan.parts : 0)); \
        }                                                                                          \
    }

#define OF_REDUCE(stem, row, lanes, slots)         \
    OF_TEAMS(stem##_held, row, u32, lanes, slots)  \
    OF_TEAMS(stem##_streamed, row, u32, 1, 0)      \
    OF_TEAMS(stem##_streamed64, row, u64, 1, 0)
