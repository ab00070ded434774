// Runs an exported model on zeros: infer [SIZE], where SIZE is for every open dimension.
#include <array>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "model.h"

namespace {

void check(tvm_prep_status status) {
  if (status != TVM_PREP_OK) throw std::runtime_error(model_message());
}

struct Outputs : std::array<tvm_prep_tensor, model_OUTPUT_COUNT> {
  Outputs() : array{} {}
  Outputs(const Outputs&) = delete;
  ~Outputs() { model_release(data()); }
};

// The memory behind one input.
struct Input {
  std::vector<int64_t> shape;
  std::vector<char> bytes;

  tvm_prep_tensor zeros(const tvm_prep_value& value, int64_t open_size) {
    size_t size = value.bits / 8;
    for (int axis = 0; axis < value.ndim; axis++) {
      shape.push_back(value.shape[axis] < 0 ? open_size : value.shape[axis]);
      size *= shape.back();
    }
    bytes.resize(size);
    return {bytes.data(), {1, 0}, value.ndim, {value.code, value.bits, 1}, shape.data(), nullptr, 0};
  }
};

void print(const tvm_prep_value& value, const tvm_prep_tensor& tensor) {
  int64_t count = 1;
  std::cout << value.name << ": ";
  for (int axis = 0; axis < tensor.ndim; count *= tensor.shape[axis++])
    std::cout << (axis ? "x" : "") << tensor.shape[axis];
  if (count && value.code == TVM_PREP_FLOAT && value.bits == 32)
    std::cout << ", starts with " << *static_cast<float*>(tensor.data);
  std::cout << "\n";
}

}  // namespace

int main(int argc, char** argv) try {
  model_model* opened;
  check(model_open(/*weights=*/nullptr, /*threads=*/0, &opened));
  std::unique_ptr<model_model, decltype(&model_close)> model(opened, model_close);

  std::vector<Input> memory(model_INPUT_COUNT);
  std::vector<tvm_prep_tensor> inputs;
  for (int i = 0; i < model_INPUT_COUNT; i++)
    inputs.push_back(memory[i].zeros(*model_input(i), argc > 1 ? std::stoll(argv[1]) : 32));

  Outputs outputs;
  check(model_run(model.get(), inputs.data(), outputs.data()));
  for (int i = 0; i < model_OUTPUT_COUNT; i++) print(*model_output(i), outputs[i]);
} catch (const std::exception& error) {
  std::cerr << "Error: " << error.what() << "\n";
  return 1;
}
