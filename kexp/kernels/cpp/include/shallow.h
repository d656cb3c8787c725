// A convolution whose taps have few channels each. A loop for each tap would be too short, so the padding is put in
// memory: every term of a sum is then at a fixed offset from its pixel, in either layout, and one loop takes them all.
#pragma once
#include "conv.h"

namespace kexp {
namespace {

constexpr int64_t MAX_SHALLOW_CHANNELS = 16, MAX_SHALLOW_TERMS = 32;  // of a group, and of a whole sum; either will do

// The input under a box, with its padding, in float32 and with the same strides for every box.
template <class T>
class PaddedWindow {
    const Image<T> x;
    const Geometry geometry;

  public:
    const bool is_copied;
    const float* data = reinterpret_cast<const float*>(x.data);  // of the pixel at `first`
    int64_t first[4] = {}, stride[4], channel_stride = 1;

    PaddedWindow(Image<T> x, Geometry geometry, const int64_t* out_size, Boxes boxes)
        : x(x), geometry(geometry), is_copied(needs_copy(x, geometry, out_size)), copy(is_copied ? lay_out(boxes) + LANES : 0) {
        for (int axis = 0; !is_copied && axis < 4; axis++) stride[axis] = x.stride[axis];
    }

    static bool needs_copy(const Image<T>& x, const Geometry& geometry, const int64_t* out_size) {
        const Box read = under(geometry, Box{{}, {out_size[0], out_size[1], out_size[2], out_size[3]}});
        for (int axis = 1; axis < 4; axis++)
            if (read.first[axis] < 0 || read.end(axis) > x.size[axis]) return true;
        return Window<T>::needs_copy(x);
    }

    void move_under(Box box) {
        if (!is_copied) return;
        const Box held = under(geometry, box);
        data = copy.data;
        for (int axis = 0; axis < 4; axis++) first[axis] = held.first[axis];
        for (int64_t n = 0; n < held.count[0]; n++)
            for (int64_t d = 0; d < held.count[1]; d++) copy_plane(copy.data + n * stride[0] + d * stride[1], held, first[0] + n, first[1] + d);
    }

  private:
    Scratch<float> copy;

    bool is_interleaved() const { return x.channel_stride == 1 && x.stride[3] == geometry.channels; }

    // A line of pixels keeps its channels last if x has them so, and is otherwise one run for each channel.
    int64_t lay_out(Boxes boxes) {
        auto extent = [&](int axis) { return geometry.axes[axis - 1].extent(boxes.longest(axis)); };
        stride[3] = is_interleaved() ? geometry.channels : 1, channel_stride = is_interleaved() ? 1 : extent(3);
        stride[2] = extent(3) * geometry.channels, stride[1] = extent(2) * stride[2], stride[0] = extent(1) * stride[1];
        return boxes.longest(0) * stride[0];
    }

    // A store may run over into what is written later.
    void copy_plane(float* line, Box held, int64_t n, int64_t d) const {
        const int64_t runs = is_interleaved() ? 1 : geometry.channels, step = is_interleaved() ? 1 : x.stride[3];
        const int64_t start = most(held.first[3], 0), length = held.count[3] * stride[3];
        const int64_t before = least(start - held.first[3], held.count[3]) * stride[3];
        const int64_t inside = most(least(held.end(3), x.size[3]) - start, 0) * stride[3];
        for (int64_t h = held.first[2]; h < held.end(2); h++, line += stride[2]) {
            const int64_t count = uint64_t(d) < uint64_t(x.size[1]) && uint64_t(h) < uint64_t(x.size[2]) ? inside : 0;
            for (int64_t run = 0; run < runs; run++) {
                const T* const from = x.data + n * x.stride[0] + d * x.stride[1] + h * x.stride[2] + start * x.stride[3] + run * x.channel_stride;
                float* const to = line + run * channel_stride;
                int64_t i = 0;
                for (; i < before; i += LANES) store(to + i, vec{});
                if (step == 1) {
                    for (i = 0; i < count; i += LANES) store(to + before + i, load(from + i, least(count - i, LANES)));
                } else {
                    for (i = 0; i < count; i++) to[before + i] = broadcast(from + i * step)[0];
                }
                for (i += before; i < length; i += LANES) store(to + i, vec{});
            }
        }
    }
};

constexpr int NARROW_ROWS = 8;  // of a tile with under TILE_VECTORS: so many sums hide the latency of a multiply-add
constexpr int STRIP_ROWS = NARROW_ROWS * TILE_ROWS;
static_assert(TILE_ROWS <= NARROW_ROWS);

// sums[row][column] (+)= the sum over steps of pixels[row][first + offsets[step]] * w[step][column].
// The last tile is whole too: it repeats the last pixel, into rows of `sums` that nobody reads.
struct Strip {
    const float* const* pixels;
    int64_t rows, first;
    const int64_t* offsets;
    int64_t steps;
    const float* w;
    float* sums;
    bool accumulate;
};

template <int vectors = TILE_VECTORS>
__attribute__((noinline)) void multiply_strip(int wanted_vectors, const Strip& strip, Wishes& wishes) {
    if constexpr (vectors > 1)
        if (wanted_vectors < vectors) return multiply_strip<vectors - 1>(wanted_vectors, strip, wishes);
    constexpr int ROWS = vectors < TILE_VECTORS ? NARROW_ROWS : TILE_ROWS;
    const int share = uint32_t(wishes.count) / uint32_t(pieces(strip.rows, ROWS)) + 1;
    float* out = strip.sums;
    for (int64_t first_row = 0, fetched = 0; first_row < strip.rows; first_row += ROWS) {
        for (const int64_t end = least(fetched + share, wishes.count); fetched < end; fetched++) wishes.fetch(fetched);
        vec sums[ROWS][vectors];
        const float* pixels[ROWS];
        KEXP_UNROLL for (int row = 0; row < ROWS; row++) {
            pixels[row] = strip.pixels[least(first_row + row, strip.rows - 1)] + strip.first;
            KEXP_UNROLL for (int v = 0; v < vectors; v++) sums[row][v] = vec{};
        }
        const float* w = strip.w;
        for (const int64_t *offset = strip.offsets, *const end = offset + strip.steps; offset != end; offset++) {
            vec columns[vectors];
            KEXP_UNROLL for (int v = 0; v < vectors; v++, w += LANES) columns[v] = load(w);
            KEXP_UNROLL for (int row = 0; row < ROWS; row++) {
                const vec value = splat(pixels[row][*offset]);
                KEXP_UNROLL for (int v = 0; v < vectors; v++) sums[row][v] += value * columns[v];
            }
        }
        const bool accumulate = strip.accumulate;
        KEXP_UNROLL for (int row = 0; row < ROWS; row++)
            KEXP_UNROLL for (int v = 0; v < vectors; v++, out += LANES) store(out, accumulate ? sums[row][v] + load(out) : sums[row][v]);
    }
    wishes.count = 0;
}

// A strip of pixels goes through all panels of a band, so that the output is written in the order of its memory.
template <class T, class Out>
class ShallowWorker {
    const Filters filters;
    const Geometry geometry = filters.geometry;
    const Image<T> x;
    const Boxes boxes;
    const int64_t block_depth;
    PaddedWindow<T> window;
    Writer<Out> writer;
    Scratch<int64_t> offsets{geometry.taps() * geometry.depth()}, phase_ends{geometry.phases()};
    Scratch<int32_t> places{boxes.most_pixels};  // of each pixel in the box, phase by phase
    Scratch<const float*> pointers{boxes.most_pixels};
    Scratch<float> sums{STRIP_ROWS * PANEL};
    Wishes wishes;
    Backlog next_input;
    int64_t current = -1, first_row = 0, pixels = 0;

  public:
    ShallowWorker(const ConvCall<T, Out>& call, Boxes boxes)
        : filters(call.packed), x(call.x), boxes(boxes), block_depth(call.block_depth), window(x, geometry, call.out.size, boxes),
          writer(call.out, geometry.filters, call.epilogue, boxes.most_pixels) {
        for (int64_t tap = 0, *to = offsets.data; tap < geometry.taps(); tap++) {
            int64_t offset = 0;
            for (int axis = 0; axis < 3; axis++) offset += geometry.axes[axis].shift(filters.taps()[tap].at[axis]) * window.stride[axis + 1];
            for (int64_t channel = 0, depth = geometry.depth(); channel < depth; channel++) *to++ = offset + channel * window.channel_stride;
        }
    }

    void run(int64_t box, Band band) {
        if (box != current) {
            prepare(boxes[current = box]);
            next_input = input_backlog(x, geometry, boxes[least(box + 1, boxes.count - 1)], pixels * filters.panels());
        }
        writer.begin(filters, band);
        Backlog own_output = writer.backlog(first_row, pixels, pixels);
        const int64_t depth = geometry.depth();
        for (int64_t phase = 0, begin = 0; phase < geometry.phases(); begin = phase_ends.data[phase++]) {
            const int64_t first_step = filters.first_taps()[phase] * depth, steps = filters.first_taps()[phase + 1] * depth - first_step;
            for (int64_t row = begin; row < phase_ends.data[phase]; row += STRIP_ROWS) {
                const int64_t rows = least(STRIP_ROWS, phase_ends.data[phase] - row);
                for (int member = 0; member < band.count; member++) {
                    own_output.advance(wishes, rows), next_input.advance(wishes, rows);
                    multiply(writer.select(member), row, rows, first_step, steps);
                    writer.write(sums.data, places.data + row, rows, first_row);
                }
            }
        }
        writer.flush(first_row, pixels);
    }

  private:
    void prepare(Box box) {
        window.move_under(box);
        first_row = flat_index(box.first, boxes.size), pixels = box.pixels();
        int64_t end = 0;
        for (int64_t phase = 0; phase < geometry.phases(); phase_ends.data[phase++] = end) {
            const Box part = phase_of(geometry, box, phase);
            list_places(places.data + end, geometry, box, part);
            list_pointers(pointers.data + end, part);
            end += part.pixels();
        }
    }

    void list_pointers(const float** to, Box part) const {
        const float* corner = window.data + (part.first[0] - window.first[0]) * window.stride[0];
        int64_t step[4] = {window.stride[0]};
        for (int axis = 1; axis < 4; axis++) {
            const Axis along = geometry.axes[axis - 1];
            corner += (along.source(part.first[axis], 0) - window.first[axis]) * window.stride[axis];
            step[axis] = along.advance() * window.stride[axis];
        }
        for (int64_t n = 0; n < part.count[0]; n++) {
            for (int64_t d = 0; d < part.count[1]; d++) {
                for (int64_t h = 0; h < part.count[2]; h++) {
                    const float* pixel = corner + n * step[0] + d * step[1] + h * step[2];
                    for (int64_t w = 0; w < part.count[3]; w++, pixel += step[3]) *to++ = pixel;
                }
            }
        }
    }

    // A phase with no tap has one piece, of zeros.
    void multiply(Panel panel, int64_t row, int64_t rows, int64_t first_step, int64_t steps) {
        const int64_t most_steps = depth_of(panel, block_depth);
        const int64_t piece = steps <= most_steps ? most_steps : pieces(steps, pieces(steps, most_steps));
        const float* const w = filters.weights(panel) + first_step * panel.width();
        for (int64_t step = 0; step < most(steps, 1); step += piece) {
            const Strip strip{pointers.data + row, rows, panel.first_channel * window.channel_stride, offsets.data + first_step + step,
                              least(piece, steps - step), w + step * panel.width(), sums.data, step > 0};
            multiply_strip(panel.vectors(), strip, wishes);
        }
    }
};

// False where `convolve_directly` is faster.
template <class T, class Out>
bool convolve_shallow(const ConvCall<T, Out>& call) {
    const Filters filters(call.packed);
    if (filters.geometry.depth() > MAX_SHALLOW_CHANNELS && filters.terms() > MAX_SHALLOW_TERMS) return false;
    convolve_with<ShallowWorker>(call, band_of(filters, call.out));
    return true;
}

}  // namespace
}  // namespace kexp
