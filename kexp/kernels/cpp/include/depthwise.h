// A depthwise convolution that slides along the width: each input vector is loaded once for a whole row of taps.
#pragma once
#include "conv.h"

namespace kexp {
namespace {

constexpr int SLIDE = 8;  // pixels that are summed together, which hides the latency of a multiply-add

// The sums of SLIDE pixels. Each of `lines` rows of taps has a pointer for each input column, `line_stride` after the last's.
template <int taps, int stride>
void slide(const float* const* pointers, int64_t line_stride, int64_t lines, Panel panel, const float* weights, float* out) {
    const int64_t width = panel.width();
    auto vector = [&](int64_t column, int count) __attribute__((always_inline)) {
        const int64_t channel = panel.first_channel + column;
        const float* w = weights + column;
        vec sums[SLIDE];
        KEXP_UNROLL for (int pixel = 0; pixel < SLIDE; pixel++) sums[pixel] = vec{};
        for (const float* const* x = pointers, *const* end = x + lines * line_stride; x != end; x += line_stride) {
            vec row[taps];
            KEXP_UNROLL for (int tap = 0; tap < taps; tap++, w += width) row[tap] = load(w);
#pragma GCC unroll 32
            for (int i = 0; i < (SLIDE - 1) * stride + taps; i++) {
                const vec value = rounded(load(x[i] + channel, count));  // which also keeps it in a register
                KEXP_UNROLL for (int tap = 0; tap < taps; tap++)
                    if (i >= tap && (i - tap) % stride == 0 && (i - tap) / stride < SLIDE) sums[(i - tap) / stride] += value * row[tap];
            }
        }
        KEXP_UNROLL for (int pixel = 0; pixel < SLIDE; pixel++) store(out + pixel * width + column, sums[pixel]);
    };
    int64_t column = 0;
    for (; column + LANES <= panel.columns; column += LANES) vector(column, LANES);
    if (column < panel.columns) vector(column, (panel.columns - column) % LANES);
}

using Slide = decltype(&slide<3, 1>);

inline Slide slide_for(Axis along) {
    constexpr Slide slides[][2] = {{slide<3, 1>, slide<3, 2>}, {slide<5, 1>, slide<5, 2>}, {slide<7, 1>, slide<7, 2>}};
    const bool is_listed = (along.kernel == 3 || along.kernel == 5 || along.kernel == 7) && along.stride <= 2;
    return is_listed && along.dilation == 1 && !along.is_transposed ? slides[along.kernel / 2 - 1][along.stride - 1] : nullptr;
}

// SLIDE pixels go through all panels of a band, so that memory is read and written nearly in order.
template <class T, class Out>
class DepthwiseWorker {
    const Filters filters;
    const Geometry geometry = filters.geometry;
    const Boxes boxes;
    const Axis along = geometry.axes[2];
    const Slide sum = slide_for(along);
    const int64_t longest[4] = {boxes.longest(0), boxes.longest(1), boxes.longest(2), boxes.longest(3)};
    const int64_t lines = geometry.axes[0].kernel * geometry.axes[1].kernel, line_stride = along.extent(round_up(longest[3], SLIDE));
    Window<T> window;
    Writer<Out> writer;
    Scratch<const float*> pointers{lines * line_stride};
    Wishes wishes;
    Backlog next_input;
    int64_t current = -1;

  public:
    DepthwiseWorker(const ConvCall<T, Out>& call, Boxes boxes)
        : filters(call.packed), boxes(boxes), window(call.x, geometry, longest),
          writer(call.out, geometry.filters, call.epilogue, boxes.most_pixels) {}

    void run(int64_t index, Band band) {
        const Box box = boxes[index];
        const int64_t first_row = flat_index(box.first, boxes.size), pixels = box.pixels();
        if (index != current) {
            window.move_under(box), current = index;
            next_input = window.backlog(boxes[least(index + 1, boxes.count - 1)], pixels * filters.panels());
        }
        writer.begin(filters, band);
        Backlog own_output = writer.backlog(first_row, pixels, pixels);
        static constexpr int32_t places[SLIDE] = {0, 1, 2, 3, 4, 5, 6, 7};
        alignas(CACHE_LINE) float sums[SLIDE * PANEL];
        int64_t slot = 0;
        for (int64_t n = box.first[0]; n < box.end(0); n++) {
            for (int64_t d = box.first[1]; d < box.end(1); d++) {
                for (int64_t h = box.first[2]; h < box.end(2); h++, slot += box.count[3]) {
                    list_pointers(n, d, h, box.first[3]);
                    for (int64_t w = 0; w < box.count[3]; w += SLIDE) {
                        const int rows = least(SLIDE, box.count[3] - w);
                        for (int member = 0; member < band.count; member++) {
                            const Panel panel = writer.select(member);
                            own_output.advance(wishes, rows), next_input.advance(wishes, rows), wishes.fetch_from(0);
                            sum(pointers.data + w * along.stride, line_stride, lines, panel, filters.weights(panel), sums);
                            writer.write(sums, places, rows, first_row + slot + w, slot + w);
                        }
                    }
                }
            }
        }
        writer.flush(first_row, pixels);
    }

  private:
    void list_pointers(int64_t n, int64_t d, int64_t h, int64_t w) const {
        const float** to = pointers.data;
        const Axis deep = geometry.axes[0], high = geometry.axes[1];
        for (int64_t i = 0; i < deep.kernel; i++)
            for (int64_t j = 0; j < high.kernel; j++, to += line_stride)
                window.list_line(to, line_stride, {n, deep.source(d, i), high.source(h, j), along.source(w, 0)}, 1, filters.zeros());
    }
};

// False where `convolve_directly` must do the work.
template <class T, class Out>
bool convolve_depthwise(const ConvCall<T, Out>& call) {
    const Filters filters(call.packed);
    if (!slide_for(filters.geometry.axes[2]) || 2 * call.out.size[3] < SLIDE) return false;
    convolve_with<DepthwiseWorker>(call, band_of(filters, call.out));
    return true;
}

}  // namespace
}  // namespace kexp
