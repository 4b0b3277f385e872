#include "host/instruction_sets.h"

#ifdef TS_X86_KERNELS
#include <cpuid.h>
#endif

#include <stdexcept>

namespace ts {
namespace {

struct Build {
  const char* name;
  const Kernels* kernels;
};

// The features tested here match the flags in CMakeLists.txt. The builtin also checks that the operating
// system saves the wide registers.
std::vector<Build> runnable_builds() {
  std::vector<Build> builds;
#ifdef TS_X86_KERNELS
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    builds.push_back({"avx512", &avx512_kernels});
  }
  // Not every compiler's builtin knows F16C.
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (__builtin_cpu_supports("avx2") && has_f16c) builds.push_back({"avx2", &avx2_kernels});
#endif
  builds.push_back({"portable", &portable_kernels});
  return builds;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Build& build : runnable_builds()) names.emplace_back(build.name);
  return names;
}

const Kernels& kernels_for(const std::string& name) {
  for (const Build& build : runnable_builds()) {
    if (name == build.name) return *build.kernels;
  }
  throw std::invalid_argument("This CPU has no kernels named '" + name + "'. Use one of instruction_sets().");
}

}  // namespace ts
