// Kernels do nothing, except for a few of PyTorch's on whose results object collectives and
// Lightning branch. They are known by their mangled names, and their arguments are laid out as in
// aten/src/ATen/native/cuda. An elementwise kernel takes a count, a functor, and an array with the
// addresses of the output and the inputs.

#include <array>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <string_view>

#include "runtime.h"

namespace gpusim {
namespace {

// Reads a launch's arguments, which last only as long as the call, and returns the stream's work.
using Kernel = std::function<Work(dim3 grid, void** arguments)>;

// Written only while libraries load.
std::map<const void*, Kernel>& known_kernels() {
  static auto& kernels = *new std::map<const void*, Kernel>;
  return kernels;
}

template <typename T>
T argument(void** arguments, int index) {
  return *static_cast<T*>(arguments[index]);
}

// What follows `part` in `name`, or null.
const char* after(const char* name, const char* part) {
  const char* found = strstr(name, part);
  return found ? found + strlen(part) : nullptr;
}

// The size of the type that a mangled name begins with, or 0 for one that is not handled.
size_t mangled_type_size(std::string_view type) {
  if (type.starts_with("N3c104Half") || type.starts_with("N3c108BFloat16")) return 2;
  if (strchr("abh", type[0])) return 1;
  if (strchr("fi", type[0])) return 4;
  return strchr("dl", type[0]) ? 8 : 0;
}

Kernel fill(size_t size) {
  return [size](dim3, void** arguments) -> Work {
    size_t count = argument<int>(arguments, 0);
    std::string value(static_cast<char*>(arguments[1]), size);
    char* data = argument<char*>(arguments, 2);
    return [=] {
      for (size_t at = 0; at < count; at++) memcpy(data + at * size, value.data(), size);
    };
  };
}

// What the second operand of an elementwise kernel is.
enum Operand { kTensor, kNumber };

bool is_ordered(int relation, int64_t a, int64_t b) {
  return std::array{a >= b, a > b, a <= b, a < b}.at(relation);
}

bool is_equal(int relation, int64_t a, int64_t b) {
  return std::array{a == b, a != b}.at(relation);
}

// Compares int64s. The functor holds the relation, and then the number if there is one.
Kernel compare(decltype(&is_equal) holds, Operand operand) {
  return [=](dim3, void** arguments) -> Work {
    int count = argument<int>(arguments, 0), relation = argument<int>(arguments, 1);
    int64_t number = operand == kNumber ? static_cast<int64_t*>(arguments[1])[1] : 0;
    auto data = static_cast<int64_t**>(arguments[2]);
    auto output = reinterpret_cast<bool*>(data[0]);
    int64_t *first = data[1], *second = operand == kTensor ? data[2] : nullptr;
    return [=] {
      for (int at = 0; at < count; at++)
        output[at] = holds(relation, first[at], second ? second[at] : number);
    };
  };
}

// Adds int64s. The functor holds the number if there is one, and then `alpha`.
Kernel add(Operand operand) {
  return [=](dim3, void** arguments) -> Work {
    int count = argument<int>(arguments, 0);
    auto functor = static_cast<int64_t*>(arguments[1]);
    auto data = static_cast<int64_t**>(arguments[2]);
    int64_t number = functor[0], alpha = functor[operand == kNumber];
    int64_t *output = data[0], *first = data[1], *second = operand == kTensor ? data[2] : nullptr;
    return [=] {
      for (int at = 0; at < count; at++)
        output[at] = first[at] + alpha * (second ? second[at] : number);
    };
  };
}

bool is_on_device(const void* pointer) {
  cudaPointerAttributes attributes;
  return !cudaPointerGetAttributes(&attributes, pointer) && attributes.type == cudaMemoryTypeDevice;
}

// Sums a whole contiguous tensor of int64s. The offsets are those of ReduceOp in Reduce.cuh.
Work sum(dim3, void** arguments) {
  struct ReduceOp {
    char before[20];
    int inputs, outputs;
    char between[964];
    int64_t *input, *output;
  };
  auto op = argument<ReduceOp>(arguments, 0);
  if (op.outputs != 1 || !is_on_device(op.input) || !is_on_device(op.output)) return nullptr;
  return [op] { *op.output = std::accumulate(op.input, op.input + op.inputs, int64_t(0)); };
}

// torch.cat of contiguous vectors, one for each row of the grid. The inputs are described by
// CatArrInputTensorMetadata in Shape.cu.
Kernel concatenate(size_t size) {
  return [size](dim3 grid, void** arguments) -> Work {
    struct Inputs {
      char* data[128];
      unsigned offset[128], length[128], elements[128];
    };
    char* output = argument<char*>(arguments, 0);
    auto inputs = argument<Inputs>(arguments, 1);
    if (argument<unsigned>(arguments, 4) != 1) return nullptr;  // the output's stride
    return [=] {
      for (unsigned at = 0; at < grid.y; at++)
        memcpy(output + inputs.offset[at] * size, inputs.data[at], inputs.elements[at] * size);
    };
  };
}

Kernel elementwise_kernel_named(const char* name) {
  if (const char* type = after(name, "11FillFunctorI"))
    return mangled_type_size(type) ? fill(mangled_type_size(type)) : nullptr;
  if (strstr(name, "14CompareFunctorIlEESt5arrayIPcLm3E")) return compare(is_ordered, kTensor);
  if (strstr(name, "21compare_scalar_kernelIlE")) return compare(is_ordered, kNumber);
  if (strstr(name, "16CompareEqFunctorIlE"))
    return compare(is_equal, strstr(name, "UnaryFunctor") ? kNumber : kTensor);
  if (strstr(name, "15CUDAFunctor_addIlE")) return add(kTensor);
  if (strstr(name, "21CUDAFunctorOnSelf_addIlE")) return add(kNumber);
  return nullptr;
}

Kernel kernel_named(const char* name) {
  if (strstr(name, "13reduce_kernel") && strstr(name, "11sum_functorIlllE")) return sum;
  // The template's arguments say: one dimension, and up to 128 contiguous inputs.
  if (strstr(name, "CatArrayBatchedCopy_") && strstr(name, "EEEjLi1ELi128ELi1E"))
    if (const char* size = after(name, "10OpaqueTypeILj")) return concatenate(atoi(size));
  bool is_contiguous = strstr(name, "vectorized_elementwise_kernel") ||
                       (strstr(name, "unrolled_elementwise_kernel") && !strstr(name, "WithCast"));
  return is_contiguous ? elementwise_kernel_named(name) : nullptr;
}

}  // namespace

void register_kernel(const void* kernel, const char* name) {
  static const bool is_tracing = setting("GPUSIM_TRACE_KERNELS", "0") == "1";
  if (Kernel model = kernel_named(name))
    known_kernels()[kernel] = model;
  else if (is_tracing)
    known_kernels()[kernel] = [name](dim3, void**) {
      return fprintf(stderr, "gpusim: skipped the kernel %s\n", name), Work();
    };
}

Work kernel_work(const void* kernel, dim3 grid, void** arguments) {
  auto found = known_kernels().find(kernel);
  return found == known_kernels().end() ? Work() : found->second(grid, arguments);
}

}  // namespace gpusim
