#pragma once

#include <algorithm>

#include "tests/support/rig.h"

namespace fenceline::test {

// Keeps eight calls in flight, small and large, copied and lent, and checks each.
class Load {
 public:
  Load(Engine& engine, const std::string& address, Duration timeout)
      : engine_(engine),
        timeout_(timeout),
        memory_(engine.Register(buffers_.data(), buffers_.size()).value()),
        client_(rpc::Client::Connect(engine, {.shards = {address}}).value()) {
    for (size_t caller = 0; caller < 8; ++caller) Call(caller);
  }

  ~Load() {
    stopping_ = true;
    client_ = {};
    EXPECT_EQ(succeeded + failed, started_);
  }

  // On all of its lanes. Calls succeed as soon as one is.
  [[nodiscard]] bool BecomesReady() { return client_.WaitUntilReady(kPatience).ok(); }

  [[nodiscard]] bool Progresses() {
    return engine_.RunUntil([&, target = succeeded + 100] { return succeeded >= target; },
                            kPatience);
  }

  uint64_t succeeded = 0;
  uint64_t failed = 0;
  uint64_t bytes = 0;  // Of the responses.

 private:
  static constexpr size_t kLarge = 200'000;

  void Call(size_t caller) {
    if (stopping_) return;
    const auto request =
        std::make_shared<std::string>(Pattern(caller % 2 == 0 ? 64 : kLarge, ++started_));
    const std::span buffer(&buffers_[caller * kLarge], request->size());
    std::ranges::copy(*request, buffer.begin());
    const auto on_response = [this, request](const rpc::Response& response) {
      EXPECT_NE(response.status.code(), Code::kHandlerFailed) << response.status.message();
      EXPECT_TRUE(!response.status.ok() || response.data.text() == *request);
      bytes += response.data.size();
      ++(response.status.ok() ? succeeded : failed);
    };
    client_
        .Start({.request = buffer, .timeout = timeout_, .memory = caller < 4 ? &memory_ : nullptr},
               on_response, [this, caller] { Call(caller); })
        .value();
  }

  Engine& engine_;
  const Duration timeout_;
  std::string buffers_ = std::string(8 * kLarge, '\0');
  Memory memory_;
  rpc::Client client_;
  uint64_t started_ = 0;
  bool stopping_ = false;
};

}  // namespace fenceline::test
