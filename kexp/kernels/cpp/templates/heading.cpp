{% for line in heading %}
// {{ line }}
{% endfor %}
#define KEXP_LANES {{ tuning.lanes }}
#include "rows.h"
using namespace kexp;

