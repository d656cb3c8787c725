template <bool STREAMS>
static void {{ stage.name }}_part(
    {{ stage.parameters | join(",\n    ") }},
    int64_t first, int64_t last, const Share share, float* __restrict kept{{ ", const ColumnSums sums" if stage.summed }}
) {
{% if stage.overlap %}
{% include "overlapped_passes.cpp" %}
{% else %}
{% for nth in range(stage.kept) %}
    float* kept{{ nth }} = share.kept_row(kept, {{ nth }});
{% endfor %}
    for (int64_t row = first; row < last; row++) {
{% for name, offset in stage.row_offsets %}
        auto* {{ name }}_row = {{ name }}_data{{ offset }};
{% endfor %}
{% if stage.summed %}
{% set last_row = "row" %}
{% include "block_sums.cpp" %}
{% endif %}
{% for pass in stage.passes %}

{% for line in pass.before %}
        {{ line }}
{% endfor %}
{% if pass.loop %}
{% for type, name in pass.reductions %}
        {{ type }}<ACCUMULATORS> {{ name }}_so_far;
{% endfor %}
        share.sweep<UNROLL, ACCUMULATORS>([&](int64_t column, int count, int step) KEXP_LAMBDA {
            {{ ((stage.prefetches if loop.first else []) + pass.loop) | join("\n") | indent(12) }}
        }{% for _, name in pass.reductions %}, {{ name }}_so_far{% endfor %});
{% for _, name in pass.reductions %}
        vec {{ name }} = share.total({{ name }}_so_far);
{% endfor %}
{% endif %}
{% endfor %}
    }
{% endif %}
    if (STREAMS) stream_fence();
}

static bool {{ stage.name }}(
    {{ stage.parameters | join(",\n    ") }},
    int64_t threads, int64_t rows_per_task, bool streams
) {
{% if stage.flat %}
    width *= rows, rows = 1;  // nothing depends on where a row ends
{% endif %}
{% if stage.written %}
    streams = streams && (rows == 1 || width % LANES == 0){% for name in stage.written %} && aligned({{ name }}_data){% endfor %};
    auto part = streams ? {{ stage.name }}_part<true> : {{ stage.name }}_part<false>;
{% else %}
    auto part = {{ stage.name }}_part<false>;
{% endif %}
{% if stage.summed %}
    const ColumnSums sums({{ stage.summed | length }}, rows, width, threads);
    if (!sums.memory) return false;
    rows_per_task = round_up(rows_per_task ? rows_per_task : pieces(rows, threads), sums.block_rows);
{% endif %}
    auto run = [&](int64_t first, int64_t last, Share share, float* kept) {
        part({{ stage.arguments | join(", ") }}, first, last, share, kept{{ ", sums" if stage.summed }});
    };
    {{ "const bool done =" if stage.summed else "return" }} for_rows<{{ stage.kept * (stage.passes | length if stage.overlap else 1) }}>(rows, width, threads, rows_per_task, {{ program.reduces | lower }}, run);
{% if stage.summed %}
{% for name in stage.summed %}
    if (done) sums.write({{ loop.index0 }}, {{ name }}_data);
{% endfor %}
    free(sums.memory);
    return done;
{% endif %}
}
