// The CPU library: picks an instruction set, asks for huge pages, and shares out the points.
#include <sys/mman.h>

#include <cstdlib>
#include <string_view>

#include "cpu_kernels.h"
#include "operators.h"

namespace trilinear {
namespace {

constexpr int64_t kFeaturesPerTask = 8192;  // less work than this is not worth waking a thread
constexpr uintptr_t kHugePage = 2 << 20;

bool setting_is(const char* name, std::string_view value) {
  const char* setting = std::getenv(name);
  return setting && setting == value;
}

// A fresh output has no memory behind it yet. Its first write faults once per 4 KB, which costs
// more than the arithmetic; with huge pages it faults once per 2 MB.
void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  const auto start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t last = (start + bytes) / kHugePage * kHugePage;
  if (first < last && !setting_is("TRILINEAR_HUGE_PAGES", "0")) {
    madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);  // a refusal is harmless
  }
#endif
}

template <Operator op, typename T, bool dense>
void run_baseline(const Problem<T>& p, int64_t begin, int64_t end) {
  run_points<op, Lanes<T, 16, dense>>(p, begin, end);
}

#ifdef __x86_64__
template <Operator op, typename T, bool dense, typename Fetch = Ordinary>
__attribute__((target("avx2,fma"))) void run_avx2(const Problem<T>& p, int64_t begin, int64_t end) {
  run_points<op, Lanes<T, 32, dense, Fetch>>(p, begin, end);
}

bool use_avx2() {
  static const bool chosen = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                             !setting_is("ATEN_CPU_CAPABILITY", "default");
  return chosen;
}
#else
bool use_avx2() { return false; }
#endif

template <Operator op, typename T>
void run_on_threads(const Problem<T>& p, int64_t outputs) {
  const bool dense = (!p.feats.data || p.feats.last_stride == 1) &&
                     (!p.grad.data || p.grad.last_stride == 1);
  auto kernel = dense ? run_baseline<op, T, true> : run_baseline<op, T, false>;
#ifdef __x86_64__
  if (use_avx2()) kernel = dense ? run_avx2<op, T, true> : run_avx2<op, T, false>;
  if (use_avx2() && dense && __builtin_cpu_is("amd")) {
    const bool is_recent = __builtin_cpu_supports("avx512f");  // Zen 4 and later
    kernel = is_recent ? run_avx2<op, T, true, FarAhead> : run_avx2<op, T, true, Streaming>;
  }
#endif
  advise_huge_pages(p.out, outputs * sizeof(T));
  const int64_t grain = 1 + kFeaturesPerTask / (p.features + 8);
  torch::stable::parallel_for(0, p.count, grain,
                              [&](int64_t begin, int64_t end) { kernel(p, begin, end); });
}

}  // namespace

template <Operator op>
void run(const Call& call) {
  switch (call.out.scalar_type()) {
    case ScalarType::Float:
      return run_on_threads<op>(call.as<float>(), call.out.numel());
    case ScalarType::Double:
      return run_on_threads<op>(call.as<double>(), call.out.numel());
    default:
      STD_TORCH_CHECK(false, "on the CPU, the dtype must be float32 or float64");
  }
}

}  // namespace trilinear

extern "C" __attribute__((visibility("default"))) const char* trilinear_instruction_set() {
  return trilinear::use_avx2() ? "avx2" : "baseline";
}

TRILINEAR_REGISTER(CPU)
