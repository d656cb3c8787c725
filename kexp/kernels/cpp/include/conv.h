// epilogue(convolution), as an indirect GEMM over channels-last pixels. A task is a box of the output times a panel.
// The other methods share their work out in the same way.
#pragma once
#include "images.h"

namespace kexp {
namespace {

constexpr int64_t BOX_BYTES = 256 << 10;  // of a box's input, pointers and results: half of a typical L2 cache
constexpr int64_t BAND_BYTES = 64 << 10;  // of a band's weights, which are read again for every few pixels
constexpr int64_t MIN_BOX_ROWS = 96;      // under this, fetching the weight again for each box costs more than L2 misses

// The terms that are summed in registers: `block_depth` for 64 columns, and as many bytes of a narrower panel.
// Adding up such partial sums also keeps long sums accurate.
inline int64_t depth_of(Panel panel, int64_t block_depth) { return block_depth * 64 / panel.width(); }

template <class T, class Out>
class DirectWorker {
    // A box's pixels of one phase.
    struct Phase { int64_t pixels, first_place, first_pointer; };

    const Filters filters;
    const Geometry geometry = filters.geometry;
    const Boxes boxes;
    const int64_t block_depth;
    const int64_t longest[4] = {boxes.longest(0), boxes.longest(1), boxes.longest(2), boxes.longest(3)};
    const int64_t most_rows = rows_of_a_phase();
    Window<T> window;
    Writer<Out> writer;
    Scratch<Phase> phases{geometry.phases()};
    Scratch<int32_t> places{boxes.most_pixels};  // of each pixel in the box, phase by phase
    Scratch<const float*> pointers{most_rows * geometry.taps()};
    Scratch<float> sums{most_rows * PANEL};
    Wishes wishes;
    Backlog next_input, own_output;
    int64_t current = -1, first_row = 0, pixels = 0, tasks_done = 0;
    bool is_new_input = false;

  public:
    DirectWorker(const ConvCall<T, Out>& call, Boxes boxes)
        : filters(call.packed), boxes(boxes), block_depth(call.block_depth), window(call.x, geometry, longest),
          writer(call.out, geometry.filters, call.epilogue, boxes.most_pixels) {}

    void run(int64_t box, Band band) {
        is_new_input = (box != current || filters.geometry.groups > 1) && !window.is_copied;
        if (box != current) {
            prepare(boxes[current = box]);
            next_input = window.backlog(boxes[least(box + 1, boxes.count - 1)], pixels * filters.panels());
        }
        const Panel panel = writer.begin(filters, band);
        own_output = writer.backlog(first_row, pixels, pixels);
        for (int64_t phase = 0, count = geometry.phases(); phase < count; phase++)
            if (phases.data[phase].pixels) multiply_phase(phase, panel);
        writer.flush(first_row, pixels);
        tasks_done++;
    }

  private:
    int64_t rows_of_a_phase() const {
        int64_t rows = longest[0];
        for (int axis = 0; axis < 3; axis++) rows *= pieces(longest[axis + 1], geometry.axes[axis].phases());
        return rows;
    }

    void prepare(Box box) {
        window.move_under(box);
        first_row = flat_index(box.first, boxes.size), pixels = box.pixels();
        Phase next{0, 0, 0};
        for (int64_t phase = 0; phase < geometry.phases(); phase++) {
            const Box part = phase_of(geometry, box, phase);
            next.pixels = part.pixels();
            phases.data[phase] = next;
            if (!next.pixels) continue;
            list_places(places.data + next.first_place, geometry, box, part);
            next.first_place += next.pixels;
            for (int64_t tap = filters.first_taps()[phase]; tap < filters.first_taps()[phase + 1]; tap++) {
                list_pointers(pointers.data + next.first_pointer, part, filters.taps()[tap]);
                next.first_pointer += next.pixels;
            }
        }
    }

    void list_pointers(const float** to, Box part, Tap tap) const {
        int64_t first[4], step[4];
        for (int axis = 1; axis < 4; axis++) {
            const Axis along = geometry.axes[axis - 1];
            first[axis] = along.source(part.first[axis], tap.at[axis - 1]), step[axis] = along.advance();
        }
        const float* const zeros = filters.zeros();
        for (int64_t n = part.first[0]; n < part.end(0); n++)
            for (int64_t i = 0, d = first[1]; i < part.count[1]; i++, d += step[1])
                for (int64_t j = 0, h = first[2]; j < part.count[2]; j++, h += step[2], to += part.count[3])
                    window.list_line(to, part.count[3], {n, d, h, first[3]}, step[3], zeros);
    }

    // The sum is cut into pieces: several whole taps, or a part of one. A phase with no tap has one piece, of zeros.
    void multiply_phase(int64_t index, Panel panel) {
        const Phase phase = phases.data[index];
        const int64_t first_tap = filters.first_taps()[index], taps = filters.first_taps()[index + 1] - first_tap;
        const int64_t terms = geometry.depth(), depth = depth_of(panel, block_depth);
        const int64_t piece_terms = pieces(terms, pieces(terms, depth));
        const int64_t piece_taps = taps ? pieces(taps, pieces(taps, most(depth / terms, 1))) : 1;
        const float* w = filters.weights(panel) + first_tap * geometry.depth() * panel.width();
        const bool has_backlog = own_output.runs || next_input.runs;
        const bool is_cold = !DEPTHWISE && filters.is_cold(tasks_done);
        const int32_t* const own = places.data + phase.first_place;
        for (int64_t tap = 0; tap < most(taps, 1); tap += piece_taps) {
            for (int64_t term = 0; term < terms; term += piece_terms) {
                const IndirectTile piece{
                    pointers.data + phase.first_pointer + tap * phase.pixels, phase.pixels, least(piece_taps, taps - tap),
                    panel.first_channel + term, least(piece_terms, terms - term), w, sums.data, tap || term, panel.columns};
                const bool is_last = tap + piece_taps >= taps && term + piece_terms >= terms;
                auto before = [&](int first, int rows) {
                    for (int row = first; is_last && row < first + rows; row++) writer.wish(wishes, first_row + own[row]);
                    if (is_last && has_backlog) own_output.advance(wishes, rows), next_input.advance(wishes, rows);
                    if (!is_new_input || !piece.taps) return;
                    const float* const* next = piece.pointers + (piece.taps - 1) * piece.tap_stride;  // the others overlap
                    for (int row = first + rows; row < least(first + 2 * rows, phase.pixels); row++)
                        wishes.add(next[row] + piece.first, piece.terms * sizeof(float));
                };
                auto after = [&](int first, int rows, const float* done) {
                    if (is_last) writer.write(done, own + first, rows, first_row);
                };
                multiply_rows(piece, phase.pixels, piece.accumulate || !is_last, is_cold, wishes, before, after);
                w += piece.taps * piece.terms * panel.width();
            }
        }
    }
};

// Each thread builds a worker, and runs it on its share of the boxes and of the bands, which have `band` panels each.
template <class Make>
void run_tasks(Boxes boxes, Filters filters, int64_t band, int threads, Make make) {
    const int64_t panels = filters.panels(), bands = pieces(panels, band);
    Tasks tasks(boxes.count * bands, threads);
    parallel(tasks.threads, [&](int thread, int team) {
        auto worker = make();
        tasks.work(thread, team, [&](int64_t task) {
            const int64_t first = task % bands * band;
            worker.run(task / bands, Band{first, least(band, panels - first)});
        });
    });
}

// How many panels a task may take, if it goes through all of them for every few pixels.
template <class Out>
int64_t band_of(const Filters& filters, const Output<Out>& out) {
    const int64_t fitting = BAND_BYTES / (filters.terms() * filters.panel(0).width() * sizeof(float));
    const int64_t limit = out.is_channels_first ? 1 : least(most(fitting, 1), Band::MAX_PANELS);
    return pieces(filters.panels(), pieces(filters.panels(), limit));
}

template <class Out>
int threads_of(const Geometry& geometry, const Output<Out>& out, int64_t available) {
    const int64_t terms = pieces(geometry.taps() * geometry.depth(), geometry.phases()) + 8;  // the rest is like 8 more
    return threads_for(most(out.size[0] * out.plane(), 4) * terms * pieces(geometry.filters, LANES), available);
}

template <class T, class Out>
Boxes boxes_of(const ConvCall<T, Out>& call, const Filters& filters, int64_t band, int threads) {
    const Geometry& geometry = filters.geometry;
    const int64_t phases = least(geometry.axes[1].phases() * geometry.axes[2].phases(), 16);
    const int64_t read = geometry.axes[2].advance() * least(geometry.axes[1].advance(), geometry.axes[1].kernel);
    const int64_t row_bytes = sizeof(float) * (geometry.channels * read + PANEL) + sizeof(float*) * geometry.taps();
    const int64_t rows = least(most(BOX_BYTES / row_bytes, MIN_BOX_ROWS), call.block_rows);
    return Boxes::shared(call.out.size, rows * phases, 4 * TILE_ROWS * phases, pieces(filters.panels(), band), threads);
}

template <template <class, class> class Worker, class T, class Out>
void convolve_with(const ConvCall<T, Out>& call, int64_t band) {
    const Filters filters(call.packed);
    const int threads = threads_of(filters.geometry, call.out, call.threads);
    const Boxes boxes = boxes_of(call, filters, band, threads);
    run_tasks(boxes, filters, band, threads, [&] { return Worker<T, Out>(call, boxes); });
}

// Calls the epilogue once for every vector of the result, while its tile is still in the cache. No size is 0.
template <class T, class Out>
void convolve_directly(const ConvCall<T, Out>& call) { convolve_with<DirectWorker>(call, 1); }

}  // namespace
}  // namespace kexp
