// Many fp32 matrix products in one call, with rows that are read and written where they lie.
//
// Each element is summed by one thread in one order, so neither the threads nor the vectors' size change its bits.

#include <omp.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <stdexcept>
#include <vector>

namespace py = pybind11;

namespace {

// An array, and which of its rows make up the matrix, unless all do.
using Operand = std::pair<py::array_t<float, 0>, std::optional<py::array_t<int64_t, py::array::c_style>>>;

struct Matrix {
    float* data;
    const int64_t* picks;
    int64_t height, width, row_step, column_step;

    explicit Matrix(const Operand& operand) {
        const auto& [array, chosen] = operand;
        data = const_cast<float*>(array.data()), picks = chosen ? chosen->data() : nullptr;
        height = chosen ? chosen->size() : array.shape(0), width = array.shape(1);
        row_step = array.strides(0) / 4, column_step = width == 1 ? 1 : array.strides(1) / 4;
        for (int64_t index = 0; picks && index < height; ++index)
            if (picks[index] < 0 || picks[index] >= array.shape(0)) throw std::out_of_range("no such row");
    }

    float* row(int64_t index) const { return data + (picks ? picks[index] : index) * row_step; }
};

struct Product {
    Matrix result, left, right;
    bool adds, transposes_left;
};

// A panel is a copy of a factor's part that stays in the cache: DEPTH rows, as wide as a tile.
constexpr int64_t DEPTH = 256, WIDEST = 48, LINE = 16;
struct alignas(64) Panel {
    float values[DEPTH * WIDEST];
};

// The result is made in tiles of HEIGHT rows by three vectors, which fill the registers.
// Everything is inlined, so that it is compiled for the instructions of its caller.
template <int LANES, int HEIGHT>
struct Tiles {
    static constexpr int64_t WIDTH = 3 * LANES;
    typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
    typedef Vector Tile[HEIGHT][3];

    [[gnu::always_inline]] static void fill(Panel& panel, const Matrix& from, int64_t top, int64_t start) {
        const int64_t depth = std::min(DEPTH, from.height - top), width = std::min(WIDTH, from.width - start);
        if (width == WIDTH && from.column_step == 1) {
            for (int64_t k = 0; k < depth; ++k)
                std::memcpy(panel.values + k * WIDTH, from.row(top + k) + start, WIDTH * sizeof(float));
            return;
        }
        // A cache line's worth of rows at a time, since a transposed matrix is contiguous along them.
        for (int64_t upper = 0; upper < depth; upper += LINE)
            for (int64_t j = 0; j < WIDTH; ++j)
                for (int64_t k = upper; k < std::min(upper + LINE, depth); ++k)
                    panel.values[k * WIDTH + j] = j < width ? from.row(top + k)[(start + j) * from.column_step] : 0.0f;
    }

    // STEP is the distance between the values of a row of `left`.
    template <int64_t STEP>
    [[gnu::always_inline]] static void sum(Tile& tile, const float** left, const Panel& right, int depth) {
        Tile held = {};
        for (int64_t k = 0; k < depth; ++k) {
            const Vector* factors = reinterpret_cast<const Vector*>(right.values + k * WIDTH);
            for (int i = 0; i < HEIGHT; ++i)
                for (int v = 0; v < 3; ++v) held[i][v] += left[i][k * STEP] * factors[v];
        }
        for (int i = 0; i < HEIGHT; ++i)
            for (int v = 0; v < 3; ++v) tile[i][v] = held[i][v];
    }

    [[gnu::always_inline]] static void store(float* row, const Vector (&sums)[3], int64_t width, bool adds) {
        if (width >= WIDTH) {
            Vector* vectors = reinterpret_cast<Vector*>(row);
            for (int v = 0; v < 3; ++v) vectors[v] = adds ? vectors[v] + sums[v] : sums[v];
        } else {
            const float* values = reinterpret_cast<const float*>(sums);
            for (int j = 0; j < width; ++j) row[j] = adds ? row[j] + values[j] : values[j];
        }
    }

    // The result's columns from `first` to `last`. The first panel is for `right`, the others for a transposed `left`.
    [[gnu::always_inline]] static void multiply(const Product& product, int64_t first, int64_t last, Panel* panels) {
        const auto [result, left, right, adds, transposes] = product;
        for (int64_t top = 0; top < right.height; top += DEPTH) {
            const int depth = std::min(DEPTH, right.height - top);
            for (int64_t i = 0; transposes && i < result.height; i += WIDTH) fill(panels[1 + i / WIDTH], left, top, i);
            for (int64_t start = first; start < last; start += WIDTH) {
                fill(panels[0], right, top, start);
                for (int64_t upper = 0; upper < result.height; upper += HEIGHT) {
                    const float* rows[HEIGHT];
                    for (int n = 0; n < HEIGHT; ++n) {
                        const int64_t i = std::min(upper + n, result.height - 1);
                        rows[n] = transposes ? panels[1 + i / WIDTH].values + i % WIDTH : left.row(i) + top;
                        for (int j = 0; j < WIDTH; j += LINE) __builtin_prefetch(result.row(i) + start + j, 1);
                    }
                    Tile tile;
                    transposes ? sum<WIDTH>(tile, rows, panels[0], depth) : sum<1>(tile, rows, panels[0], depth);
                    for (int n = 0; n < HEIGHT && upper + n < result.height; ++n)
                        store(result.row(upper + n) + start, tile[n], last - start, adds || top > 0);
                }
            }
        }
    }
};

[[gnu::target("avx512f")]] void with_avx512(const Product& product, int64_t first, int64_t last, Panel* panels) {
    Tiles<16, 8>::multiply(product, first, last, panels);
}

[[gnu::target("avx2,fma")]] void with_avx2(const Product& product, int64_t first, int64_t last, Panel* panels) {
    Tiles<8, 4>::multiply(product, first, last, panels);
}

Product checked(const std::array<Operand, 3>& operands, bool adds, bool transposes_left) {
    const Matrix result(operands[0]), left(operands[1]), right(operands[2]);
    const int64_t height = transposes_left ? left.width : left.height;
    const int64_t depth = transposes_left ? left.height : left.width;
    if (height != result.height || depth != right.height || right.width != result.width || (depth == 0 && !adds))
        throw std::invalid_argument("the sizes of a product do not fit");
    if (result.column_step != 1 || (left.column_step != 1 && !transposes_left))
        throw std::invalid_argument("the rows of the result and of the left factor must be contiguous");
    return {result, left, right, adds, transposes_left};
}

void multiply(
    const std::vector<std::array<Operand, 3>>& operands, bool adds, bool transposes_left, int lanes, int threads
) {
    std::vector<Product> products;
    for (const auto& three : operands) products.push_back(checked(three, adds, transposes_left));
    if (products.empty()) return;
    const int64_t count = products.size(), tile = 3 * lanes;
    int64_t panels = 1;
    for (const Product& product : products)
        if (transposes_left) panels = std::max(panels, 2 + product.result.height / tile);
    const std::unique_ptr<Panel[]> scratch(new Panel[threads * panels]);
    // Picked rows of several results may be the same ones. Then a thread takes some columns of all, in order.
    const int64_t together = products[0].result.picks ? count : 1;
    const int64_t shares = together > 1 ? threads : (4 * threads + count - 1) / count;
    const py::gil_scoped_release unlocked;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (int64_t begin = 0; begin < count; begin += together) {
        for (int64_t share = 0; share < shares; ++share) {
            Panel* own = &scratch[omp_get_thread_num() * panels];
            for (int64_t index = begin; index < begin + together; ++index) {
                const int64_t width = products[index].result.width, tiles = (width + tile - 1) / tile;
                const int64_t first = tiles * share / shares * tile, last = tiles * (share + 1) / shares * tile;
                if (first == last) continue;
                (lanes == 16 ? with_avx512 : with_avx2)(products[index], first, std::min(last, width), own);
            }
        }
    }
}

}  // namespace

PYBIND11_MODULE(x86_tiles, module) {
    using namespace py::literals;
    module.def("multiply", multiply, "products"_a.noconvert(), "adds"_a, "transposes_left"_a, "lanes"_a, "threads"_a);
}
