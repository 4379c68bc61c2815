// Multiplies a few tokens by a stored matrix without packing it: each row comes from memory once.
//
// Sums are fp32. Each is added up in one order, whatever the other tokens and the threads are.
#pragma once

#include "matrices.h"

// Rows of fp32 in scratch memory, each with room up to a multiple of `Matrices::ALIGNMENT`.
class Table {
 public:
  Table(Index rows, Index width, Scratch& memory)
      : step_(Matrices::room_step<float>(width)), first_(memory.take(rows * step_)) {}

  float* operator[](Index row) const { return first_ + row * step_; }

 private:
  Index step_;
  float* first_;
};

// The tokens that a matrix multiplies, in fp32. If the op is in bf16 and the processor multiplies
// bf16, each row is followed by a copy in bf16.
class Inputs {
 public:
  const Index width;  // with the zeros that fill its last step
  const bool has_bf16;

  Inputs(Index rows, Index depth, bool is_bf16, Scratch& memory)
      : width(round_up(depth, Matrices::ALIGNMENT)),
        has_bf16(MULTIPLIES_BF16 && is_bf16),
        rows_(rows, has_bf16 ? width + width / 2 : width, memory) {}

  void put(Index row, Index column, Vec values) const {
    store(rows_[row] + column, values);
    if (has_bf16) store(reinterpret_cast<Bf16*>(rows_[row] + width) + column, values);
  }

  template <class T>
  const T* row(Index row) const {
    return reinterpret_cast<const T*>(rows_[row] + (PER_CELL<T> == 2 ? width : 0));
  }

 private:
  Table rows_;
};

// The tokens of one expert.
struct Batch {
  Index expert, count;
  const Index* rows;  // of the inputs
  Index first;        // its first token's number among those of all batches
};

// Some of a matrix's outputs.
struct Range {
  Index first, last;
};

// Adds the batch's products to that range of `sums`, which has a row for each of its tokens.
// Meanwhile it fetches what lies at `then`, which the caller will multiply next.
void add_products(const Matrices& matrices, Index depth, Range outputs, const Inputs& inputs, const Batch& batch,
                  float* const* sums, const char* then);
