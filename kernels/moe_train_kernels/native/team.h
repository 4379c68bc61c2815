// Runs work on the OpenMP threads that torch already has.
#pragma once

#include <omp.h>

#include <new>

#include "vectors.h"

// What a kernel returns. One that takes no indices returns a bool, which reads as the first two.
enum Status : std::uint8_t { NO_MEMORY, DONE, BAD_INDEX };

// Calls `work(part)` for each part. Results depend on `parts`, not on which thread takes which.
// Returns false if memory ran out, since no exception may leave a parallel region.
template <class Work>
bool in_parallel(Index parts, Work work) {
  bool fine = true;
#pragma omp parallel for num_threads(parts) schedule(static, 1) reduction(&& : fine)
  for (Index part = 0; part < parts; ++part) {
    try {
      work(part);
    } catch (const std::bad_alloc&) {
      fine = false;
    }
  }
  return fine;
}

// The threads that a pass over that many numbers is worth.
inline Index threads_for(Index numbers, Index threads) { return numbers < 1 << 14 ? 1 : threads; }

// Calls `work(first, last, part)` on equal runs of range(count).
template <class Work>
bool over_runs(Index count, Index parts, Work work) {
  return in_parallel(parts, [&](Index part) {
    work(count * part / parts, count * (part + 1) / parts, part);
  });
}
