    // The passes share one loop, each a row behind the one before, so that reading, arithmetic and writing overlap.
    // Arrays are indexed by that lag. A pass with no row yet, or none left, works on the nearest one, and whatever it
    // writes too early it writes again.
    constexpr int PASSES = {{ stage.passes | length }};
{% for pass in stage.passes %}
{% for type, name in pass.shared %}
    {{ type }} {{ name }}s[PASSES] = {};
{% endfor %}
{% for _, name in pass.reductions %}
    vec {{ name }}s[PASSES] = {};
{% endfor %}
{% endfor %}
{% for nth in range(stage.kept) %}
    float* kept{{ nth }}[] = { {%- for _ in stage.passes %}share.kept_row(kept, {{ nth * loop.length + loop.index0 }}){{ "" if loop.last else ", " }}{% endfor -%} };
{% endfor %}
    for (int64_t turn = first; turn < last + PASSES - 1; turn++) {
{% for name, _ in stage.row_offsets %}
        decltype(+{{ name }}_data) {{ name }}_row[PASSES];
{% endfor %}
        KEXP_UNROLL for (int lag = 0; lag < PASSES; lag++) {
            const int64_t row = turn - lag < first ? first : least(turn - lag, last - 1);
{% for name, offset in stage.row_offsets %}
            {{ name }}_row[lag] = {{ name }}_data{{ offset }};
{% endfor %}
        }
{% if stage.summed %}
        const int64_t oldest = turn - (PASSES - 1) < first ? first : turn - (PASSES - 1);
{% set last_row = "oldest" %}
{% include "block_sums.cpp" %}
{% endif %}
{% for pass in stage.passes %}
{% if pass.before %}
        {
            constexpr int lag = {{ loop.index0 }};
            {{ pass.before | join("\n") | indent(12) }}
{% for _, name in pass.shared %}
            {{ name }}s[lag] = {{ name }};
{% endfor %}
        }
{% endif %}
{% for type, name in pass.reductions %}
        {{ type }}<ACCUMULATORS> {{ name }}_so_far;
{% endfor %}
{% endfor %}
        share.sweep<UNROLL, ACCUMULATORS>([&](int64_t column, int count, int step) KEXP_LAMBDA {
{% for pass in stage.passes if pass.loop %}
            {
                constexpr int lag = {{ loop.index0 }};
                {{ ((stage.prefetches if loop.first else []) + pass.loop) | join("\n") | indent(16) }}
            }
{% endfor %}
        }{% for pass in stage.passes %}{% for _, name in pass.reductions %}, {{ name }}_so_far{% endfor %}{% endfor %});
{% for pass in stage.passes %}
{% set lag = loop.index0 %}
{% for _, name in pass.reductions %}
        {{ name }}s[{{ lag }}] = share.total({{ name }}_so_far);
{% endfor %}
{% for _, name in pass.shared + pass.reductions %}
        age({{ name }}s);
{% endfor %}
{% endfor %}
{% for nth in range(stage.kept) %}
        age(kept{{ nth }});
{% endfor %}
    }
