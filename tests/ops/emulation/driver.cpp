// Runs kernel calls that arrive on standard input; __init__.py is the other end. Each tensor gets an
// allocation of exactly its extent, so that AddressSanitizer sees the first byte read beyond it.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "interface.h"

template <class Arguments>
void serve(void (*kernel)(const Arguments&), int64_t views) {
  auto read = [](void* to, size_t bytes) {
    if (fread(to, 1, bytes, stdin) != bytes) exit(1);
  };
  Arguments arguments;
  std::vector<int64_t> bytes(views);
  read(&arguments, sizeof arguments);
  read(bytes.data(), 8 * views);
  uq::View* view = reinterpret_cast<uq::View*>(&arguments);
  for (int64_t i = 0; i < views; ++i) {
    if (bytes[i]) read(view[i].data = malloc(bytes[i]), bytes[i]);
  }
  kernel(arguments);
  for (int64_t i = 0; i < views; ++i) {
    if (bytes[i]) fwrite(view[i].data, 1, bytes[i], stdout);
    free(view[i].data);
  }
  fflush(stdout);
}

int main() {
  const uq::Kernels& kernels = uq::UQ_SET;
  for (int64_t header[2]; fread(header, 8, 2, stdin) == 2;) {
    const auto [op, views] = header;
    if (op == 0) serve(kernels.attention, views);
    if (op == 1) serve(kernels.token_stats, views);
    if (op == 2) serve(kernels.linear_token_stats, views);
    if (op == 3) serve(kernels.topk_mask, views);
    if (op == 4) serve(kernels.beam_rerank, views);
    if (op == 5) serve(kernels.linear, views);
    if (op == 6) serve(kernels.split_heads, views);
    if (op == 7) serve(kernels.narrow, views);
  }
}
