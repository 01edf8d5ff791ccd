#include "bellwire/tensor.h"

#include <cmath>
#include <cstring>

#include "bellwire/error.h"

namespace bellwire {
namespace {

template <typename T>
std::vector<double> Widen(const std::string& data) {
  std::vector<double> numbers(data.size() / sizeof(T));
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    // A string's bytes need not be aligned for T.
    T element;
    std::memcpy(&element, data.data() + i * sizeof(T), sizeof(T));
    numbers[i] = static_cast<double>(element);
  }
  return numbers;
}

// C++17 has no 16-bit float. The only such tensors from a server are actions, which are finite.
std::vector<double> WidenHalves(const std::string& data) {
  std::vector<double> numbers = Widen<uint16_t>(data);
  for (double& number : numbers) {
    const int bits = static_cast<int>(number), exponent = bits >> 10 & 31, fraction = bits & 1023;
    number = exponent ? std::ldexp(1024 + fraction, exponent - 25) : std::ldexp(fraction, -24);
    if (bits >> 15) number = -number;
  }
  return numbers;
}

}  // namespace

Tensor Tensor::Dict(std::map<std::string, Tensor> members) {
  Tensor whole;
  for (auto& [name, member] : members) {
    if (!member.empty()) (*whole.message_.mutable_members())[name] = std::move(member.message_);
  }
  return whole;
}

Tensor Tensor::Tuple(std::vector<Tensor> members) {
  std::map<std::string, Tensor> named;
  for (std::size_t i = 0; i < members.size(); ++i) named[std::to_string(i)] = std::move(members[i]);
  return Dict(std::move(named));
}

Tensor Tensor::operator[](const std::string& name) const {
  const auto found = message_.members().find(name);
  if (found != message_.members().end()) return Tensor(found->second);
  std::string names;
  for (const auto& member : message_.members()) names += " \"" + member.first + '"';
  throw Error(grpc::INVALID_ARGUMENT,
              "the tensor has no member \"" + name + "\"; it has" + (names.empty() ? " none" : names));
}

std::vector<double> Tensor::Numbers() const {
  if (!message_.members().empty()) {
    throw Error(grpc::INVALID_ARGUMENT, "the tensor is of a Dict or a Tuple; pick a member with []");
  }
  const std::string& data = message_.data();
  switch (message_.dtype()) {
    case v1::DTYPE_FLOAT16: return WidenHalves(data);
    case v1::DTYPE_FLOAT32: return Widen<float>(data);
    case v1::DTYPE_FLOAT64: return Widen<double>(data);
    case v1::DTYPE_INT8: return Widen<int8_t>(data);
    case v1::DTYPE_INT16: return Widen<int16_t>(data);
    case v1::DTYPE_INT32: return Widen<int32_t>(data);
    case v1::DTYPE_INT64: return Widen<int64_t>(data);
    case v1::DTYPE_BOOL:
    case v1::DTYPE_UINT8: return Widen<uint8_t>(data);
    case v1::DTYPE_UINT16: return Widen<uint16_t>(data);
    case v1::DTYPE_UINT32: return Widen<uint32_t>(data);
    case v1::DTYPE_UINT64: return Widen<uint64_t>(data);
    case v1::DTYPE_UNSPECIFIED: return {message_.values().begin(), message_.values().end()};
    default: throw Error(grpc::UNIMPLEMENTED, "the tensor's dtype is unknown to this client; upgrade it");
  }
}

double Tensor::Only() const {
  const std::vector<double> numbers = Numbers();
  if (numbers.size() == 1) return numbers[0];
  throw Error(grpc::INVALID_ARGUMENT,
              "the tensor has " + std::to_string(numbers.size()) + " elements, and not one; use Vector");
}

}  // namespace bellwire
