{% include "heading.cpp" %}
constexpr int UNROLL = {{ tuning.unroll }}, ACCUMULATORS = {{ tuning.accumulators }};
{% for stage in stages %}
{% set program = stage.program %}

{% if program.strided %}
{% include "strided_stage.cpp" %}
{% else %}
{% include "row_stage.cpp" %}
{% endif %}
KEXP_EXPORT({{ stage.name }})
{% endfor %}
