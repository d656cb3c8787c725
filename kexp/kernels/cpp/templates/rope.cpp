{% include "heading.cpp" %}
using Element = {{ element }};

// x is [batch, heads, length, width] with any strides but the last, as it comes from a projection. The rest is contiguous.
static void rope(
    const Element* x_data, const Element* cos_data, const Element* sin_data, Element* out_data,
    int64_t batch, int64_t heads, int64_t length, int64_t width,
    int64_t batch_stride, int64_t head_stride, int64_t position_stride,
    int64_t threads, bool stream_stores
) {
    const int64_t rows = batch * heads * length;
    parallel(useful_threads(threads, rows * width), [=](int thread, int team) {
        const int64_t span = {{ "width" if interleaved else "width / 2" }}, last = rows * (thread + 1) / team;
        const bool streams = stream_stores && aligned(out_data) && span % LANES == 0;
        for (int64_t row = rows * thread / team; row < last;) {
            const int64_t head = row / length;
            const Element* x_head = x_data + head / heads * batch_stride + head % heads * head_stride;
            for (int64_t position = row % length; position < length && row < last; position++, row++) {
                const Element* x = x_head + position * position_stride;
                const Element *cos = cos_data + position * width, *sin = sin_data + position * width;
                Element* out = out_data + row * width;
                auto turn = [&](int64_t column, int count) KEXP_LAMBDA {
{% if interleaved %}
                    vec own = load(x + column, count), other = swap_lanes<1>(own);
                    vec turned = (lane_index() & 1) == 0 ? -other : other;
                    put(out + column, own * load(cos + column, count) + turned * load(sin + column, count), count, streams);
{% else %}
                    const int64_t partner = column + span;
                    vec first = load(x + column, count), second = load(x + partner, count);
                    put(out + column, first * load(cos + column, count) - second * load(sin + column, count), count, streams);
                    put(out + partner, second * load(cos + partner, count) + first * load(sin + partner, count), count, streams);
{% endif %}
                };
                int64_t column = 0;
                for (; column + LANES <= span; column += LANES) turn(column, LANES);
                if (column < span) turn(column, int(span - column) % LANES);
            }
        }
        if (streams) stream_fence();
    });
}
KEXP_EXPORT(rope)
