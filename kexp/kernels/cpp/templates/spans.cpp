// Compares spans of memory with what they held when a region's guards last passed. See kexp.runtime.guards.spans.
#include <string.h>

#include "host.h"

KEXP_WEAK char* PyBytes_AsString(void* bytes);

struct Span { const char* address; int64_t bytes; };

// `table` has a count, that many spans, and then their expected contents. A span may be freed memory if an earlier one
// differs, so this stops there, and it keeps the GIL. A prefetch never faults.
static void* are_unchanged(void* table, void*) {
    constexpr int64_t AHEAD = 32;  // a forward's weights have evicted the spans, and this many misses can wait together
    const int64_t* words = reinterpret_cast<const int64_t*>(PyBytes_AsString(table));
    const Span *span = reinterpret_cast<const Span*>(words + 1), *end = span + words[0];
    for (const char* expected = reinterpret_cast<const char*>(end); span < end; expected += span++->bytes) {
        if (end - span > AHEAD)
            for (int64_t at = 0; at < span[AHEAD].bytes && at < 256; at += 64) __builtin_prefetch(span[AHEAD].address + at);
        const bool differs = span->bytes == 8    ? memcmp(span->address, expected, 8)
                             : span->bytes == 64 ? memcmp(span->address, expected, 64)
                                                 : memcmp(span->address, expected, span->bytes);
        if (differs) return PyBool_FromLong(0);
    }
    return PyBool_FromLong(1);
}

// Returns a Python function of no arguments, which owns the table.
extern "C" void* kexp_comparison(void* table) {
    constexpr int METH_NOARGS = 4;
    static struct {
        const char* name;
        void* (*method)(void*, void*);
        int flags;
        const char* doc;
    } definition = {"are_unchanged", are_unchanged, METH_NOARGS, nullptr};
    return PyCFunction_NewEx(&definition, table, nullptr);
}
