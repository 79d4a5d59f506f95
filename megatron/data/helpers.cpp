// The loops behind sample and blend indexes. numpy_helpers.py is their reference implementation, and documents them.
// Sizes come from users' .idx files, so nothing here trusts them.

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <vector>

// A fused multiply-add rounds differently, and would break a blend's ties differently on some processors.
#if defined(__clang__)
#pragma clang fp contract(off)
#elif defined(__GNUC__)
#pragma GCC optimize("fp-contract=off")
#endif

namespace py = pybind11;

namespace {

template <typename T>
using Array = py::array_t<T, py::array::c_style>;

// The arrays of a .idx file are not aligned.
template <typename T>
class Reader {
  public:
    explicit Reader(const Array<T>& array)
        : bytes_(static_cast<const char*>(static_cast<const py::array&>(array).data())), length_(array.size()) {}

    int64_t length() const { return length_; }

    T operator[](int64_t index) const {
        T value;
        std::copy_n(bytes_ + index * sizeof(T), sizeof(T), reinterpret_cast<char*>(&value));
        return value;
    }

  private:
    const char* bytes_;
    int64_t length_;
};

int64_t size_of(const Reader<int32_t>& sizes, int32_t document) {
    if (document < 0 || document >= sizes.length()) throw std::invalid_argument("a document number is out of range");
    const int32_t size = sizes[document];
    if (size < 0) throw std::invalid_argument("a document has a negative size");
    return size;
}

Array<int64_t> stream_offsets(const Array<int32_t>& size_array, const Array<int32_t>& document_array) {
    const Reader<int32_t> sizes(size_array), documents(document_array);
    Array<int64_t> result(documents.length() + 1);
    int64_t* offsets = result.mutable_data();
    {
        py::gil_scoped_release released;
        offsets[0] = 0;
        for (int64_t i = 0; i < documents.length(); ++i) offsets[i + 1] = offsets[i] + size_of(sizes, documents[i]);
    }
    return result;
}

py::tuple pack_rows(const Array<int32_t>& size_array, const Array<int32_t>& document_array, int64_t capacity,
                    int64_t filled) {
    if (capacity < 1 || filled < 0 || capacity > INT32_MAX || filled > INT32_MAX)
        throw std::invalid_argument("the capacity or the fill is out of range");
    const Reader<int32_t> sizes(size_array), documents(document_array);
    std::vector<int64_t> starts;
    {
        py::gil_scoped_release released;
        for (int64_t i = 0; i < documents.length(); ++i) {
            const int64_t size = size_of(sizes, documents[i]);
            if (filled == 0 || filled + size > capacity) {
                starts.push_back(i);
                filled = 0;
            }
            filled += size;
        }
    }
    return py::make_tuple(Array<int64_t>(starts.size(), starts.data()), filled);
}

py::tuple blend_draws(const Array<double>& weight_array, const Array<int64_t>& used_array, int64_t start,
                      int64_t count) {
    const Reader<double> given_weights(weight_array);
    const Reader<int64_t> given_used(used_array);
    const int64_t members = given_weights.length();
    if (members == 0 || members != given_used.length() || start < 0 || count < 0 || start > INT64_MAX - count)
        throw std::invalid_argument("the blend's arguments do not fit together");
    std::vector<double> weights(members), used(members);
    for (int64_t j = 0; j < members; ++j) {
        if (given_used[j] < 0 || given_used[j] > start) throw std::invalid_argument("a count is out of range");
        weights[j] = given_weights[j];
        used[j] = static_cast<double>(given_used[j]);
    }
    Array<int32_t> source_array(count);
    Array<int64_t> index_array(count);
    int32_t* sources = source_array.mutable_data();
    int64_t* indexes = index_array.mutable_data();
    {
        py::gil_scoped_release released;
        for (int64_t i = 0; i < count; ++i) {
            const double draws = static_cast<double>(std::max<int64_t>(start + i, 1));
            int64_t best = 0;
            double largest = weights[0] * draws - used[0];
            for (int64_t j = 1; j < members; ++j) {
                const double deficit = weights[j] * draws - used[j];
                if (deficit > largest) {
                    largest = deficit;
                    best = j;
                }
            }
            sources[i] = static_cast<int32_t>(best);
            indexes[i] = static_cast<int64_t>(used[best]);
            used[best] += 1;
        }
    }
    return py::make_tuple(source_array, index_array);
}

}  // namespace

PYBIND11_MODULE(helpers, module) {
    module.def("stream_offsets", &stream_offsets);
    module.def("pack_rows", &pack_rows);
    module.def("blend_draws", &blend_draws);
}
