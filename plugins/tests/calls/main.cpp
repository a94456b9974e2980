// Prints its instruction set, then answers each call on stdin, for tests/support/wire.py.
// A call follows a line with its size. An answer is a line of "error MESSAGE", or for each output
// a line of "TYPE BYTES DIMENSION..." and then those bytes.

#include <iostream>

#include "cpu/dispatch.h"
#include "tests/calls/call.h"

int main() {
  using namespace deploy_nms;
  std::cout << cpu::choose_routines().name << std::endl;
  for (size_t size; std::cin >> size; std::cout.flush()) {
    std::string bytes(size, '\0');
    std::cin.ignore().read(bytes.data(), size);
    try {
      for (const calls::Array& output : calls::run(calls::Call(bytes), INT32_MAX)) {
        std::cout << static_cast<int>(output.type) << ' ' << output.bytes.size();
        for (const int64_t extent : output.shape) std::cout << ' ' << extent;
        std::cout.put('\n').write(output.bytes.data(), output.bytes.size());
      }
    } catch (const Error& error) {
      std::cout << "error " << error.what() << '\n';
    }
  }
}
