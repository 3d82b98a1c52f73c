#include "examples/embedding/table.h"

#include <utility>

namespace embedding {
namespace {

namespace rpc = fenceline::rpc;

constexpr uint32_t kGet = 1;
constexpr uint32_t kPut = 2;
constexpr auto kTimeout = std::chrono::seconds(3);

// Slots are aligned, so a request can be read where it landed.
template <typename T>
std::span<const T> View(const rpc::Request& request) {
  return {reinterpret_cast<const T*>(request.data().data()), request.data().size() / sizeof(T)};
}

}  // namespace

Shard::Shard(fenceline::Engine& engine, uint32_t index, ShardRows& rows)
    : rows_(rows), memory_(engine.Register(rows.data(), sizeof rows).value()) {
  const auto handler = [this](rpc::Request request) {
    switch (request.method()) {
      case kGet: Get(std::move(request)); break;
      case kPut: Put(std::move(request)); break;
      default: (void)request.Fail("there is no such method");
    }
  };
  server_ = rpc::Server::Start(engine, {.shard = index, .shards = kShards}, handler).value();
}

void Shard::Get(rpc::Request request) {
  gathered_.clear();
  for (const uint32_t key : View<uint32_t>(request)) {
    if (key / kShards >= rows_.size()) {
      (void)request.Fail("there is no row " + std::to_string(key));
      return;
    }
    gathered_.emplace_back(rows_[key / kShards]);
  }
  // Rows this short are copied at once. Longer ones would be sent from the table, and would have to
  // stay unchanged until a callback, given as the third argument, says that they are released.
  (void)request.Gather(memory_, gathered_);
}

void Shard::Put(rpc::Request request) {
  for (const Update& update : View<Update>(request)) {
    if (update.key / kShards >= rows_.size()) {
      (void)request.Fail("there is no row " + std::to_string(update.key));
      return;
    }
    rows_[update.key / kShards] = update.row;
  }
  (void)request.Reply();
}

Table::Table(fenceline::Engine& engine, std::vector<std::string> addresses)
    : client_(rpc::Client::Connect(engine, {.shards = std::move(addresses), .lanes = 1}).value()) {}

rpc::Answer Table::Get(std::span<const uint32_t> keys) {
  return client_.Invoke(
      {.shard = keys[0] % kShards, .method = kGet, .request = keys, .timeout = kTimeout});
}

rpc::Answer Table::Put(std::span<const Update> updates) {
  return client_.Invoke(
      {.shard = updates[0].key % kShards, .method = kPut, .request = updates, .timeout = kTimeout});
}

}  // namespace embedding
