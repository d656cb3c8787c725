// The usual cases of `fits` and `grown`, which flat forwards call. See kexp.runtime.shortcuts. They keep the GIL.
#include "host.h"

KEXP_WEAK char* PyBytes_AsString(void* bytes);
KEXP_WEAK void* PyTuple_GetItem(void* tuple, intptr_t index);
KEXP_WEAK void* PyObject_GetItem(void* table, void* key);
KEXP_WEAK void* PyObject_CallFunction(void* function, const char* format, ...);
KEXP_WEAK void Py_DecRef(void* object);

namespace {

using Word = long long;

struct Offsets { Word cls, tensor, storage, counter, rank, sizes, strides, start, dtype, keys, version, data, nbytes, python; };
struct Dtype { Word object, code, itemsize; };

struct Known {
    Offsets at;
    Word keys, inference_keys;
    Word tensor_counts, storage_counts, python_counts;  // of references, where nothing else has one
    Word deleter;                                       // of memory from torch's own allocator
    Dtype dtypes[4];
    Word min_bytes, own_references, cls, cpu;
    void *fits, *grown, *reinterpret;
};

const Known& known_to(void* self) { return *reinterpret_cast<const Known*>(PyBytes_AsString(PyTuple_GetItem(self, 0))); }

Word word(Word address) { return *reinterpret_cast<const Word*>(address); }

// The TensorImpl of a strided CPU tensor that has memory and that autograd has never seen, or 0.
Word plain(const Known& known, void* object) {
    const Offsets& at = known.at;
    if (word(Word(object) + at.cls) != known.cls) return 0;
    const Word tensor = word(Word(object) + at.tensor), keys = word(tensor + at.keys), storage = word(tensor + at.storage);
    if ((keys != known.keys && keys != known.inference_keys) || !storage || !word(storage + at.data)) return 0;
    for (Word field = at.storage + sizeof(Word); field < at.counter; field += sizeof(Word))
        if (word(tensor + field)) return 0;
    return tensor;
}

const Dtype* dtype_of(const Known& known, Word tensor) {
    for (const Dtype& dtype : known.dtypes)
        if (dtype.code == (word(tensor + known.at.dtype) & 0xFFFF)) return &dtype;
    return nullptr;
}

void* fits(void* self, void** arguments, intptr_t count) {
    if (count != 4) return PyErr_BadArgument(), nullptr;
    const Known& known = known_to(self);
    const Word rank = PyLong_AsLongLong(arguments[2]), tensor = plain(known, arguments[0]);
    if (PyErr_Occurred()) return nullptr;
    if (tensor && Word(arguments[3]) == known.cpu && word(tensor + known.at.rank) == rank)
        if (const Dtype* dtype = dtype_of(known, tensor); dtype && dtype->object == Word(arguments[1]))
            return PyBool_FromLong(1);
    return PyObject_CallFunction(known.fits, "OOOO", arguments[0], arguments[1], arguments[2], arguments[3]);
}

// Whether nothing else refers to the tensor or its memory, and each of its heads has room for that many more tokens.
bool has_room(const Known& known, Word tensor, Word tokens) {
    const Offsets& at = known.at;
    const Dtype* dtype = dtype_of(known, tensor);
    if (!dtype || word(tensor + at.rank) != 4 || word(tensor + at.start)) return false;
    const Word storage = word(tensor + at.storage), python = word(storage + at.python);
    const Word *sizes = reinterpret_cast<Word*>(tensor + at.sizes), *strides = reinterpret_cast<Word*>(tensor + at.strides);
    const Word batch = sizes[0], heads = sizes[1], length = sizes[2], size = sizes[3], head_stride = strides[1];
    return word(tensor + sizeof(Word)) == known.tensor_counts && word(storage + sizeof(Word)) == known.storage_counts
        && python && word(python) == known.python_counts && word(storage + at.data + sizeof(Word)) == known.deleter
        && batch * heads * length * size * dtype->itemsize >= known.min_bytes
        && head_stride >= (length + tokens) * size
        && strides[0] == heads * head_stride && strides[2] == size && strides[3] == 1
        && word(storage + at.nbytes) >= batch * heads * head_stride * dtype->itemsize;
}

void* grown(void* self, void** arguments, intptr_t count) {
    if (count != 4) return PyErr_BadArgument(), nullptr;
    const Known& known = known_to(self);
    const Word references = PyLong_AsLongLong(arguments[2]), tokens = PyLong_AsLongLong(arguments[3]);
    void* const old = PyErr_Occurred() ? nullptr : PyObject_GetItem(arguments[0], arguments[1]);
    if (!old) return nullptr;
    const Word tensor = plain(known, old);
    if (references != known.own_references || !tensor || !has_room(known, tensor, tokens)) {
        Py_DecRef(old);
        return PyObject_CallFunction(known.grown, "OOOO", arguments[0], arguments[1], arguments[2], arguments[3]);
    }
    const Word *sizes = reinterpret_cast<Word*>(tensor + known.at.sizes);
    const Word *strides = reinterpret_cast<Word*>(tensor + known.at.strides);
    void* const longer = PyObject_CallFunction(
        known.reinterpret, "O(LLLL)(LLLL)i", old,
        sizes[0], sizes[1], sizes[2] + tokens, sizes[3], strides[0], strides[1], strides[2], strides[3], 0);
    Py_DecRef(old);
    return longer;
}

struct Definition { const char* name; void* (*method)(void*, void**, intptr_t); int flags; const char* doc; };
constexpr int METH_FASTCALL = 0x80;
Definition FITS{"fits", fits, METH_FASTCALL, nullptr}, GROWN{"grown", grown, METH_FASTCALL, nullptr};

}  // namespace

// Each takes a tuple of a `Known` in bytes and the functions that it points to, and returns a Python function.
extern "C" void* kexp_fits(void* self) { return PyCFunction_NewEx(&FITS, self, nullptr); }
extern "C" void* kexp_grown(void* self) { return PyCFunction_NewEx(&GROWN, self, nullptr); }
