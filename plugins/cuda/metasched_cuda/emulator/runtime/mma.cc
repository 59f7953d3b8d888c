// ldmatrix and mma.sync, element by element as the PTX manual describes them.
//
// Each lane leaves its operands here. The warp converges, and its first lane, which is the first to
// go on, works out the results of all 32.
#include <string.h>

#include <algorithm>

#include "runtime.h"

namespace emulator {
namespace {

struct Lane {
  uint32_t row;
  uint32_t a[4], b[2], c[4];
  Registers result;
};

Lane all_lanes[kMaxThreads];

Lane* warp_lanes() { return all_lanes + running.actor - lane(); }

struct Position {
  int row, col;
};

// "Matrix Fragments for mma.m16n8k16 with floating point type", for element i of a lane.
struct M16N8K16 {
  static constexpr int k = 16;
  static Position a(int group, int thread, int i) {
    bool upper = i < 2 || (4 <= i && i < 6);
    return {upper ? group : group + 8, thread * 2 + (i & 1) + (i >= 4 ? 8 : 0)};
  }
  static Position b(int group, int thread, int i) {
    return {thread * 2 + (i & 1) + (i >= 2 ? 8 : 0), group};
  }
  static float value(Element type, const uint32_t* registers, int i) {
    return widen(type, registers[i / 2] >> i % 2 * 16);
  }
};

// "Matrix Fragments for mma.m16n8k32", for .s8 and .u8.
struct M16N8K32 {
  static constexpr int k = 32;
  static Position a(int group, int thread, int i) {
    bool upper = i < 4 || (8 <= i && i < 12);
    return {upper ? group : group + 8, thread * 4 + (i & 3) + (i >= 8 ? 16 : 0)};
  }
  static Position b(int group, int thread, int i) {
    return {thread * 4 + (i & 3) + (i >= 4 ? 16 : 0), group};
  }
  static int32_t value(Element type, const uint32_t* registers, int i) {
    uint8_t byte = registers[i / 4] >> i % 4 * 8;
    return type == Element::s8 ? int8_t(byte) : byte;
  }
};

// Both shapes have this layout for C and D.
Position accumulator(int group, int thread, int i) {
  return {i < 2 ? group : group + 8, thread * 2 + (i & 1)};
}

template <typename Shape>
void multiply(Element left, Element right) {
  using Sum = decltype(Shape::value(left, nullptr, 0));
  Lane* lanes = warp_lanes();
  Sum a[16][Shape::k], b[Shape::k][8];
  for (int id = 0; id < kWarpSize; ++id) {
    for (int i = 0; i < 16 * Shape::k / kWarpSize; ++i) {
      auto [row, col] = Shape::a(id >> 2, id % 4, i);
      a[row][col] = Shape::value(left, lanes[id].a, i);
    }
    for (int i = 0; i < 8 * Shape::k / kWarpSize; ++i) {
      auto [row, col] = Shape::b(id >> 2, id % 4, i);
      b[row][col] = Shape::value(right, lanes[id].b, i);
    }
  }
  for (int id = 0; id < kWarpSize; ++id) {
    for (int i = 0; i < 4; ++i) {
      auto [row, col] = accumulator(id >> 2, id % 4, i);
      Sum sum = __builtin_bit_cast(Sum, lanes[id].c[i]);
      for (int k = 0; k < Shape::k; ++k) sum += a[row][k] * b[k][col];
      lanes[id].result.words[i] = __builtin_bit_cast(uint32_t, sum);
    }
  }
}

// Lanes 8m to 8m + 7 give the rows of matrix m. Four consecutive lanes receive each of its rows,
// or with .trans each of its columns.
void load_matrix(int m, bool transposed, int line) {
  Lane* lanes = warp_lanes();
  uint16_t matrix[8][8];
  for (int r = 0; r < 8; ++r) {
    const char* row = shared_pointer(lanes[8 * m + r].row);
    check_alignment(row, sizeof matrix[r], "a row of the ldmatrix", line);
    check_read(row, sizeof matrix[r], warp_actor());
    memcpy(matrix[r], row, sizeof matrix[r]);
  }
  uint32_t rows[8];
  for (int r = 0; r < 8; ++r) rows[r] = lanes[8 * m + r].row;
  note_conflicts(rows, 8, sizeof *matrix);
  for (int id = 0; id < kWarpSize; ++id) {
    auto at = [&](int i) { return transposed ? matrix[i][id / 4] : matrix[id / 4][i]; };
    lanes[id].result.words[m] = at(id % 4 * 2) | uint32_t(at(id % 4 * 2 + 1)) << 16;
  }
}

}  // namespace

Registers load_matrices(int count, bool transposed, uint32_t row, int line) {
  Lane& self = all_lanes[running.actor];
  self.row = row;
  converge_warp({}, line);
  for (int m = 0; m < count && lane() == 0; ++m) load_matrix(m, transposed, line);
  return self.result;
}

Registers multiply_fragments(Element left, Element right, const uint32_t* a, const uint32_t* b,
                             const void* c, int line) {
  Lane& self = all_lanes[running.actor];
  memcpy(self.a, a, sizeof self.a);
  memcpy(self.b, b, sizeof self.b);
  memcpy(self.c, c, sizeof self.c);
  converge_warp({}, line);
  if (lane() == 0) {
    bool is_narrow = left == Element::s8 || left == Element::u8;
    is_narrow ? multiply<M16N8K32>(left, right) : multiply<M16N8K16>(left, right);
  }
  return self.result;
}

}  // namespace emulator
