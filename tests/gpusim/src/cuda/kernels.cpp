// Kernels do nothing, except for a few of PyTorch's that its object collectives depend on: filling
// a tensor, and adding, ordering and summing int64s. They are known by their mangled names. The
// first arguments of an elementwise one are a count, a functor, and the output's and inputs' data.

#include <array>
#include <cstring>
#include <map>
#include <numeric>
#include <string_view>

#include "runtime.h"

namespace gpusim {
namespace {

using Kernel = std::function<Work(void** arguments)>;

// Written only while libraries load.
std::map<const void*, Kernel>& known() {
  static auto& kernels = *new std::map<const void*, Kernel>;
  return kernels;
}

// The size of the type that a mangled name begins with, or 0 for one that is not handled.
size_t size_of(std::string_view type) {
  if (type.starts_with("N3c104Half") || type.starts_with("N3c108BFloat16")) return 2;
  if (strchr("abh", type[0])) return 1;
  if (strchr("fi", type[0])) return 4;
  return strchr("dl", type[0]) ? 8 : 0;
}

Work fill(size_t size, void** arguments) {
  size_t count = *static_cast<int*>(arguments[0]);
  std::string value(static_cast<char*>(arguments[1]), size);
  char* data = *static_cast<char**>(arguments[2]);
  return [=] {
    for (size_t at = 0; at < count; at++) memcpy(data + at * size, value.data(), size);
  };
}

Work compare(void** arguments) {
  int count = *static_cast<int*>(arguments[0]), relation = *static_cast<int*>(arguments[1]);
  auto data = *static_cast<std::array<int64_t*, 3>*>(arguments[2]);
  return [=] {
    for (int at = 0; at < count; at++) {
      int64_t a = data[1][at], b = data[2][at];
      reinterpret_cast<bool*>(data[0])[at] = std::array{a >= b, a > b, a <= b, a < b}.at(relation);
    }
  };
}

// The functor holds `alpha`, after the second operand if that is a plain number.
Work add(bool has_number, void** arguments) {
  int count = *static_cast<int*>(arguments[0]);
  auto functor = static_cast<int64_t*>(arguments[1]);
  auto data = static_cast<int64_t**>(arguments[2]);
  int64_t number = functor[0], alpha = functor[has_number];
  int64_t *output = data[0], *first = data[1], *second = has_number ? nullptr : data[2];
  return [=] {
    for (int at = 0; at < count; at++)
      output[at] = first[at] + alpha * (second ? second[at] : number);
  };
}

bool is_on_device(const void* pointer) {
  cudaPointerAttributes it;
  return !cudaPointerGetAttributes(&it, pointer) && it.type == cudaMemoryTypeDevice;
}

// The sum of a whole contiguous tensor. The offsets are those of ReduceOp in ATen's Reduce.cuh.
Work sum(void** arguments) {
  struct ReduceOp {
    char before[20];
    int inputs, outputs;
    char between[964];
    int64_t *input, *output;
  } op = *static_cast<ReduceOp*>(arguments[0]);
  if (op.outputs != 1 || !is_on_device(op.input) || !is_on_device(op.output)) return nullptr;
  return [op] { *op.output = std::accumulate(op.input, op.input + op.inputs, int64_t(0)); };
}

}  // namespace

void register_kernel(const void* kernel, const char* name) {
  if (strstr(name, "13reduce_kernel") && strstr(name, "11sum_functorIlllE")) known()[kernel] = sum;
  bool is_contiguous = strstr(name, "vectorized_elementwise_kernel") ||
                       (strstr(name, "unrolled_elementwise_kernel") && !strstr(name, "WithCast"));
  if (!is_contiguous) return;
  constexpr std::string_view kFill = "11FillFunctorI";
  if (const char* found = strstr(name, kFill.data())) {
    if (size_t size = size_of(found + kFill.size()))
      known()[kernel] = [size](void** arguments) { return fill(size, arguments); };
  } else if (strstr(name, "14CompareFunctorIlEESt5arrayIPcLm3E")) {
    known()[kernel] = compare;
  } else if (strstr(name, "15CUDAFunctor_addIlE") || strstr(name, "21CUDAFunctorOnSelf_addIlE")) {
    bool has_number = strstr(name, "OnSelf");
    known()[kernel] = [has_number](void** arguments) { return add(has_number, arguments); };
  }
}

Work kernel_work(const void* kernel, dim3, void** arguments) {
  auto found = known().find(kernel);
  return found == known().end() ? Work() : found->second(arguments);
}

}  // namespace gpusim
