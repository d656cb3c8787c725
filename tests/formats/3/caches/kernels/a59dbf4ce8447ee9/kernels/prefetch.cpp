// Starts to load cache lines that the guards of a model will read. A prefetch never faults.
#include "host.h"

static void prefetch_lines(const char* const* lines, int64_t count) {
    for (int64_t line = 0; line < count; line++) __builtin_prefetch(lines[line], 0, 2);
}
KEXP_EXPORT(prefetch_lines)
