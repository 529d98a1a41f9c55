// The least that trilinear's forward pass must do: read both inputs once, in order, and fill an
// output of the same shape. There are no weights, strides or odd sizes. AHEAD is in bytes.
#include <sys/mman.h>

#include <cstdint>

typedef float Line __attribute__((vector_size(64), aligned(4)));

extern "C" void plain_pass(const Line* feats, const float* points, Line* out, int64_t count,
                           int64_t lines, int threads) {
#ifdef MADV_HUGEPAGE
  const uintptr_t page = 2 << 20, first = (uintptr_t(out) + page - 1) / page * page;
  madvise((void*)first, uintptr_t(out + count * lines) / page * page - first, MADV_HUGEPAGE);
#endif
#pragma omp parallel for num_threads(threads)
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t line = i * lines; line < (i + 1) * lines; ++line) {
      Line sum = Line{} + points[3 * i];
      for (const Line* from = feats + 8 * line; from < feats + 8 * line + 8; ++from) {
        if (AHEAD) __builtin_prefetch((const char*)from + AHEAD);
        sum += *from;
      }
      out[line] = sum;
    }
  }
}
