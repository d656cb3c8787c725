// Compares the sampled lines of a model's weights with what they held when they were packed.
#include <string.h>

#include "host.h"

struct Line { const char* address; int64_t bytes; };

static void compare_lines(const Line* lines, int64_t count, const char* expected, int64_t* differs) {
    constexpr int64_t AHEAD = 32;  // each line is a cache miss, and this many can wait together
    for (int64_t line = 0; line < count; expected += lines[line++].bytes) {
        if (line + AHEAD < count) __builtin_prefetch(lines[line + AHEAD].address);
        *differs |= memcmp(lines[line].address, expected, lines[line].bytes);
    }
}
KEXP_EXPORT(compare_lines)
