// The arithmetic of NCCL's data types.

#include <algorithm>
#include <bit>

#include "communicator.h"

namespace {

struct Bfloat16 {
  uint16_t bits;
  Bfloat16(float value) : bits(std::bit_cast<uint32_t>(value) >> 16) {}
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

// `parts` holds `count` elements from each rank in turn.
template <typename T>
void reduce_as(void* result, const void* parts, size_t count, int ranks, ncclRedOp_t op) {
  auto values = static_cast<const T*>(parts);
  for (size_t at = 0; at < count; at++) {
    T total = values[at];
    for (int rank = 1; rank < ranks; rank++) {
      T value = values[rank * count + at];
      if (op == ncclMax)
        total = std::max(total, value);
      else if (op == ncclMin)
        total = std::min(total, value);
      else if (op == ncclProd)
        total = total * value;
      else
        total = total + value;
    }
    static_cast<T*>(result)[at] = op == ncclAvg ? T(total / ranks) : total;
  }
}

struct Type {
  size_t size;
  decltype(&reduce_as<float>) reducer;
};

template <typename T>
constexpr Type kType = {sizeof(T), reduce_as<T>};

// In the order of ncclDataType_t. The two 8-bit floats are reduced as integers.
constexpr Type kTypes[] = {kType<int8_t>,  kType<uint8_t>,  kType<int32_t>,  kType<uint32_t>,
                           kType<int64_t>, kType<uint64_t>, kType<_Float16>, kType<float>,
                           kType<double>,  kType<Bfloat16>, kType<uint8_t>,  kType<uint8_t>};

}  // namespace

namespace gpusim {

size_t size_of(ncclDataType_t type) { return kTypes[type].size; }

void reduce(void* result, const void* parts, size_t count, int ranks, ncclDataType_t type,
            ncclRedOp_t op) {
  kTypes[type].reducer(result, parts, count, ranks, op);
}

}  // namespace gpusim
