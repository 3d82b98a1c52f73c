#pragma once

#include <algorithm>
#include <optional>
#include <tuple>

#include "tests/support/rig.h"

namespace fenceline::test {

// One end, and all that it was told.
struct Heard {
  messaging::Handlers Handlers() {
    return {.on_established = [this] { ++established; },
            .on_refused = [this](const Status& status) { refused = status; },
            .on_message =
                [this](const messaging::Message& message) {
                  tags.push_back(message.tag);
                  statuses.push_back(message.status);
                  texts.emplace_back(message.data.text());
                },
            .on_sent = [this](uint64_t key,
                              const Status& status) { keys.emplace_back(key, status.code()); },
            .on_writable = [this] { ++writable; },
            .on_gap =
                [this](const auto& gap) {
                  gaps.emplace_back(gap.first_unsure, gap.end_unsure, gap.received);
                },
            .on_closed = [this](const Status& status) { closed = status; }};
  }

  int established = 0;
  int writable = 0;
  std::optional<Status> refused;
  std::optional<Status> closed;
  std::vector<uint64_t> tags;
  std::vector<uint8_t> statuses;
  std::vector<std::string> texts;
  std::vector<std::pair<uint64_t, Code>> keys;
  std::vector<std::tuple<uint64_t, uint64_t, uint64_t>> gaps;
  messaging::Connection connection;
};

struct Acceptor {
  Acceptor(Engine& engine, const messaging::Options& options, const std::string& at = "127.0.0.1:0")
      : engine(engine), address(engine.Listen(at).value()) {
    listener = messaging::Listener::Start(engine, options, [this](messaging::Request request) {
                 if (request.greeting() == "unwelcome") return request.Refuse("not today");
                 Heard& end = ends.emplace_back();
                 end.connection = request.Accept(end.Handlers()).value();
               }).value();
  }

  Engine& engine;
  std::string address;
  std::deque<Heard> ends;
  messaging::Listener listener;
};

inline std::vector<uint64_t> Counting(uint64_t count) {
  std::vector<uint64_t> numbers(count);
  std::ranges::generate(numbers, [next = uint64_t{0}]() mutable { return next++; });
  return numbers;
}

}  // namespace fenceline::test
