// The product of some rows with one stored matrix. Each thread takes a run of the result's columns.
#include "projection.h"
#include "team.h"

namespace {

template <class T>
bool multiply(Index threads, Way way, Index count, const Stack<T>& matrix, void* input, Index input_step,
              void* output, Index output_step) {
  constexpr Index UNIT = Matrices::ALIGNMENT;
  const Index depth = way == BACKWARD ? matrix.out : matrix.in;
  const Index units = ceil_div(way == BACKWARD ? matrix.in : matrix.out, UNIT);
  return over_runs(units, std::min(threads, units), [&](Index first, Index last, Index) {
    static thread_local Scratch memory;
    Projection<T> projection(matrix, way, memory, first * UNIT, last * UNIT);
    projection.begin(0, count);
    for_chunks<T>(0, count, [&](Index start, Index size) {
      const Rows<T> rows(depth, static_cast<T*>(input) + start * input_step, input_step);
      const auto result = [&](Index i) { return static_cast<T*>(output) + (start + i) * output_step; };
      projection.multiply_into(size, rows, result, false, {});
    });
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
