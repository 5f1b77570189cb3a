// Runs kernel calls that arrive on standard input; __init__.py is the other end. Each tensor gets an
// allocation of exactly its extent, so that AddressSanitizer sees the first byte read beyond it.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "interface.h"

void serve(const uq::Kernel& kernel) {
  const int64_t views = kernel.views;
  auto read = [](void* to, size_t bytes) {
    if (fread(to, 1, bytes, stdin) != bytes) exit(1);
  };
  std::vector<int64_t> arguments(kernel.bytes / 8), bytes(views);
  read(arguments.data(), kernel.bytes);
  read(bytes.data(), 8 * views);
  uq::View* view = reinterpret_cast<uq::View*>(arguments.data());
  for (int64_t i = 0; i < views; ++i) {
    if (bytes[i]) read(view[i].data = malloc(bytes[i]), bytes[i]);
  }
  kernel.run(arguments.data());
  for (int64_t i = 0; i < views; ++i) {
    if (bytes[i]) fwrite(view[i].data, 1, bytes[i], stdout);
    free(view[i].data);
  }
  fflush(stdout);
}

int main() {
  for (char name[32]; fread(name, sizeof name, 1, stdin);) {
    const uq::Kernel* kernel = uq::UQ_SET;
    while (strcmp(kernel->name, name)) ++kernel;
    serve(*kernel);
  }
}
