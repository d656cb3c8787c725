// How a convolution cuts its output into boxes, reads the input under a box, and writes a box's results.
#pragma once
#include "conv_call.h"
#include "filters.h"
#include "stage.h"

namespace kexp {
namespace {

struct Box {
    int64_t first[4], count[4];

    int64_t pixels() const { return count[0] * count[1] * count[2] * count[3]; }
    int64_t end(int axis) const { return first[axis] + count[axis]; }
};

inline int64_t flat_index(const int64_t* at, const int64_t* size) {
    return ((at[0] * size[1] + at[1]) * size[2] + at[2]) * size[3] + at[3];
}

// Cuts a grid into nearly equal boxes of at most `limit` pixels. The pixels of each have consecutive flat indices.
struct Boxes {
    int64_t size[4], parts, count, most_pixels;
    int axis = 3;  // the one that is cut: those inside it are whole, and those outside it have one index in each box

    Boxes(const int64_t* grid, int64_t limit) : size{grid[0], grid[1], grid[2], grid[3]} {
        int64_t inner = 1;
        while (axis > 0 && inner * size[axis] <= limit) inner *= size[axis--];
        count = parts = pieces(size[axis], limit / inner);
        for (int outer = 0; outer < axis; outer++) count *= size[outer];
        most_pixels = pieces(size[axis], parts) * inner;
    }

    // Smaller boxes, down to `fewest` pixels, until each thread has an even share of the tasks.
    static Boxes shared(const int64_t* grid, int64_t limit, int64_t fewest, int64_t tasks_per_box, int threads) {
        for (Boxes boxes(grid, limit);; boxes = Boxes(grid, boxes.most_pixels - 1)) {
            const int64_t tasks = boxes.count * tasks_per_box;
            if (16 * round_up(tasks, threads) <= 17 * tasks || boxes.most_pixels <= fewest) return boxes;
        }
    }

    Box operator[](int64_t index) const {
        Box box{{}, {size[0], size[1], size[2], size[3]}};
        const int64_t part = index % parts;
        box.first[axis] = size[axis] * part / parts;
        box.count[axis] = size[axis] * (part + 1) / parts - box.first[axis];
        index /= parts;
        for (int outer = axis - 1; outer >= 0; index /= size[outer--]) box.first[outer] = index % size[outer], box.count[outer] = 1;
        return box;
    }

    int64_t longest(int along) const { return along < axis ? 1 : along == axis ? pieces(size[axis], parts) : size[along]; }
};

// The pixels that a box of the output reads, with those of the padding.
inline Box under(const Geometry& geometry, Box box) {
    for (int axis = 1; axis < 4; axis++) {
        const Axis along = geometry.axes[axis - 1];
        const int64_t first = along.first_source(box.first[axis]), end = along.last_source(box.end(axis) - 1) + 1;
        box.first[axis] = first, box.count[axis] = end - first;
    }
    return box;
}

inline Box clipped(Box box, const int64_t* size) {
    for (int axis = 1; axis < 4; axis++) {
        const int64_t first = most(box.first[axis], 0), end = least(box.end(axis), size[axis]);
        box.first[axis] = first, box.count[axis] = most(end - first, 0);
    }
    return box;
}

// A box's pixels of one phase. They are a number of phases apart.
inline Box phase_of(const Geometry& geometry, Box box, int64_t phase) {
    Box part = box;
    for (int axis = 3; axis > 0 && geometry.is_transposed(); axis--) {
        const int64_t count = geometry.axes[axis - 1].phases();
        part.first[axis] += (phase % count + count - box.first[axis] % count) % count;
        part.count[axis] = pieces(box.end(axis) - part.first[axis], count), phase /= count;
    }
    return part;
}

// The flat index in the box of each pixel of a phase.
inline void list_places(int32_t* to, const Geometry& geometry, Box box, Box part) {
    auto along = [&](int axis, int64_t i) { return part.first[axis] - box.first[axis] + i * geometry.axes[axis - 1].phases(); };
    const int32_t step = geometry.axes[2].phases();
    for (int64_t n = 0; n < part.count[0]; n++) {
        for (int64_t d = 0; d < part.count[1]; d++) {
            for (int64_t h = 0; h < part.count[2]; h++) {
                const int64_t at[4] = {n, along(1, d), along(2, h), along(3, 0)};
                for (int32_t w = 0, place = flat_index(at, box.count); w < part.count[3]; w++, place += step) *to++ = place;
            }
        }
    }
}

// What a later box will read of a channels-first input and earlier ones did not: roughly, the deepest plane under it.
template <class T>
Backlog input_backlog(const Image<T>& x, const Geometry& geometry, Box box, int64_t rows) {
    const Box read = clipped(under(geometry, box), x.size);
    if (x.stride[3] != 1 || !read.pixels()) return {};
    const T* start = x.data + read.first[0] * x.stride[0] + (read.end(1) - 1) * x.stride[1] + read.first[2] * x.stride[2];
    const int64_t length = read.count[3] * (read.count[3] == x.stride[2] ? read.count[2] : 1), size = sizeof(T);
    return {start + read.first[3], geometry.channels, x.channel_stride * size, length * size, rows};
}

// The input under a box, in float32 with its channels last: the input itself if it is that already, or else a copy.
template <class T>
class Window {
    const Image<T> x;
    const Geometry geometry;

  public:
    const bool is_copied = needs_copy(x);
    const float* data;  // of the first pixel of `held`
    Box held;           // any other pixel is padding
    int64_t stride[4];

    // `longest` bounds the sizes of the boxes.
    Window(Image<T> x, Geometry geometry, const int64_t* longest) : x(x), geometry(geometry), copy(is_copied ? room(longest) : 0) {
        data = reinterpret_cast<const float*>(x.data);
        for (int axis = 0; axis < 4; axis++) held.first[axis] = 0, held.count[axis] = x.size[axis], stride[axis] = x.stride[axis];
    }

    static bool needs_copy(const Image<T>& x) { return !same<T, float> || x.channel_stride != 1; }

    bool holds(int axis, int64_t index) const { return uint64_t(index - held.first[axis]) < uint64_t(held.count[axis]); }
    int64_t offset(int axis, int64_t index) const { return (index - held.first[axis]) * stride[axis]; }

    Backlog backlog(Box box, int64_t rows) const { return is_copied ? input_backlog(x, geometry, box, rows) : Backlog{}; }

    // Pointers to `count` pixels along the width, `step` apart and from `at` on. Those of the padding are `zeros`.
    KEXP_INLINE void list_line(const float** to, int64_t count, const int64_t (&at)[4], int64_t step, const float* zeros) const {
        int64_t i = 0, w = at[3];
        if (holds(1, at[1]) && holds(2, at[2])) {
            for (; i < count && w < held.first[3]; i++, w += step) to[i] = zeros;
            const float* pixel = data + offset(0, at[0]) + offset(1, at[1]) + offset(2, at[2]) + offset(3, w);
            const int64_t left = most(held.end(3) - w, 0), end = least(count, i + (step == 1 ? left : pieces(left, step)));
            const int64_t pixel_step = step * stride[3];
            KEXP_UNROLL for (; i < end; i++, pixel += pixel_step) to[i] = pixel;
        }
        for (; i < count; i++) to[i] = zeros;
    }

    void move_under(Box box) {
        if (!is_copied) return;
        held = clipped(under(geometry, box), x.size), data = copy.data;
        stride[3] = geometry.channels;
        for (int axis = 2; axis >= 0; axis--) stride[axis] = stride[axis + 1] * held.count[axis + 1];
        float* to = copy.data;
        for (int64_t n = held.first[0]; n < held.end(0); n++)
            for (int64_t d = held.first[1]; d < held.end(1); d++)
                for (int64_t h = held.first[2]; h < held.end(2); h++, to += stride[2])
                    copy_line(to, x.data + n * x.stride[0] + d * x.stride[1] + h * x.stride[2] + held.first[3] * x.stride[3]);
    }

  private:
    Scratch<float> copy;

    int64_t room(const int64_t* longest) const {
        int64_t floats = longest[0] * geometry.channels;
        for (int axis = 1; axis < 4; axis++) floats *= least(geometry.axes[axis - 1].extent(longest[axis]), x.size[axis]);
        return floats + LANES;
    }

    // A store may run over into the next pixel, which is written later.
    __attribute__((noinline))
    void copy_line(float* to, const T* from) const {
        const int64_t channels = geometry.channels, step = x.stride[3], channel_stride = x.channel_stride, pixels = held.count[3];
        if (channel_stride == 1 && step == channels) {
            stage_rows(to, 0, from, 0, 1, pixels * channels);
        } else if (channel_stride == 1) {
            stage_rows(to, channels, from, step, pixels, channels);
        } else if (step == 1 && channels > LANES / 4) {
            for (int64_t channel = 0; channel < channels; channel += LANES) {
                const int count = least(channels - channel, LANES);
                for (int64_t pixel = 0; pixel < pixels; pixel += LANES) {
                    vec square[LANES];
                    load_transposed(square, from + channel * channel_stride + pixel, channel_stride, count, pixels - pixel);
                    KEXP_UNROLL for (int i = 0; i < LANES; i++)
                        if (pixel + i < pixels) store(to + (pixel + i) * channels + channel, square[i], count);
                }
            }
        } else {
            for (int64_t channel = 0; channel < channels; channel++)
                for (int64_t pixel = 0; pixel < pixels; pixel++)
                    to[pixel * channels + channel] = broadcast(from + channel * channel_stride + pixel * step)[0];
        }
    }
};

// Applies the epilogue to the sums of a band's selected panel, and stores them. For a channels-first output a band is
// one panel, whose results wait in `slots`, a row for each pixel, until `flush` transposes them.
template <class Out>
class Writer {
    const Output<Out> out;
    const int64_t filters;
    const Epilogue epilogue;
    Scratch<float> slots;
    Scratch<char> shared{Band::MAX_PANELS * epilogue.shared_bytes};
    Panel members[Band::MAX_PANELS], panel;
    const char* own_shared;
    int64_t first_member = -1;
    static_assert(PANEL <= Epilogue::MAX_COLUMNS);

    Out* corner(int64_t row) const { return out.data + (row / out.plane() * filters + panel.column) * out.plane() + row % out.plane(); }

  public:
    Writer(Output<Out> out, int64_t filters, Epilogue epilogue, int64_t most_pixels)
        : out(out), filters(filters), epilogue(epilogue), slots(out.is_channels_first ? most_pixels * PANEL : 0) {}

    // Selects the band's first panel.
    Panel begin(const Filters& packed, Band band) {
        for (int i = 0; i < band.count && band.first != first_member; i++) {
            members[i] = packed.panel(band.first + i);
            epilogue.share(epilogue.self, shared.data + i * epilogue.shared_bytes, members[i].column, members[i].columns);
        }
        first_member = band.first;
        return select(0);
    }

    Panel select(int member) {
        own_shared = shared.data + member * epilogue.shared_bytes;
        return panel = members[member];
    }

    // Row i of `sums` is the pixel whose flat index is `first_row + places[i]`, and whose slot is `first_slot + places[i]`.
    void write(const float* sums, const int32_t* places, int rows, int64_t first_row, int64_t first_slot = 0) const {
        const int64_t width = panel.width();
        Destination to{out.data + first_row * filters + panel.column, filters, first_row, panel.column, panel.columns, false};
        if (out.is_channels_first) to.data = slots.data + first_slot * width, to.stride = width, to.is_staged = true;
        epilogue.write(epilogue.self, own_shared, sums, width, places, rows, to);
    }

    // Wishes for the memory that `write` will touch for this pixel.
    KEXP_INLINE void wish(Wishes& wishes, int64_t row) const {
        for (const auto [data, itemsize] : epilogue.streams) {
            if (!data) break;
            wishes.add(static_cast<const char*>(data) + (row * filters + panel.column) * itemsize, 1);
        }
        if (!out.is_channels_first) wishes.add(out.data + row * filters + panel.column, 1);
    }

    // What `flush` will write.
    Backlog backlog(int64_t row, int64_t count, int64_t rows) const {
        if (!out.is_channels_first) return {};
        const int64_t plane = out.plane(), size = sizeof(Out);
        return {corner(row), panel.columns, plane * size, least(count, plane - row % plane) * size, rows};
    }

    // For `count` pixels with consecutive flat indices and slots.
    __attribute__((noinline))
    void flush(int64_t row, int64_t count, int64_t slot = 0) const {
        const int64_t plane = out.plane(), width = panel.width();
        for (int64_t pixels; out.is_channels_first && count; row += pixels, slot += pixels, count -= pixels) {
            pixels = least(count, plane - row % plane);
            Out* const to = corner(row);
            for (int column = 0; column < panel.columns; column += LANES) {
                const int channels = panel.columns - column;
                for (int64_t pixel = 0; pixel < pixels; pixel += LANES) {
                    vec square[LANES];
                    load_transposed(square, slots.data + (slot + pixel) * width + column, width, pixels - pixel, LANES);
                    KEXP_UNROLL for (int i = 0; i < LANES; i++)
                        if (i < channels) store(to + (column + i) * plane + pixel, square[i], least(pixels - pixel, LANES));
                }
            }
        }
    }
};

}  // namespace
}  // namespace kexp
