// Group norm, in two passes. The first sums x and its square in float64, which holds such a square exactly, so that
// one pass gives the variance. The second calls epilogue(normalised, row, column, count) for every vector, where a row
// runs along the axis that is last in memory: the channels of a pixel, or the pixels of a channel.
#pragma once
#include "doubles.h"
#include "rows.h"

namespace kexp {
namespace {

template <class Number>
struct Moments {
    Number sum, squares;

    KEXP_INLINE void add(Number more, Number more_squares) { sum = sum + more, squares = squares + more_squares; }
};

KEXP_INLINE void take(Moments<Doubles>& moments, vec value) {
    const Doubles wide = as_doubles(value);
    moments.add(wide, wide.squared());
}

// (x - mean) * factor + rest is x normalised, where `rest` makes up for rounding the mean to float32.
struct Standard {
    float mean, factor, rest;

    KEXP_INLINE Standard(Moments<double> moments, double count, double eps) {
        const double exact = moments.sum / count, variance = moments.squares / count - exact * exact;
        const double inverse = 1 / __builtin_sqrt((variance < 0 ? 0 : variance) + eps);
        mean = exact, factor = inverse, rest = (mean - exact) * inverse;
    }
};

template <class T, class Epilogue>
struct GroupNorm {
    const T *x, *weight, *bias;  // the last two may be null
    int64_t batch, channels, pixels, groups;
    double eps;
    Epilogue epilogue;

    KEXP_INLINE vec weights(int64_t channel, int count) const { return weight ? load(weight + channel, count) : splat(1); }
    KEXP_INLINE vec biases(int64_t channel, int count) const { return bias ? load(bias + channel, count) : vec{}; }

    // Each group of a sample is one run of memory.
    void channels_first(int64_t available) const {
        const int64_t members = channels / groups, size = members * pixels;
        Moments<double> parts[2][MAX_THREADS];  // runs take turns, so that one barrier is enough for each
        for_rows<0>(batch * groups, size, available, 0, true, [&](int64_t first, int64_t last, Share share, float*) {
            const GroupNorm own = *this;  // a copy stays in registers across the stores
            for (int64_t run = first, sample = first / groups, group = first % groups; run < last; run++) {
                const T* const from = x + run * size;
                Moments<Doubles> lanes[2] = {};
                share.sweep<2, 2>([&](int64_t column, int count, int step) KEXP_LAMBDA {
                    prefetch(from + column, AHEAD_BYTES);
                    take(lanes[step], load(from + column, count));
                });
                Moments<double> all{(lanes[0].sum + lanes[1].sum).total(), (lanes[0].squares + lanes[1].squares).total()};
                if (share.team > 1) {
                    parts[run % 2][share.thread] = all, all = {};
                    share.exchange->barrier.wait(share.team);
                    for (int other = 0; other < share.team; other++)
                        all.add(parts[run % 2][other].sum, parts[run % 2][other].squares);
                }
                own.write_run(from, Standard(all, size, eps), share, sample, group * members);
                if (++group == groups) group = 0, sample++;
            }
        });
    }

    KEXP_INLINE void write_run(const T* from, Standard standard, Share share, int64_t sample, int64_t channel) const {
        if (pixels == 1) {  // both layouts are the same then, and a row runs along the channels
            return share.sweep<2, 1>([&](int64_t i, int count, int) KEXP_LAMBDA {
                const vec normal = (load(from + i, count) - standard.mean) * standard.factor + standard.rest;
                epilogue(normal * weights(channel + i, count) + biases(channel + i, count), sample, channel + i, count);
            });
        }
        for (int64_t member = share.begin ? share.begin / pixels : 0; member * pixels < share.end; member++) {
            const int64_t start = member * pixels, row = sample * channels + channel + member;
            const vec own = weight ? broadcast(weight + channel + member) : splat(1), scale = own * standard.factor;
            const vec shift = own * standard.rest + (bias ? broadcast(bias + channel + member) : vec{});
            const Share part{most(0, share.begin - start), least(pixels, share.end - start)};
            part.sweep<2, 1>([&](int64_t pixel, int count, int) KEXP_LAMBDA {
                prefetch(from + start + pixel, AHEAD_BYTES);
                epilogue((load(from + start + pixel, count) - standard.mean) * scale + shift, row, pixel, count);
            });
        }
    }

    // Threads take whole samples or, where those are few, share the pixels of each. False if there is no memory.
    bool channels_last(int64_t available) const {
        const RowPlan plan(batch, pixels * channels, true, available);
        const int64_t padded = round_up(channels, 16), slots = padded / LANES;
        const int64_t bytes = slots * sizeof(Moments<Doubles>) + 3 * padded * sizeof(float);
        const int64_t room = bytes + round_up(2 * groups * sizeof(Moments<double>), 64);
        char* const memory = (char*)aligned_alloc(64, plan.threads * room);
        if (!memory) return false;
        auto parts_of = [&](int thread, int64_t sample) {
            return (Moments<double>*)(memory + thread * room + bytes) + sample % 2 * groups;
        };
        Barrier barrier;
        parallel(plan.threads, [&](int thread, int team) {
            auto* const sums = (Moments<Doubles>*)(memory + thread * room);
            float *const means = (float*)(sums + slots), *const factors = means + padded, *const rests = factors + padded;
            const int sharing = plan.shared ? team : 1, place = plan.shared ? thread : 0;
            const int64_t members = channels / groups, last = plan.shared ? batch : batch * (thread + 1) / team;
            for (int64_t sample = plan.shared ? 0 : batch * thread / team; sample < last; sample++) {
                const int64_t begin = sample * pixels + pixels * place / sharing;
                const int64_t end = sample * pixels + pixels * (place + 1) / sharing;
                sum_pixels(sums, parts_of(thread, sample), begin, end);
                if (sharing > 1) barrier.wait(team);
                for (int64_t group = 0; group < groups; group++) {
                    Moments<double> all = {};
                    for (int other = thread - place; other < thread - place + sharing; other++)
                        all.add(parts_of(other, sample)[group].sum, parts_of(other, sample)[group].squares);
                    const Standard standard(all, members * pixels, eps);
                    for (int64_t i = group * members; i < (group + 1) * members; i++)
                        means[i] = standard.mean, factors[i] = standard.factor, rests[i] = standard.rest;
                }
                write_pixels(means, factors, rests, begin, end);
            }
        });
        free(memory);
        return true;
    }

    void sum_pixels(Moments<Doubles>* sums, Moments<double>* by_group, int64_t begin, int64_t end) const {
        constexpr int BLOCK = 8;  // pixels that are summed in registers
        const int ahead = most(AHEAD_BYTES, least(BLOCK * channels * sizeof(T), 1 << 20));
        const Share row{0, channels};
        for (int64_t slot = 0; slot * LANES < channels; slot++) sums[slot] = Moments<Doubles>{};
        for (int64_t first = begin; first < end; first += BLOCK) {
            row.sweep<1, 1>([&](int64_t channel, int count, int) KEXP_LAMBDA {
                Moments<Doubles> block = {};
                for (int64_t pixel = first; pixel < least(end, first + BLOCK); pixel++) {
                    prefetch(x + pixel * channels + channel, ahead);
                    take(block, load(x + pixel * channels + channel, count));
                }
                sums[channel / LANES].add(block.sum, block.squares);
            });
        }
        for (int64_t group = 0, channel = 0, members = channels / groups; group < groups; group++) {
            Moments<double> all = {};
            for (; channel < (group + 1) * members; channel++)
                all.add(sums[channel / LANES].sum[channel % LANES], sums[channel / LANES].squares[channel % LANES]);
            by_group[group] = all;
        }
    }

    // The weight and the bias are folded into `factors` and `rests` first.
    void write_pixels(const float* means, float* factors, float* rests, int64_t begin, int64_t end) const {
        const GroupNorm own = *this;
        const Share row{0, channels};
        row.sweep<1, 1>([&](int64_t i, int count, int) KEXP_LAMBDA {
            store(factors + i, load(factors + i, count) * weights(i, count));
            store(rests + i, load(rests + i, count) * weights(i, count) + biases(i, count));
        });
        for (int64_t pixel = begin; pixel < end; pixel++) {
            row.sweep<2, 1>([&](int64_t i, int count, int) KEXP_LAMBDA {
                prefetch(own.x + pixel * own.channels + i, AHEAD_BYTES);
                const vec centred = load(own.x + pixel * own.channels + i, count) - load(means + i, count);
                own.epilogue(centred * load(factors + i) + load(rests + i), pixel, i, count);
            });
        }
    }
};

}  // namespace
}  // namespace kexp
