// The product of some rows with one stored matrix, and the gradient of such a matrix.
#include "projection.h"
#include "team.h"

namespace {

constexpr Index UNIT = Matrices::ALIGNMENT;

// Each thread takes a run of the result's columns. If those are too few, it takes some of the rows.
template <class T>
bool multiply(Index threads, Way way, Index count, const Stack<T>& matrix, void* input, Index input_step,
              void* output, Index output_step) {
  const Index depth = way == BACKWARD ? matrix.out : matrix.in;
  const Index units = ceil_div(way == BACKWARD ? matrix.in : matrix.out, UNIT);
  const Index across = std::min(threads, units), down = std::min(threads / across, ceil_div(count, CHUNK));
  return in_parallel(across * down, [&](Index part) {
    static thread_local Scratch memory;
    const Index column = part % across, row = part / across;
    const Index first = units * column / across, last = units * (column + 1) / across;
    // Runs start with a tile, so that the last tile's rows are within the padded input.
    const auto cut = [&](Index n) { return std::min(count, round_up(count * n / down, UNIT)); };
    const Index top = cut(row), bottom = cut(row + 1);
    Projection<T> projection(matrix, way, memory, first * UNIT, last * UNIT);
    projection.begin(0, bottom - top);
    for_chunks<T>(top, bottom, [&](Index start, Index size) {
      const Rows<T> rows(depth, static_cast<T*>(input) + start * input_step, input_step);
      const auto result = [&](Index i) { return static_cast<T*>(output) + (start + i) * output_step; };
      projection.multiply_into(size, rows, result, false, {});
    });
  });
}

// Each thread takes a run of the longer side, so that all of them pack only the shorter.
template <class T>
bool add_gradient(Index threads, Index count, Index out, Index in, const T* grad, Index grad_step,
                  const T* input, Index input_step, float* total) {
  constexpr Index DEPTH = 256 * PER_CELL<T>, WIDTH = 512;  // of the inputs that are packed at once
  const Index units = ceil_div(std::max(out, in), UNIT);
  return over_runs(units, std::min(threads, units), [&](Index first, Index last, Index) {
    static thread_local Scratch memory;
    float* packed = memory.take(packed_size<T>(DEPTH, WIDTH));
    const bool splits_rows = out >= in;
    const Index top = splits_rows ? first * UNIT : 0, bottom = splits_rows ? std::min(out, last * UNIT) : out;
    const Index left = splits_rows ? 0 : first * UNIT, right = splits_rows ? in : std::min(in, last * UNIT);
    for (Index j = left; j < right; j += WIDTH) {
      for (Index k = 0; k < count; k += DEPTH) {
        const Index width = std::min(WIDTH, right - j), depth = std::min(DEPTH, count - k);
        pack_rows(packed, depth, width, lines_of(input + k * input_step + j, input_step));
        transposed_product(bottom - top, depth, width, lines_of(grad + k * grad_step + top, grad_step), packed,
                           [&](Index i) { return total + (top + i) * in + j; }, true);
      }
    }
  });
}

}  // namespace

// output = input W', or input W if `is_backward`. No size is 0, and bf16 rows are padded as
// product.h asks.
extern "C" bool linear(Index threads, Index is_bf16, Index is_backward, Index count, Index out, Index in,
                       const Matrices* weight, void* input, Index input_step, void* output,
                       Index output_step) {
  const Way way = is_backward ? BACKWARD : FORWARD;
  const auto run = [&](auto element) {
    const Stack<decltype(element)> matrix{out, in, 0, *weight, nullptr, nullptr, nullptr};
    return multiply(threads, way, count, matrix, input, input_step, output, output_step);
  };
  return is_bf16 ? run(Bf16()) : run(float());
}

// total [out, in] += grad' input. No size is 0.
extern "C" bool add_weight_gradient(Index threads, Index is_bf16, Index count, Index out, Index in, void* grad,
                                    Index grad_step, void* input, Index input_step, float* total) {
  const auto run = [&](auto element) {
    using T = decltype(element);
    return add_gradient(threads, count, out, in, (T*)grad, grad_step, (T*)input, input_step, total);
  };
  return is_bf16 ? run(Bf16()) : run(float());
}
