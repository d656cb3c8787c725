// Winograd's F(2x2, 3x3) over the last two axes: 16 multiplications for each 2x2 tile of outputs, in place of 36.
// Unlike larger tiles, it computes each output from its own 3x3 inputs alone. But it mixes their taps, so an input's
// rounding error reaches the output even through a weight of zero.
#pragma once
#include "conv.h"

namespace kexp {
namespace {

constexpr int64_t MIN_TILES = 24;  // with fewer, the time is that of reading the weight, which the transform enlarges
constexpr int64_t MAX_BOX_TILES = 66, MIN_BOX_TILES = 36;

// The transforms along one axis, in place: B^T d, and A^T m into the first two.
KEXP_INLINE void spread(vec& a, vec& b, vec& c, vec& d) {
    const vec sum = b + c, difference = c - b;
    a = a - c, d = b - d, b = sum, c = difference;
}
KEXP_INLINE void gather(vec& a, vec& b, vec c, vec d) { a = a + b + c, b = b - c - d; }

// Its boxes are of tiles.
template <class T, class Out>
class WinogradWorker {
    const Filters filters;
    const Geometry geometry = filters.geometry;
    const Output<Out> out;
    const Boxes boxes;
    const int64_t block_depth, terms = filters.transformed_terms();
    const int64_t longest[4] = {boxes.longest(0), boxes.longest(1), 2 * boxes.longest(2), 2 * boxes.longest(3)};
    // The odd line keeps a tile's 16 points out of each other's cache sets.
    const int64_t tile_stride = round_up(terms, LANES), point_stride = boxes.most_pixels * tile_stride + 16;
    const int64_t sums_stride = boxes.most_pixels * PANEL + 16;
    bool& is_finite;
    Window<T> window;
    Writer<Out> writer;
    Scratch<float> points{16 * point_stride}, sums{16 * sums_stride}, lines{2 * longest[3] * PANEL};
    Scratch<const float*> pointers{boxes.most_pixels};
    Scratch<int32_t> places{longest[3]};
    Wishes wishes;
    Backlog next_input;
    int64_t current = -1, tasks_done = 0;
    Box tiles, box;

  public:
    WinogradWorker(const ConvCall<T, Out>& call, Boxes boxes, bool& is_finite)
        : filters(call.packed), out(call.out), boxes(boxes), block_depth(call.block_depth), is_finite(is_finite),
          window(call.x, geometry, longest), writer(out, geometry.filters, call.epilogue, 4 * boxes.most_pixels) {
        for (int64_t tile = 0; tile < boxes.most_pixels; tile++) pointers.data[tile] = points.data + tile * tile_stride;
        for (int32_t place = 0; place < longest[3]; place++) places.data[place] = place;
    }

    void run(int64_t index, Band band) {
        if (index != current) {
            prepare(boxes[current = index]);
            next_input = window.backlog(in_pixels(boxes[least(index + 1, boxes.count - 1)]), 16 * tiles.pixels() * filters.panels());
        }
        const Panel panel = writer.begin(filters, band);
        Backlog own_output = writer.backlog(flat_index(box.first, out.size), box.pixels(), 16 * tiles.pixels());
        const int64_t piece_terms = pieces(terms, pieces(terms, depth_of(panel, block_depth)));
        const bool is_cold = filters.is_cold(tasks_done++);
        const float* w = filters.transformed(panel);
        for (int point = 0; point < 16; point++) {
            for (int64_t term = 0; term < terms; term += piece_terms) {
                const IndirectTile piece{pointers.data, 1, 1, point * point_stride + term, least(piece_terms, terms - term),
                                         w, sums.data + point * sums_stride, term > 0, panel.columns};
                auto before = [&](int, int rows) {
                    if (term == 0) own_output.advance(wishes, rows), next_input.advance(wishes, rows);
                };
                multiply_rows(piece, tiles.pixels(), true, is_cold, wishes, before, [](int, int, const float*) {});
                w += piece.terms * panel.width();
            }
        }
        write(panel);
    }

  private:
    // Calls visit(n, d, h, first tile) for each row of tiles; h is that of its upper pixels.
    template <class Visit>
    KEXP_INLINE void each_line(Visit visit) const {
        int64_t tile = 0;
        for (int64_t n = box.first[0]; n < box.end(0); n++)
            for (int64_t d = box.first[1]; d < box.end(1); d++)
                for (int64_t h = box.first[2]; h < box.end(2); h += 2, tile += tiles.count[3]) visit(n, d, h, tile);
    }

    Box in_pixels(Box of) const {
        for (int axis = 2; axis < 4; axis++)
            of.count[axis] = least(2 * of.end(axis), out.size[axis]) - 2 * of.first[axis], of.first[axis] *= 2;
        return of;
    }

    void prepare(Box next) {
        tiles = next, box = in_pixels(next);
        window.move_under(box);
        each_line([&](int64_t n, int64_t d, int64_t h, int64_t tile) {
            for (int64_t w = box.first[3]; w < box.end(3); w += 2, tile++)
                for (int64_t tap = 0; tap < geometry.axes[0].kernel; tap++)
                    transform(points.data + tile * tile_stride + tap * geometry.channels, n, geometry.axes[0].source(d, tap),
                              h - geometry.axes[1].before, w - geometry.axes[2].before);
        });
    }

    void transform(float* to, int64_t n, int64_t d, int64_t h, int64_t w) const {
        const float* from[16];
        for (int i = 0; i < 4; i++) {
            const bool has_line = window.holds(1, d) && window.holds(2, h + i);
            const int64_t line = window.offset(0, n) + window.offset(1, d) + window.offset(2, h + i);
            for (int j = 0; j < 4; j++)
                from[4 * i + j] = has_line && window.holds(3, w + j) ? window.data + line + window.offset(3, w + j) : filters.zeros();
        }
        const int64_t channels = geometry.channels, stride = point_stride;
        auto vector = [&](int64_t channel, int count) __attribute__((always_inline)) {
            vec v[16];
            KEXP_UNROLL for (int i = 0; i < 16; i++) v[i] = load(from[i] + channel, count);
            KEXP_UNROLL for (int j = 0; j < 4; j++) spread(v[j], v[4 + j], v[8 + j], v[12 + j]);
            KEXP_UNROLL for (int i = 0; i < 16; i += 4) spread(v[i], v[i + 1], v[i + 2], v[i + 3]);
            KEXP_UNROLL for (int i = 0; i < 16; i++) store(to + i * stride + channel, v[i], count);
        };
        int64_t channel = 0;
        for (; channel + LANES <= channels; channel += LANES) vector(channel, LANES);
        if (channel < channels) vector(channel, channels - channel);
    }

    void write(Panel panel) {
        const int64_t width = panel.width(), stride = sums_stride, count = box.count[3];
        float *const upper = lines.data, *const lower = upper + longest[3] * width;
        vec poison = {};  // NaN once any result is not finite
        int64_t slot = 0;
        each_line([&](int64_t n, int64_t d, int64_t h, int64_t tile) {
            const int64_t at[4] = {n, d, h, box.first[3]}, row = flat_index(at, out.size);
            const bool has_lower = h + 1 < box.end(2);
            for (int64_t w = 0; w < count; w += 2, tile++) {
                KEXP_UNROLL for (int i = 0; i < 4; i++) writer.wish(wishes, row + w + i % 2 + i / 2 * out.size[3]);
                wishes.fetch_from(0);
                for (int64_t column = 0; column < width; column += LANES) {
                    vec m[16];
                    KEXP_UNROLL for (int i = 0; i < 16; i++) m[i] = load(sums.data + i * stride + tile * width + column);
                    KEXP_UNROLL for (int j = 0; j < 4; j++) gather(m[j], m[4 + j], m[8 + j], m[12 + j]);
                    KEXP_UNROLL for (int i = 0; i < 8; i += 4) gather(m[i], m[i + 1], m[i + 2], m[i + 3]);
                    poison += (m[0] + m[1] + m[4] + m[5]) * 0.0f;
                    store(upper + w * width + column, m[0]), store(upper + (w + 1) * width + column, m[1]);
                    store(lower + w * width + column, m[4]), store(lower + (w + 1) * width + column, m[5]);
                }
            }
            writer.write(upper, places.data, count, row, slot);
            if (has_lower) writer.write(lower, places.data, count, row + out.size[3], slot + count);
            slot += count << has_lower;
        });
        const int64_t row = flat_index(box.first, out.size), run = count == out.size[3] ? slot : count;
        for (int64_t done = 0; done < slot; done += run) writer.flush(row + done / count * out.size[3], run, done);
        if (reduce_sum(poison) != 0) __atomic_store_n(&is_finite, false, __ATOMIC_RELAXED);
    }
};

// False where `convolve_directly` must do the work: for another geometry, for masked weights, and where a result is not finite, since the transforms
// subtract infinities from each other.
template <class T, class Out>
bool convolve_by_winograd(const ConvCall<T, Out>& call) {
    const Filters filters(call.packed);
    const Output<Out> out = call.out;
    const int64_t grid[4] = {out.size[0], out.size[1], pieces(out.size[2], 2), pieces(out.size[3], 2)};
    const int64_t tiles = grid[0] * grid[1] * grid[2] * grid[3];
    if (!filters.geometry.suits_winograd() || filters.is_masked()) return false;
    if (tiles < MIN_TILES || 2 * tiles > out.size[0] * out.plane()) return false;
    const int threads = threads_of(filters.geometry, out, call.threads);
    const int64_t fitting = BOX_BYTES / (16 * sizeof(float) * filters.transformed_terms());
    const int64_t limit = filters.panels() > 1 ? MAX_BOX_TILES : least(most(fitting, MIN_BOX_TILES), MAX_BOX_TILES);
    const Boxes boxes = Boxes::shared(grid, limit, 3 * TILE_ROWS, filters.panels(), threads);
    bool is_finite = true;
    run_tasks(boxes, filters, 1, threads, [&] { return WinogradWorker<T, Out>(call, boxes, is_finite); });
    return is_finite;
}

}  // namespace
}  // namespace kexp
