// A stack of matrices as it is stored: in any format, and in one piece or in many.
//
// The structs are filled in by matrices.py, and formats.py says what a format means.
#pragma once

#include "tiles.h"

// The kinds of code, and then the plain numbers. Scales are of some of these kinds too.
enum Number : Index { NIBBLE, INT8, UINT8, E4M3, E5M2, E8M0, FP16, BF16, FP32 };

constexpr Index bits_of(Number kind) { return kind == NIBBLE ? 4 : kind < FP16 ? 8 : kind < FP32 ? 16 : 32; }

struct Format {
  Number codes, scales, rounding;
  Index group;  // columns that share a scale, or 0 for a whole row
  Index is_high_first;
  float reciprocal;                 // of the divisor
  float levels[16];                 // of the 4-bit codes
  std::uint8_t level_bytes[4][16];  // the same, with the lowest byte of each first
  float byte_scales[256];           // what the scales stand for, if each is a byte
};

// Rows that are `step` bytes apart. `first` is null if there are none.
struct Strided {
  const char* first;
  Index step;

  const char* operator[](Index row) const { return first + row * step; }
};

struct Piece {
  Index rows, rows_per_scale;
  Strided codes, scales, zeros, global_scales;
};

// Some rows and columns of one expert's matrix.
struct Window {
  Index expert, row, rows, column, columns;
};

// Where decoded rows go. Each has its columns in runs of `PANEL`, which are `panel_step` apart.
template <class T>
struct Places {
  T* first;
  Index row_step, panel_step;
};

struct Matrices {
  static constexpr Index ALIGNMENT = 32;  // of a window's first column
  static constexpr Index WIDEST = 1024;   // window

  const Format* format;
  const Piece* pieces;
  Index pieces_per_expert;  // or 0 if one piece has the rows of all experts
  Index rows;               // of an expert
  Index is_transposed;      // a row is an input, and not an output

  template <class T>
  bool are_stored_as() const {
    return format->codes == (PER_CELL<T> == 1 ? FP32 : BF16);
  }

  // For matrices that are not stored as T. It fills rows up to a multiple of `ALIGNMENT`, with any values.
  template <class T>
  void decode(Window window, Places<T> to) const;

  // How far apart `read` puts decoded rows. It is not a power of two.
  template <class T>
  static constexpr Index room_step(Index columns) {
    return (columns + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT + 16 * PER_CELL<T>;
  }

  // Points `rows` at the window's, as T: where they lie, or else decoded into `room`.
  template <class T>
  void read(Window window, T* room, const T** rows) const;

  // Decodes two windows of the same columns, and of at most `LANES` rows, into the halves of an fp32
  // panel, with each row as a column. It returns false, and does nothing, for what it does not take:
  // formats other than the common 4-bit ones, and windows at an edge. Its groups are of 16 or more,
  // so its windows may be 16 times as wide as others.
  bool decode_as_columns(Window left, Window right, float* panel) const;

  // Adds the memory that `read` will want for that window.
  void announce(Window window, Lookahead& later) const;

  // Where the codes of one of an expert's rows begin.
  const char* start_of(Index expert, Index row) const;
};
