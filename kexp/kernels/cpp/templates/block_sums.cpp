        const bool opens_block = {{ last_row }} % sums.block_rows == 0;
{% for name in stage.summed %}
        float* {{ name }}_sums = sums.of({{ loop.index0 }}, {{ last_row }});
{% endfor %}
