// WMMA on 16x16x16 tiles. Any other shape or mix of types fails to compile.
#pragma once

#include "cuda_bf16.h"
#include "cuda_fp16.h"

namespace emulator {

template <typename T> struct Traits;
template <Element e, typename S> struct TraitsOf {
  static constexpr Element element = e;
  using Sum = S;
};
template <> struct Traits<half> : TraitsOf<Element::f16, float> {};
template <> struct Traits<nv_bfloat16> : TraitsOf<Element::bf16, float> {};
template <> struct Traits<float> : TraitsOf<Element::f32, void> {};
template <> struct Traits<signed char> : TraitsOf<Element::s8, int> {};
template <> struct Traits<unsigned char> : TraitsOf<Element::u8, int> {};
template <> struct Traits<int> : TraitsOf<Element::s32, void> {};

}  // namespace emulator

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

template <typename Use, int m, int n, int k, typename T, typename Layout = void>
struct fragment {
  static_assert(m == 16 && n == 16 && k == 16, "the emulator runs only 16x16x16 WMMA");
  emulator::Tile tile;
};

template <typename Use, typename T, typename Layout = void>
using Fragment = fragment<Use, 16, 16, 16, T, Layout>;

template <typename Use, typename T, typename Layout, typename Value>
__device__ inline void fill_fragment(Fragment<Use, T, Layout>& target, Value value,
                                     int line = __builtin_LINE()) {
  emulator::fill_tile(target.tile, emulator::Traits<T>::element, T(value), line);
}

template <typename Use, typename T, typename Layout>
__device__ inline void load_matrix_sync(Fragment<Use, T, Layout>& target, const T* address,
                                        unsigned ldm, int line = __builtin_LINE()) {
  static_assert(!std::is_void_v<Layout>, "loading an accumulator takes a layout");
  constexpr bool column_major = std::is_same_v<Layout, col_major>;
  constexpr auto element = emulator::Traits<T>::element;
  emulator::load_tile(target.tile, {address, ldm, element, column_major}, line);
}

template <typename T>
__device__ inline void load_matrix_sync(Fragment<accumulator, T>& target, const T* address,
                                        unsigned ldm, layout_t layout,
                                        int line = __builtin_LINE()) {
  constexpr auto element = emulator::Traits<T>::element;
  emulator::load_tile(target.tile, {address, ldm, element, layout == mem_col_major}, line);
}

template <typename T>
__device__ inline void store_matrix_sync(T* address, const Fragment<accumulator, T>& source,
                                         unsigned ldm, layout_t layout,
                                         int line = __builtin_LINE()) {
  static_assert(sizeof(T) == 4, "the emulator's accumulators are float or int");
  constexpr auto element = emulator::Traits<T>::element;
  emulator::store_tile(source.tile, {address, ldm, element, layout == mem_col_major}, line);
}

template <typename Sum, typename T, typename LayoutA, typename LayoutB>
__device__ inline void mma_sync(Fragment<accumulator, Sum>& d,
                                const Fragment<matrix_a, T, LayoutA>& a,
                                const Fragment<matrix_b, T, LayoutB>& b,
                                const Fragment<accumulator, Sum>& c, int line = __builtin_LINE()) {
  static_assert(std::is_same_v<Sum, typename emulator::Traits<T>::Sum>,
                "the emulator accumulates 16-bit floats in float, and 8-bit integers in int");
  emulator::multiply_tiles(d.tile, a.tile, b.tile, c.tile, emulator::Traits<Sum>::element, line);
}

}  // namespace nvcuda::wmma
