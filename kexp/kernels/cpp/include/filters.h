// A convolution's geometry, and its weight as panels. Every convolution has three spatial axes here; unused ones are 1.
#pragma once
#include "tasks.h"
#include "tile_indirect.h"

namespace kexp {
namespace {

// A transposed convolution is one plain convolution for each phase: the outputs with one remainder by the stride.
struct Axis {
    int64_t kernel, stride, before, dilation, is_transposed;  // `before` is the padding at the start

    int64_t phases() const { return is_transposed ? stride : 1; }
    int64_t advance() const { return is_transposed ? 1 : stride; }  // of the input, between a phase's outputs
    int64_t phase_of(int64_t tap) const { return ((tap * dilation - before) % phases() + phases()) % phases(); }

    // The input that a tap reads for an output of its own phase. Other outputs get a neighbour of theirs.
    int64_t source(int64_t output, int64_t tap) const {
        return is_transposed ? (output + before - tap * dilation) / stride : output * stride - before + tap * dilation;
    }
    int64_t first_source(int64_t output) const { return source(output, is_transposed ? kernel - 1 : 0); }
    int64_t last_source(int64_t output) const { return source(output, is_transposed ? 0 : kernel - 1); }

    // From `source(output, 0)` to the input that a tap of the output's phase reads.
    int64_t shift(int64_t tap) const { return is_transposed ? -(tap * dilation / stride) : tap * dilation; }

    // The most inputs from the first source to the last, for so many neighbouring outputs.
    int64_t extent(int64_t outputs) const {
        const int64_t reach = (kernel - 1) * dilation;
        return (is_transposed ? pieces(outputs - 1 + reach, stride) : (outputs - 1) * stride + reach) + 1;
    }
};

struct Geometry {
    int64_t channels, filters, groups;
    Axis axes[3];

    int64_t taps() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }
    int64_t phases() const { return axes[0].phases() * axes[1].phases() * axes[2].phases(); }
    int64_t depth() const { return channels / groups; }  // the terms that each tap adds to a sum
    bool is_transposed() const { return axes[0].is_transposed; }

    bool suits_winograd() const {
        auto is_plain = [](Axis axis) { return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1; };
        return WINOGRAD && groups == 1 && !is_transposed() && is_plain(axes[1]) && is_plain(axes[2]);
    }
};

// Up to PANEL filters of one group. Its steps are only as wide as its vectors.
struct Panel {
    int64_t first_channel, column, offset;  // `offset` counts the padded columns before it
    int columns;

    int vectors() const { return pieces(columns, LANES); }
    int width() const { return vectors() * LANES; }
};

// The neighbouring panels that one task takes.
struct Band {
    static constexpr int MAX_PANELS = 16;
    int64_t first, count;
};

struct Tap { int64_t at[3]; };

// A view of a packed weight: the geometry, the taps of each phase, a pixel of zeros, and then the panels, in float32.
class Filters {
    char* const memory;

  public:
    const Geometry geometry;

    explicit Filters(const char* packed) : Filters(const_cast<char*>(packed), *reinterpret_cast<const Geometry*>(packed)) {}
    Filters(char* memory, Geometry geometry) : memory(memory), geometry(geometry) {}

    int64_t terms() const { return geometry.taps() * geometry.depth(); }

    // A depthwise kernel takes all filters as one group, since each lane reads a channel of its own.
    int64_t groups() const { return DEPTHWISE ? 1 : geometry.groups; }
    int64_t in_a_group() const { return geometry.filters / groups(); }
    int64_t panels() const { return groups() * pieces(in_a_group(), PANEL); }

    Panel panel(int64_t index) const {
        const int64_t each = pieces(in_a_group(), PANEL), group = index / each, first = index % each * PANEL;
        return {DEPTHWISE ? first : group * geometry.depth(), group * in_a_group() + first,
                group * round_up(in_a_group(), LANES) + first, int(least(PANEL, in_a_group() - first))};
    }

    // Whether over 1% of the weights are zero, as in a causal mask. What they hide must have no effect at all.
    int64_t& is_masked() const { return *reinterpret_cast<int64_t*>(memory + sizeof(Geometry)); }
    int64_t* first_taps() const { return &is_masked() + 1; }  // by phase
    Tap* taps() const { return reinterpret_cast<Tap*>(first_taps() + geometry.phases() + 1); }
    float* zeros() const { return reinterpret_cast<float*>(memory + header_bytes()); }
    float* weights(Panel panel) const { return zeros() + zero_count() + panel.offset * terms(); }

    // For each of the 16 points of Winograd's transform: steps over the taps along the first axis, and the channels.
    int64_t transformed_terms() const { return geometry.axes[0].kernel * geometry.channels; }
    float* transformed(Panel panel) const {
        return zeros() + zero_count() + padded() * terms() + panel.offset * 16 * transformed_terms();
    }

    // Whether a thread that has run so many tasks must expect its next panel from beyond the L2 cache.
    bool is_cold(int64_t tasks_done) const { return tasks_done < panels() || padded() * terms() * sizeof(float) > 256 << 10; }

    int64_t bytes() const {
        const int64_t steps = terms() + (geometry.suits_winograd() ? 16 * transformed_terms() : 0);
        return header_bytes() + (zero_count() + padded() * steps) * sizeof(float);
    }

    // The weight is contiguous, with its axes in torch's order.
    template <class T>
    void pack(const T* weight, int64_t threads) const {
        __builtin_memset(memory, 0, header_bytes() + zero_count() * sizeof(float));
        *reinterpret_cast<Geometry*>(memory) = geometry;
        list_taps();
        const int64_t count = geometry.suits_winograd() ? geometry.filters * terms() : 0;
        int64_t zero_weights = 0;
        for (int64_t i = 0; i < count; i++) zero_weights += broadcast(weight + i)[0] == 0;
        is_masked() = 100 * zero_weights > count;
        Tasks tasks(panels(), threads_for(padded() * terms(), threads));
        parallel(tasks.threads, [&](int thread, int team) {
            tasks.work(thread, team, [&](int64_t index) {
                pack_panel(panel(index), weight);
                if (geometry.suits_winograd()) transform_panel(panel(index));
            });
        });
    }

  private:
    int64_t padded() const { return groups() * round_up(in_a_group(), LANES); }
    int64_t zero_count() const { return round_up(geometry.channels, CACHE_LINE); }
    int64_t header_bytes() const {
        return round_up(sizeof(Geometry) + (geometry.phases() + 2) * sizeof(int64_t) + geometry.taps() * sizeof(Tap), CACHE_LINE);
    }

    // A counting sort by phase.
    void list_taps() const {
        const Axis* const axes = geometry.axes;
        auto tap_at = [&](int64_t i) {
            return Tap{{i / axes[2].kernel / axes[1].kernel, i / axes[2].kernel % axes[1].kernel, i % axes[2].kernel}};
        };
        auto phase_of = [&](Tap tap) {
            int64_t phase = 0;
            for (int axis = 0; axis < 3; axis++) phase = phase * axes[axis].phases() + axes[axis].phase_of(tap.at[axis]);
            return phase;
        };
        for (int64_t i = 0; i < geometry.taps(); i++) first_taps()[phase_of(tap_at(i))]++;
        for (int64_t phase = 0; phase < geometry.phases(); phase++) first_taps()[phase + 1] += first_taps()[phase];
        for (int64_t i = geometry.taps() - 1; i >= 0; i--) taps()[--first_taps()[phase_of(tap_at(i))]] = tap_at(i);
    }

    template <class T>
    void pack_panel(Panel panel, const T* weight) const {
        const int64_t count = geometry.taps(), depth = geometry.depth(), each = geometry.filters / geometry.groups;
        const bool is_turned = geometry.is_transposed() && !DEPTHWISE;  // its weight is channels x filters
        const int64_t filter_stride = is_turned ? count : depth * count, channel_stride = is_turned ? each * count : count;
        weight += is_turned ? panel.first_channel * channel_stride + panel.column % each * count : panel.column * filter_stride;
        for (int64_t channel = 0; channel < depth; channel++) {
            for (int64_t i = 0; i < count; i++) {
                const int64_t* const at = taps()[i].at;
                const T* from = weight + channel * channel_stride +
                                (at[0] * geometry.axes[1].kernel + at[1]) * geometry.axes[2].kernel + at[2];
                float* const to = weights(panel) + (i * depth + channel) * panel.width();
                for (int column = 0; column < panel.width(); column++)
                    to[column] = column < panel.columns ? broadcast(from + column * filter_stride)[0] : 0;
            }
        }
    }

    // G g G^T, for F(2x2, 3x3).
    void transform_panel(Panel panel) const {
        const int64_t plane = geometry.channels * panel.width(), planes = geometry.axes[0].kernel;
        auto spread = [](vec a, vec b, vec c, int point) {
            return point == 0 ? a : point == 3 ? c : 0.5f * (point == 1 ? a + c + b : a + c - b);
        };
        for (int64_t d = 0; d < planes; d++) {
            for (int64_t i = 0; i < plane; i += LANES) {
                const float* const g = weights(panel) + d * 9 * plane + i;
                for (int point = 0; point < 16; point++) {
                    auto row = [&](int h) {
                        return spread(load(g + 3 * h * plane), load(g + (3 * h + 1) * plane), load(g + (3 * h + 2) * plane), point % 4);
                    };
                    store(transformed(panel) + (point * planes + d) * plane + i, spread(row(0), row(1), row(2), point / 4));
                }
            }
        }
    }
};

}  // namespace
}  // namespace kexp
