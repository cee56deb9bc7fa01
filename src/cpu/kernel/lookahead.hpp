// Prefetching along a walk.
#pragma once

// Fetches the next chunk's keys and values into the cache, a token at a time, while this chunk is multiplied. The
// hardware cannot foresee where a mask jumps to, and a burst of prefetches would stall just as the loads do.
class Lookahead {
 public:
  Lookahead(const Problem& problem, const Tokens& keys) : tokens_(keys.count) {
    if (tokens_ == 0) return;
    const int64_t bytes = element_bytes(problem.k.dtype);
    const std::array tensors{&problem.k, &problem.v};
    for (size_t index = 0; index < streams_.size(); ++index) {
      const Tensor& tensor = *tensors[index];
      const int64_t offset =
          keys.batch * tensor.strides[0] + keys.head * tensor.strides[1] + keys.first * tensor.strides[2];
      streams_[index] = {.first = static_cast<const char*>(tensor.data) + offset * bytes,
                         .token_stride = tensor.strides[2] * bytes,
                         .token_bytes = tensor.strides[3] == 1 ? problem.dim * bytes : 0};
    }
  }

  void step() {
    if (token_ == tokens_) return;
    for (const Stream& stream : streams_) {
      const char* token = stream.first + token_ * stream.token_stride;
      for (int64_t byte = 0; byte < stream.token_bytes; byte += kCacheLine) BLOCKSIEVE_PREFETCH(token + byte);
    }
    ++token_;
  }

 private:
  struct Stream {
    const char* first;
    int64_t token_stride;
    int64_t token_bytes;
  };

  std::array<Stream, 2> streams_{};
  int tokens_;
  int token_ = 0;
};
