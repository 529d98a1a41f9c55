// What the CPU does for one point. Everything here is inlined into cpu.cpp's entry points, and so
// is compiled once for each instruction set.
#pragma once

#include <cstring>

#include "cell.h"

namespace trilinear {

// How to keep requests to memory in flight. Each was the fastest on one family of processors.
struct Ordinary {
  static constexpr int ahead = 1024, locality = 3;  // bytes, and the prefetch's hint
  static constexpr bool two_places = true;          // a thread reads from two places by turns
};
struct Streaming : Ordinary {
  static constexpr int locality = 0;  // what is fetched displaces nothing from the cache
};
struct FarAhead : Ordinary {
  static constexpr int ahead = 8192;
  static constexpr bool two_places = false;
};

// One vector register of T. Without `dense`, its elements may lie any distance apart in memory.
template <typename T, int bytes, bool dense, typename Fetch = Ordinary>
struct Lanes : Fetch {
  typedef T Vector __attribute__((vector_size(bytes)));
  static constexpr int size = bytes / sizeof(T);

  static TRILINEAR_INLINE Vector load(const T* from) {
    Vector vector;
    std::memcpy(&vector, from, bytes);
    return vector;
  }

  static TRILINEAR_INLINE Vector load(const View<T>& view, int64_t n, int corner, int64_t f) {
    if (dense || view.last_stride == 1) return load(view.row(n, corner) + f);
    Vector vector = {};
    for (int lane = 0; lane < size; ++lane) vector[lane] = view.at(n, corner, f + lane);
    return vector;
  }

  static TRILINEAR_INLINE void store(T* out, Vector vector) { std::memcpy(out, &vector, bytes); }
};

constexpr int kCacheLine = 64, kWideRow = 512;  // bytes

template <typename L>
TRILINEAR_INLINE void prefetch(const void* base, int64_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset + L::ahead;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, L::locality);
}

// Reading eight rows side by side hides from the hardware that memory is consumed in order. So the
// step at feature f asks for its share of the next point.
template <typename L, typename T>
TRILINEAR_INLINE void prefetch_next_point(const View<T>& feats, int64_t n, int64_t f) {
  for (int offset = 0; offset < 8 * L::size * int(sizeof(T)); offset += kCacheLine) {
    prefetch<L>(feats.row(n), (feats.point_stride + 8 * f) * sizeof(T) + offset);
  }
}

// For narrow rows: the sum stays in a register. Returns the count of features done.
template <typename L, typename T>
TRILINEAR_INLINE int64_t blend_side_by_side(const Problem<T>& p, int64_t n, const T (&weights)[8]) {
  int64_t f = 0;
  for (; f + L::size <= p.features; f += L::size) {
    prefetch_next_point<L>(p.feats, n, f);
    typename L::Vector sum = {};
    for (int c = 0; c < 8; ++c) sum += weights[c] * L::load(p.feats, n, c, f);
    L::store(p.out + n * p.features + f, sum);
  }
  return f;
}

// For wide rows: feats is read strictly in order, and the sum stays in the cache.
template <typename L, typename T>
TRILINEAR_INLINE int64_t blend_row_by_row(const Problem<T>& p, int64_t n, const T (&weights)[8]) {
  const int64_t done = p.features / L::size * L::size;
  T* out = p.out + n * p.features;
  for (int c = 0; c < 8; ++c) {
    for (int64_t f = 0; f < done; f += L::size) {
      prefetch<L>(p.feats.row(n, c), f * sizeof(T));
      const auto sum = c ? L::load(out + f) : typename L::Vector{};
      L::store(out + f, sum + weights[c] * L::load(p.feats, n, c, f));
    }
  }
  return done;
}

template <typename L, typename T>
TRILINEAR_INLINE void interpolate_point(const Problem<T>& p, int64_t n, const T (&weights)[8]) {
  const bool wide = p.features * sizeof(T) >= kWideRow;
  int64_t f = wide ? blend_row_by_row<L>(p, n, weights) : blend_side_by_side<L>(p, n, weights);
  for (; f < p.features; ++f) {
    T sum = 0;
    for (int c = 0; c < 8; ++c) sum += weights[c] * p.feats.at(n, c, f);
    p.out[n * p.features + f] = sum;
  }
}

template <typename L, typename T>
TRILINEAR_INLINE void feats_gradient_point(const Problem<T>& p, int64_t n, const T (&weights)[8]) {
  for (int c = 0; c < 8; ++c) {
    T* out = p.out + (n * 8 + c) * p.features;
    int64_t f = 0;
    for (; f + L::size <= p.features; f += L::size) {
      L::store(out + f, weights[c] * L::load(p.grad, n, 0, f));
    }
    for (; f < p.features; ++f) out[f] = weights[c] * p.grad.at(n, 0, f);
  }
}

template <typename L, typename T>
TRILINEAR_INLINE void points_gradient_point(const Problem<T>& p, int64_t n, const Position<T>& at) {
  typename L::Vector sums[8] = {};
  int64_t f = 0;
  for (; f + L::size <= p.features; f += L::size) {
    prefetch_next_point<L>(p.feats, n, f);
    const auto grad = L::load(p.grad, n, 0, f);
    for (int c = 0; c < 8; ++c) sums[c] += grad * L::load(p.feats, n, c, f);
  }
  T dots[8] = {};
  for (int c = 0; c < 8; ++c) {
    for (int lane = 0; lane < L::size; ++lane) dots[c] += sums[c][lane];
  }
  for (; f < p.features; ++f) {
    for (int c = 0; c < 8; ++c) dots[c] += p.grad.at(n, 0, f) * p.feats.at(n, c, f);
  }
  for (int axis = 0; axis < 3; ++axis) p.out[n * 3 + axis] = at.slope(dots, axis);
}

// The problem comes by value, so that the compiler knows that no store changes it.
template <Operator op, typename L, typename T>
TRILINEAR_INLINE void run_points(const Problem<T> p, int64_t begin, int64_t end) {
  const int64_t half = (end - begin + 1) / 2;
  constexpr bool by_turns = L::two_places && op != Operator::feats_gradient;
  for (int64_t turn = 0; turn < end - begin; ++turn) {
    const int64_t n = begin + (by_turns ? turn / 2 + turn % 2 * half : turn);
    const Position<T> at(p.points, n);
    T weights[8];
    for (int c = 0; c < 8; ++c) weights[c] = at.weight(c);
    if constexpr (op == Operator::interpolate) interpolate_point<L>(p, n, weights);
    if constexpr (op == Operator::feats_gradient) feats_gradient_point<L>(p, n, weights);
    if constexpr (op == Operator::points_gradient) points_gradient_point<L>(p, n, at);
  }
}

}  // namespace trilinear
